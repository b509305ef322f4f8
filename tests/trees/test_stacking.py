import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abreast as ab
from tests.helpers import assert_close, keys, normal


class Pair(NamedTuple):
    w: jax.Array
    b: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    w: jax.Array
    label: str = dataclasses.field(default="a", metadata={"static": True})


MAKERS = {
    "dict": lambda i: {"w": normal(i, 2, 3), "act": jax.nn.relu, "key": jax.random.key(i)},
    "named tuple": lambda i: Pair(normal(i, 3), normal(i + 9)),
    "dataclass": lambda i: Record(normal(i, 3)),
    "equinox": lambda i: eqx.nn.MLP(2, 3, 4, 1, key=jax.random.key(i)),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_round_trips(make):
    items = [make(i) for i in range(3)]
    assert_close(ab.unstack(ab.stack(items)), items)
    assert_close(list(ab.Members(items)), items)
    assert_close(ab.combine(*ab.partition(items[0])), items[0])
    assert_close(list(ab.combine(*ab.partition(ab.Members(items)))), items)


def test_numbers_stack_weakly_and_other_leaves_stay_once():
    stacked = ab.stack([{"a": 1.0, "n": 1, "f": "x"}, {"a": 2.0, "n": 2, "f": "x"}])
    assert (stacked["a"].tolist(), stacked["n"].tolist(), stacked["f"]) == ([1, 2], [1, 2], "x")
    assert (stacked["a"] * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"w": np.ones(2), "act": "tanh"}, r"\['act'\], member 1 has 'tanh'.*Members"),
        ({"w": np.ones(3), "act": "relu"}, r"\['w'\], member 1 has float64\[3\]"),
        ({"w": np.ones(2, int), "act": "relu"}, r"\['w'\], member 1 has int"),
        ({"act": "relu"}, r"\['w'\], member 1 has nothing"),
    ],
)
def test_stack_names_the_member_and_path(other, message):
    with pytest.raises(ValueError, match=message):
        ab.stack([{"w": np.ones(2), "act": "relu"}, other])


def test_stack_names_a_static_field_that_differs():
    with pytest.raises(ValueError, match=r"at \['r'\], member 1 has a Record with other static"):
        ab.stack([{"a": 1, "r": Record(jnp.ones(2), label)} for label in "ab"])


def test_bad_input():
    with pytest.raises(ValueError, match="`trees` is empty"):
        ab.stack([])
    with pytest.raises(ValueError, match=r"tree\['b'\] is float64\[3\]"):
        ab.unstack({"a": np.ones(2), "b": np.ones(3)})


def test_partition_keeps_only_floating_weights():
    tree = {"w": jnp.ones(2), "n": jnp.array(1), "key": keys(1), "p": 0.5}
    trainable, rest = ab.partition(tree)
    assert [name for name, leaf in trainable.items() if leaf is not None] == ["w"]
    assert rest["w"] is None
    with pytest.raises(ValueError, match=r"both have a value at \['w'\]"):
        ab.combine(trainable, tree)
