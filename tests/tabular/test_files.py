"""Estimators in files and pickles. Never regenerate the fixtures: users have such files."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from abreast.tabular import TabularClassifier, TabularRegressor
from tests.helpers import assert_close
from tests.tabular.tables import classifier, table

FIXTURE = Path(__file__).with_name("classifier_1.safetensors")
ROWS = pd.DataFrame(
    {
        "size": [0.3, -1.2],
        "count": [2, None],
        "city": ["Köln", "Pune"],
        "grade": [1, 3],
        "member": [True, None],
        "day": ["2024-02-03", "2024-11-12"],
        "wait": pd.to_timedelta([10, 800], "s"),
        "constant": 7,
        "empty": np.nan,
    }
)
CHANCES = [[0.62695, 0.005, 0.36805], [0.04333, 0.04684, 0.90983]]


@pytest.mark.extended
def test_a_new_process_gives_the_same_predictions(tmp_path):
    model, x = classifier(), table(70, seed=1)
    model.save(tmp_path / "model.safetensors")
    x.to_pickle(tmp_path / "x.pickle")
    code = (
        "import numpy, pandas; from abreast.tabular import TabularClassifier as T; numpy.save("
        "'out', T.load('model.safetensors').predict_proba(pandas.read_pickle('x.pickle')))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "out.npy"), model.predict_proba(x), 1e-5)
    loaded = TabularClassifier.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    pd.testing.assert_frame_equal(loaded.leaderboard_, model.leaderboard_)
    assert loaded.get_params() == model.get_params()


def test_a_file_and_a_pickle_of_format_1_open():
    pickled = FIXTURE.with_suffix(".pickle").read_bytes()
    for model in TabularClassifier.load(FIXTURE), pickle.loads(pickled):
        assert_close(model.predict_proba(ROWS), np.array(CHANCES), 1e-4)
        assert model.classes_.tolist() == ["high", "low", "mid"] and model.n_features_in_ == 9
    assert b"abreast.tabular._" not in pickle.dumps(model)  # which would break if a file moved


@given(st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_file_that_is_cut_or_has_one_wrong_byte_is_refused(tmp_path_factory, place, is_cut):
    content, path = bytearray(FIXTURE.read_bytes()), tmp_path_factory.mktemp("files") / "bad"
    content[at := int(place * len(content))] ^= 1
    path.write_bytes(content[:at] if is_cut else content)
    with pytest.raises(ValueError, match="bad is damaged"):
        TabularClassifier.load(path)


def test_a_file_of_another_kind_or_a_later_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"Use TabularClassifier\.load"):
        TabularRegressor.load(FIXTURE)
    ab.save(path := tmp_path / "other", {"w": np.ones(2)})
    with pytest.raises(ValueError, match="holds no estimator"):
        TabularClassifier.load(path)
    ab.save(path, {"header": json.dumps({"format": 2}), "model": "", "checksum": ""})
    with pytest.raises(ValueError, match=r"format 2.* Upgrade abreast"):
        TabularClassifier.load(path)
