"""Functions and metaclasses that a pickle of the release may name."""

import pickle

import pytest

import abreast as ab
from abreast import nn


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
