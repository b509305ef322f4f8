"""New pickles name no private module, and the files that old ones name are still found."""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import optax
import pytest

import abreast as ab
from abreast import nn
from tests.helpers import assert_close
from tests.release import programs_0_2 as programs

TESTS = Path(__file__).parent
X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("abreast."), f"Add {module}.{name} to _pickles.py."
        return super().find_class(module, name)


def reopened(value, protocol=None):
    return PublicOnly(io.BytesIO(pickle.dumps(value, protocol))).load()


def doubled(scope, x):
    return 2 * x


class Scaled(nn.Dense):
    def forward(self, scope, x):
        return 3 * super().forward(scope, x)


def test_the_class_of_every_layer_pickles_under_its_public_name():
    values = {name: getattr(nn, name) for name in nn.__all__}
    layers = {name: cls for name, cls in values.items() if isinstance(cls, type(nn.Layer))}
    assert len(layers) > 50
    for name, cls in layers.items():
        assert reopened(cls) is cls
        assert f"abreast.nn.{name}".encode() in pickle.dumps(cls)


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_layers_keep_their_settings_and_ties(protocol):
    tied = nn.Dense(4)
    layer = nn.Serial(
        [tied, nn.Residual(tied), nn.transform(doubled), Scaled(4), nn.BatchNorm(), nn.GRU(4)],
        [nn.Attention(2, 2), nn.Ensemble([nn.Dense(2), nn.Dense(2)]), nn.Chunk(nn.Gelu(), 1)],
    )
    assert reopened(layer, protocol) == layer == copy.deepcopy(layer)


def test_members_keep_their_outputs_in_pickles_and_copies():
    members = ab.Members([nn.Serial(Scaled(n), nn.Dense(1)).init(X, n) for n in (2, 3)])
    expected = np.stack([model(X) for model in members])
    for same in reopened(members), copy.copy(members), copy.deepcopy(members):
        assert_close(np.stack([model(X) for model in same]), expected)


def test_plans_keep_their_table():
    plans = ab.explain(ab.vmap(abs, chunk=1), X)
    assert repr(reopened(plans)) == repr(plans)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("load", "folder"), [(ab.models.load_llama, "tied"), (ab.models.load_bert, "bert")]
)
def test_pretrained_models_keep_their_layers_and_weights(load, folder):
    model = load(TESTS / "models" / "tiny" / folder)
    same = reopened(model)
    assert same.layer == model.layer
    assert_close(same.weights, model.weights)


@pytest.mark.slow
def test_a_search_its_run_and_its_blend_keep_their_results():
    given = {"epochs": 1, "folds": 2, "batch_size": 11, "progress": False, "mode": "min"}
    scoring = {"predict": programs.predict, "metrics": {"e": programs.error}, "monitor": "e"}
    problem = programs.make, programs.loss, optax.adam, (programs.X, programs.Y)
    found = ab.search(*problem, programs.CONFIGS[:2], **given, **scoring)
    blend, batch = found.ensemble(), (programs.X, None)
    same, same_blend = reopened((found, blend))
    assert (same.table(), same.run.table()) == (found.table(), found.run.table())
    assert_close(same.out_of_fold(1), found.out_of_fold(1))
    assert_close(same_blend.predict(batch), blend.predict(batch))


def test_a_class_of_a_later_version_is_named():
    later = pickle.dumps(nn.Dense(2)).replace(b"nn.Dense", b"nn.Later")
    with pytest.raises(ValueError, match=r"abreast\.nn\.Later.*Upgrade"):
        pickle.loads(later)


def test_public_classes_still_show_their_source_and_types():
    for cls in ab.Members, ab.Run, ab.Plan, ab.Search, ab.Blend, nn.Model, nn.Dense:
        assert f"class {cls.__name__}" in inspect.getsource(cls)
    assert typing.get_type_hints(ab.Blend)["members"] is ab.Members


@pytest.mark.slow
def test_pickles_open_in_a_process_that_has_not_imported_abreast():
    old = b"cabreast.nn._linear\nDense\n."
    code = f"from pickle import loads; assert loads({old!r}) is loads({pickle.dumps(nn.Dense)!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_class_that_has_left_a_released_file_is_still_found(monkeypatch):
    monkeypatch.delattr(sys.modules["abreast.trees._layout"], "LeafKey")
    assert pickle.loads(b"cabreast.trees._layout\nLeafKey\n.").__name__ == "LeafKey"


@pytest.mark.parametrize(
    ("file", "value"),
    [
        ("control_flow", nn.scan),
        ("transforms", nn.remat),
        ("lift", nn.lift),
        ("scope", nn.Scope),
        ("shapes", ab.fast_eval_shape),
        ("description", type(nn.Layer)),  # cloudpickle names it for a class from a notebook
    ],
)
def test_an_old_path_leads_to_the_same_object(file, value):
    assert pickle.loads(f"cabreast.nn._{file}\n{value.__name__}\n.".encode()) is value
