"""What a blend predicts for each form of input, and what its file lets through."""

import collections
import dataclasses
import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from flax import nnx

import abreast as ab
from abreast import nn
from abreast.searching import _predictor
from abreast.searching._form import Form
from tests.helpers import assert_close
from tests.searching.problem import BY_ERROR, X, Y, search

slow = pytest.mark.slow
TABLE = pd.DataFrame(X, columns=list("abc"))
Pair = collections.namedtuple("Pair", "x y")


def make(key, *, width):
    return {"w": jax.random.normal(key, (3, width)), "b": jnp.zeros(width)}


def predict(member, batch):
    return jnp.tanh(batch[0] @ member["w"] + member["b"])


def blend_of(make=make, predict=predict, data=(X, Y), width=3):
    """Of two members, as a search of `data` would give it."""
    members = ab.Members([make(jax.random.key(seed), width=width) for seed in range(2)])
    fields = members, np.array([0.25, 0.75]), [{"width": width}] * 2, 0.0, ["width"], predict
    return ab.Blend(*fields, _form=None if data is None else Form.of(data, {}))


def in_a_loop(blend, batch):
    """The mean and the spread."""
    each = np.array([blend._predict(member, batch) for member in blend.members])
    mean = np.average(each, 0, blend.weights)
    return mean, np.average((each - mean) ** 2, 0, blend.weights) ** 0.5


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"data": (TABLE, Y), "folds": 2},
        {"data": [(TABLE, Y)], "validation": (TABLE[list("bca")], Y)},
    ],
)
def test_columns_are_matched_by_name_before_and_after_storing(tmp_path, options):
    from tests.searching.problem import make, predict

    blend = search([{"width": 2, "learning_rate": 0.1}], epochs=1, **BY_ERROR, **options).ensemble()
    blend.save(tmp_path / "blend")
    right, swapped = in_a_loop(blend, (X,))[0], TABLE[list("cab")]
    for each in (
        blend,
        ab.Blend.load(tmp_path / "blend", make, predict),
        pickle.loads(pickle.dumps(blend)),
    ):
        results = [each.predict(batch) for batch in ((swapped, None), swapped, [swapped], X)]
        assert_close(results, [right] * 4)
        with pytest.raises(ValueError, match=r"batch\[0\] lacks the columns \['c'\]"):
            each.predict(TABLE[list("ab")])


@pytest.mark.parametrize(
    "given",
    [
        lambda: X[:3],
        lambda: [X[:3], None],
        lambda: [X[:3], Y[:3]],
        lambda: [X[:2], X[2:3]],
        lambda: [(X[:2], Y[:2]), (X[2:3], Y[2:3])],
        lambda: iter([[X[:2], Y[:2]], [X[2:3], Y[2:3]]]),
    ],
)
def test_a_bare_array_a_list_and_a_stream_give_the_outputs_of_their_examples(given):
    blend = blend_of()
    assert_close((blend.predict(given()), blend.spread(given())), in_a_loop(blend, (X[:3],)))


def test_what_could_be_read_as_other_examples_is_refused():
    with pytest.raises(ValueError, match="one example of the search's data"):
        blend_of().predict((X[0], None))
    with pytest.raises(ValueError, match="a stream with no batches"):
        blend_of().predict(iter([]))
    of_both = blend_of(predict=lambda member, batch: predict(member, batch) + batch[1], data=(X, X))
    for blend in of_both, blend_of(data=None):
        with pytest.raises(ValueError, match=r"such as \(x, None\)"):
            blend.predict(X[:3])
        assert_close(blend.predict((X[:3], X[3:6])), in_a_loop(blend, (X[:3], X[3:6]))[0])


def test_integers_that_would_wrap_are_refused_only_where_they_are_read():
    blend, large = blend_of(), np.full((2, 3), 2**40)
    with pytest.raises(ValueError, match=r"batch\[0\] holds 1099511627776"):
        blend.predict((large, None))
    small = np.ones((2, 3), np.int64)
    assert_close(blend.predict((small, large[:, 0])), in_a_loop(blend, (small,))[0])


@slow
def test_nnx_members_predict_without_dropout():
    def make_net(key, width):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(3, width, rngs=rngs))

    def evaluating(model, batch):
        model.eval()
        return model(batch[0])

    right, _ = in_a_loop(blend_of(make_net, lambda model, batch: model.layers[1](batch[0])), (X,))
    for fn in evaluating, lambda model, batch: model(batch[0]):
        assert_close(blend_of(make_net, fn).predict(X), right)


