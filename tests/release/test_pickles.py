"""What the release pickled still opens, although a pickle names the file of each class."""

import pickle
from pathlib import Path

import numpy as np

import abreast as ab


def test_released_models_and_runs_give_their_outputs():
    saved = pickle.loads((Path(__file__).parent / "objects.pickle").read_bytes())
    x, run = saved["x"], saved["run"]
    np.testing.assert_allclose(saved["model"](x), saved["y"], rtol=1e-5, atol=1e-5)
    assert saved["head"] == ab.nn.AttentionHead(2)
    assert (type(run), type(run.plan), type(run.members)) == (ab.Run, ab.Plan, ab.Members)
    assert run.history["loss"].shape == (2, 3)
    for member, expected in zip(run.members, saved["outputs"], strict=True):
        np.testing.assert_allclose(member(x), expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(run.members[::2](x), saved["outputs"][::2], rtol=1e-5, atol=1e-5)
