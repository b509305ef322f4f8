"""What release 0.2.0 stored still opens, and goes on to the results that it gave itself."""

import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import abreast as ab
from tests.helpers import assert_close
from tests.release import programs_0_2 as programs
from tests.release.programs_0_2 import X

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored_0_2.zip", tmp_path)
    return tmp_path


@pytest.fixture
def expected(stored):
    return dict(np.load(stored / "expected.npz"))


def resumed(call, folder):
    epochs = []
    result = call(checkpoint=folder, callback=lambda epoch: epochs.append(epoch.number))
    assert epochs[0] == 3
    return result


@pytest.mark.slow
def test_the_checkpoint_of_a_packed_search_resumes(stored, expected):
    found = resumed(programs.search, stored / "search")
    assert found.ranking == expected["search_ranking"].tolist()
    assert found.halved == expected["search_halved"].tolist()
    results = found.scores, found.run.history["error"], found.run.members(X)
    names = "search_scores", "search_error", "search_outputs"
    assert_close(results, tuple(map(expected.get, names)), 1e-4)


@pytest.mark.slow
def test_the_checkpoint_of_iterate_resumes(stored, expected):
    run = resumed(programs.iterate, stored / "iterate")
    results = run.history["distance"], np.stack([state["place"] for state in run.members])
    assert_close(results, (expected["iterate_distance"], expected["iterate_places"]))


@pytest.mark.slow
def test_the_checkpoint_of_a_fit_on_a_stream_resumes(stored, expected):
    run = resumed(programs.fit, stored / "fit")
    results = run.history["loss"], run.history["error"], run.members(X)
    assert_close(results, tuple(map(expected.get, ("fit_loss", "fit_error", "fit_outputs"))), 1e-4)


def test_the_stored_blend_predicts_the_same(stored, expected):
    blend = ab.Blend.load(stored / "blend.safetensors", programs.make, programs.predict)
    results = blend.predict((X, None)), blend.score, blend.weights
    assert_close(results, tuple(map(expected.get, ("blend", "blend_score", "blend_weights"))))


@pytest.mark.parametrize("written_with", [(0, 10), (0, 12)], ids=str)
def test_the_stored_pickles_open_whole(stored, expected, written_with):
    if jax.__version_info__ < written_with:
        pytest.skip("JAX does not read what a later JAX has pickled")
    older = Path(__file__).parent / "objects_0_2_jax_0_10.pickle"
    saved = pickle.loads(
        (older if written_with < (0, 12) else stored / "objects.pickle").read_bytes()
    )
    run, steps, of_search = saved["run"], saved["iterate"], saved["search_run"]
    assert_close(saved["members"](X), expected["search_outputs"])
    assert_close(saved["model"](X), expected["fit_outputs"][0])
    assert_close((run.members(X), run.scores), (expected["fit_outputs"], expected["fit_error"][-1]))
    assert_close(steps.history["distance"], expected["iterate_distance"])
    assert steps.to_frame()["rate"].tolist() == pytest.approx(np.repeat([0.1, 0.2, 0.3], 5))
    assert_close(of_search.history["error"], expected["search_error"])
    assert (of_search.plan.programs, of_search.monitor, of_search.mode) == (1, "error", "min")
    assert len(of_search.table().splitlines()) == 13