@slow
@pytest.mark.parametrize("examples", [64, 77])
def test_blocks_give_what_a_whole_batch_does(monkeypatch, examples):
    monkeypatch.setattr(_predictor, "_BLOCK_BYTES_ON_CPU", 0)
    monkeypatch.setattr(_predictor, "_BLOCK_BYTES_ELSEWHERE", 0)
    x = np.random.default_rng(0).standard_normal((examples, 3)).astype(np.float32)

    def centered(member, batch):
        return predict(member, (batch[0] - batch[0].mean(0),))

    for fn, is_cut in (predict, True), (centered, False):
        blend = blend_of(predict=fn)
        assert ("dynamic_slice" in str(jax.make_jaxpr(blend.predict)(x))) == is_cut
        assert_close((blend.predict(x), jax.jit(blend.spread)(x)), in_a_loop(blend, (x,)))


@slow
def test_the_scratch_for_many_examples_is_that_of_a_block():
    blend = blend_of(predict=lambda m, batch: (predict(m, batch) @ m["w"].T)[:, 0], width=512)
    examples = jax.ShapeDtypeStruct((1 << 20, 3), np.float32)  # 4 GiB of activations
    most = 100 << 20 if jax.default_backend() == "cpu" else 1 << 30  # where blocks are larger
    for method in blend.predict, blend.spread:
        compiled = jax.jit(method).lower(examples).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < most


def net_with(activation):
    return lambda key, width: nn.Serial(nn.Dense(width), activation(), nn.Dense(2)).init(X, key)


def chances(model, batch):
    return jax.nn.softmax(model(batch.x))


@slow
def test_functions_that_give_other_outputs_are_refused_and_others_are_not(tmp_path):
    blend = blend_of(net_with(nn.Relu), chances, Pair(X, Y))
    blend.save(path := tmp_path / "blend")
    for make_net, fn in [
        (net_with(nn.Tanh), chances),
        (net_with(nn.Relu), lambda model, batch: model(batch.x)),
        (net_with(nn.Relu), lambda model, batch: chances(model, batch)[:, 1]),
        (net_with(nn.Relu), lambda model, batch: model(batch["x"])),
    ]:
        with pytest.raises(ValueError, match="Give the `make` and the `predict` that the search"):
            ab.Blend.load(path, make_net, fn)

    def rewritten(model, batch):
        return jnp.exp(jax.nn.log_softmax(model(batch.x * 3 / 3)))

    loaded = ab.Blend.load(path, net_with(nn.Relu), rewritten)
    assert_close(loaded.predict(Pair(X, None)), in_a_loop(blend, Pair(X, None))[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    x: np.ndarray

    def inputs(self):
        return (2 * self.x,)


@slow
@pytest.mark.parametrize(
    ("fn", "data"),
    [
        (lambda member, batch: predict(member, batch.inputs()), Scaled(X)),
        (lambda member, batch: np.tri(23) @ predict(member, batch), (X,)),
        (lambda member, batch: predict(member, (jnp.log(batch["x"]),)), {"x": np.abs(X)}),
    ],
    ids=["method", "fixed size", "logarithm"],
)
def test_a_predict_that_made_up_examples_do_not_suit_still_loads(tmp_path, fn, data):
    blend = blend_of(predict=fn, data=data)
    blend.save(tmp_path / "blend")
    loaded = ab.Blend.load(tmp_path / "blend", make, fn)
    assert_close(loaded.predict(data), in_a_loop(blend, data)[0])


def forged(path, **fields):
    blend_of().save(path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    index = json.loads(metadata["abreast_index"])
    index["scalars"]["['blend']"] = json.dumps(json.loads(index["scalars"]["['blend']"]) | fields)
    metadata["abreast_index"] = json.dumps(index)
    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path, metadata)
    return path


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"configs": [{"width": 10**7}] * 2}, "holds 12 numbers for member 0.*build 40000000"),
        ({"configs": [{"width": 3}] * 9}, "is damaged"),
        ({"configs": [{"width": 3}] * 9, "probe": None}, "9 configs for 2 members"),
        ({"form": {"layout": 3, "columns": {}}}, "is damaged"),
        ({"probe": {"values": [[1]], "tolerances": []}}, "is damaged"),
    ],
)
def test_a_forged_record_is_refused_before_anything_is_built(tmp_path, fields, message):
    def only_traced(key, width):
        assert isinstance(jnp.zeros(1), jax.core.Tracer)
        return make(key, width=width)

    with pytest.raises(ValueError, match=message):
        ab.Blend.load(forged(tmp_path / "blend", **fields), only_traced, predict)


@slow
def test_a_make_that_keeps_or_computes_with_constants_loads(tmp_path):
    bias = functools.cache(jnp.ones)

    def keeping(key, width):
        return make(key, width=int(jnp.abs(width))) | {"b": bias(width)}

    blend = blend_of(keeping)
    blend.save(tmp_path / "blend")
    bias.cache_clear()
    loaded = ab.Blend.load(tmp_path / "blend", keeping, predict)
    assert_close(loaded.predict(X), in_a_loop(blend, (X,))[0])
