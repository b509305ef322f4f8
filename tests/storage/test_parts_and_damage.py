"""Saving and loading part of a value, and files that do not hold what they say."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings

import abreast as ab
from abreast import nn
from tests.fuzz.documents import edits_of
from tests.helpers import assert_close, normal


def adapters(seed):
    base = normal(seed, 4)
    items = [{"base": base, "lora": normal(seed + i, 2 + i % 2), "rank": i % 2} for i in range(3)]
    return ab.Members(items, shared=lambda path: "base" in path)


def is_lora(path):
    return "lora" in path


@pytest.mark.parametrize("saved", [None, is_lora])
def test_only_the_chosen_leaves_are_loaded(tmp_path, saved):
    ab.save(tmp_path / "f", adapters(0), only=saved)
    expected = [b | {"lora": a["lora"]} for a, b in zip(adapters(0), adapters(9), strict=True)]
    assert_close(list(ab.load(tmp_path / "f", adapters(9), only=is_lora)), expected, 0)
    assert_close(ab.load(tmp_path / "f", adapters(9), member=1, only=is_lora), expected[1], 0)


def test_a_part_holds_nothing_else_and_does_not_pass_for_the_whole(tmp_path):
    ab.save(tmp_path / "f", adapters(0), only=is_lora)
    assert all(map(is_lora, safetensors.numpy.load_file(tmp_path / "f")))
    with pytest.raises(ValueError, match=r"nothing at \['base'\].*only="):
        ab.load(tmp_path / "f", adapters(9))
    with pytest.raises(ValueError, match="`only` selects nothing"):
        ab.save(tmp_path / "f", adapters(0), only=lambda path: "LoRA" in path)


@pytest.mark.parametrize("dtype", [">f4", ">i2", ">c8"])
def test_a_big_endian_array_keeps_its_values(tmp_path, dtype):
    ab.save(tmp_path / "f", np.arange(3).astype(dtype))
    assert ab.load(tmp_path / "f", np.zeros(3, dtype)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("saved", "like", "message"),
    [
        ({"w": np.ones(1), "step": 7}, {"w": np.ones(1), "steps": 0}, r"\['step'\]"),
        ({"w": np.ones(1)}, {"w": np.ones(1), "step": 0}, r"no number.*\['step'\]"),
        (np.array([2**40]), jnp.zeros(1, int), "int32 cannot hold"),
        (np.array([1e300]), jnp.zeros(1), "float32 cannot hold"),
    ],
)
def test_what_would_be_lost_on_loading_is_refused(tmp_path, saved, like, message):
    ab.save(tmp_path / "f", saved)
    with pytest.raises(ValueError, match=message):
        ab.load(tmp_path / "f", like)


def index_and_writer(path):
    """The index of a file, and a function that puts another text in its place."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(path)

    def write(text):
        safetensors.numpy.save_file(tensors, path, metadata | {"abreast_index": text})

    return json.loads(metadata["abreast_index"]), write


def test_a_tensor_unlike_its_index_is_refused(tmp_path):
    ab.save(tmp_path / "f", np.ones(2, np.float32))
    index, write = index_and_writer(tmp_path / "f")
    index["arrays"]["value"]["shape"] = [3]
    write(json.dumps(index))
    with pytest.raises(ValueError, match=r"f is damaged.*float32\[3\]"):
        ab.load(tmp_path / "f", np.ones(3, np.float32))


def a_tree():
    value = {"members": adapters(0), "key": jax.random.key(0), "z": jnp.ones(1, complex), "n": 1}
    return value, lambda path: ab.load(path, value)


def one_member():
    return adapters(0), lambda path: ab.load(path, adapters(0), member=1)


def a_model():
    layer = nn.Serial(nn.Dense(2), nn.BatchNorm())
    return layer.init(normal(0, 2, 3)), layer.init_from_file


@pytest.mark.parametrize("make", [a_tree, one_member, a_model])
def test_any_edit_of_the_index_loads_or_is_refused_by_name(tmp_path, make):
    (value, load), path = make(), tmp_path / "stranger"
    ab.save(path, value)
    index, write = index_and_writer(path)

    @settings(max_examples=100)
    @given(edits_of(index))
    def check(text):
        write(text)
        try:
            loaded = load(path)
        except (ValueError, nn.LayerError) as error:
            assert str(path) in str(error)
        else:
            arrays = [x for x in jax.tree.leaves(loaded) if hasattr(x, "shape")]
            assert sum(x.size for x in arrays) <= sum(map(jnp.size, jax.tree.leaves(value)))

    check()
