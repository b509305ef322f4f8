"""Blends that take configs as they were at earlier epochs."""

import pickle

import jax
import numpy as np
import pytest

import abreast as ab
from tests.helpers import assert_close
from tests.searching.problem import BY_ERROR, CONFIGS, DATA, line, make, predict, search


def position(member, batch):
    return member["w"] + batch


def towards(goal):
    def error(outputs, data):
        return np.mean((outputs - goal) ** 2)

    return error


def test_a_blend_mixes_configs_and_epochs():
    # After epochs 1 to 4, the first is at 8, 4, 2 and 1, and the second at -50, -25, -12.5, -6.25.
    found = line([16, -100], epochs=4, snapshots=[1, 3, 4], predict=position)
    blend = found.ensemble(monitor=towards(8.0))
    assert blend.snapshots == (1, 1) and blend.score == 0
    blend = found.ensemble(2, monitor=towards(5.1))
    assert blend.snapshots == (1, 1, 3, 3) and [m["w"] for m in blend.members] == [8, 8, 2, 2]
    assert blend.predict(np.zeros(1)).tolist() == [5]
    blend = pickle.loads(pickle.dumps(found)).ensemble(2, monitor=towards(-9.5))
    assert blend.snapshots == (3, 3, None, None) and blend.predict(np.zeros(1)).tolist() == [-9.375]


@pytest.mark.slow
def test_snapshots_are_the_members_of_shorter_searches_and_outlast_a_resume(tmp_path):
    def with_key(key, *, width, activation="tanh"):
        return make(key, width=width, activation=activation) | {
            "key": key,
            "scale": jax.numpy.array(1.0),
        }

    settings = {"make": with_key, "folds": 2, **BY_ERROR}
    short = search(epochs=1, **settings)
    search(epochs=2, snapshots=[1], checkpoint=tmp_path / "run", **settings)
    found = search(epochs=3, snapshots=[1], checkpoint=tmp_path / "run", **settings)
    with pytest.raises(ValueError, match="`snapshots`"):
        search(epochs=3, snapshots=[2], checkpoint=tmp_path / "run", **settings)
    goal = dict(zip(DATA[1].tolist(), short.out_of_fold(1), strict=True))

    def error(outputs, data):
        return np.abs(outputs - np.array([goal[y] for y in data[1].tolist()])).mean()

    blend = found.ensemble(1, monitor=error)
    assert blend.snapshots == (1, 1) and blend.configs == [CONFIGS[1]] * 2 and blend.score < 1e-6
    expected = np.mean([predict(member, DATA) for member in short.members_of(1)], axis=0)
    blend.save(tmp_path / "blend")
    loaded = ab.Blend.load(tmp_path / "blend", with_key, predict)
    assert_close(loaded.predict(DATA), expected)
    assert loaded.snapshots == (1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"snapshots": 2, "predict": position}, "numbers of epochs, such as"),
        ({"snapshots": [5], "predict": position}, "has 5, but `epochs` is only 4"),
        ({"snapshots": [1]}, "needs a `predict"),
        ({"snapshots": [1], "predict": position, "validation": iter([np.ones(2)])}, "as arrays"),
    ],
)
def test_snapshots_that_cannot_be_kept_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        line([1], epochs=4, **options)
