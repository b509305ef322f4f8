"""Each layer against Flax, given the same weights."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from abreast import nn
from tests.helpers import assert_close, normal

IMAGES, SEQUENCES = normal(0, 2, 7, 6, 4), normal(1, 2, 5, 4)
BF16 = {"dtype": jnp.bfloat16}
NAMES = {"w": "kernel", "b": "bias"}


def randomized(layer, x):
    model = layer.init(x)
    weights = {p: normal(i, *w.shape) / 2 for i, (p, w) in enumerate(model.weights.items())}
    return model.replace(weights=weights)


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (nn.Dense(3), linen.Dense(3), SEQUENCES),
        (nn.Dense(3, use_bias=False, **BF16), linen.Dense(3, use_bias=False, **BF16), SEQUENCES),
        (nn.Conv(3, 3), linen.Conv(3, (3, 3)), IMAGES),
        (nn.Conv(3, (3, 2), strides=2), linen.Conv(3, (3, 2), 2), IMAGES[0]),
        (nn.Conv(2, 2, padding=1, dilation=2), linen.Conv(2, (2,), 1, 1, 1, 2), SEQUENCES),
        (nn.Conv(6, 3, 1, "valid", groups=2), linen.Conv(6, (3, 3), 1, "VALID", 1, 1, 2), IMAGES),
        (nn.LayerNorm(), linen.LayerNorm(), SEQUENCES),
        (nn.RMSNorm(), linen.RMSNorm(), SEQUENCES),
        (nn.LayerNorm(**BF16), linen.LayerNorm(**BF16), SEQUENCES),
    ],
)
def test_layers_with_weights(ours, theirs, x):
    model = randomized(ours, x)
    expected = theirs.apply({"params": {NAMES.get(p, p): w for p, w in model.weights.items()}}, x)
    assert model(x).dtype == expected.dtype
    assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.MaxPool(), lambda x: linen.max_pool(x, (2, 2), (2, 2))),
        (nn.MaxPool((3, 2), 1, 1), lambda x: linen.max_pool(x, (3, 2), None, [(1, 1)] * 2)),
        (nn.AvgPool(3, 2, "SAME"), lambda x: linen.avg_pool(x, (3, 3), (2, 2), "SAME", False)),
        (nn.Flatten(), lambda x: x.reshape(2, -1)),
        (nn.Relu(), linen.relu),
        (nn.LeakyRelu(0.2), lambda x: linen.leaky_relu(x, 0.2)),
        (nn.Elu(), linen.elu),
        (nn.Selu(), linen.selu),
        (nn.Gelu(), linen.gelu),
        (nn.Silu(), linen.silu),
        (nn.Sigmoid(), linen.sigmoid),
        (nn.Tanh(), np.tanh),
        (nn.Softplus(), linen.softplus),
        (nn.Softmax(1), lambda x: linen.softmax(x, 1)),
        (nn.LogSoftmax(), linen.log_softmax),
    ],
)
def test_layers_without_weights(ours, theirs):
    assert_close(ours(IMAGES), theirs(IMAGES))
    assert np.isfinite(jax.jit(jax.grad(lambda x: ours(x).sum()))(IMAGES)).all()


def test_embedding():
    ids = jnp.array([[0, 4], [2, 2]])
    model = nn.Embedding(5, 3, weight_dtype=jnp.bfloat16).init(ids)
    assert model.weights["w"].dtype == jnp.bfloat16
    assert_close(
        model(ids), linen.Embed(5, 3).apply({"params": {"embedding": model.weights["w"]}}, ids)
    )
    assert np.isnan(model(jnp.array([5, -1]))).all()


def test_batch_norm():
    model = randomized(nn.BatchNorm(momentum=0.9), IMAGES)
    stats = {"mean": jnp.zeros(4), "var": jnp.ones(4)}
    variables, theirs = (
        {"params": model.weights, "batch_stats": stats},
        linen.BatchNorm(momentum=0.9),
    )
    expected, changed = theirs.apply(variables, IMAGES, False, mutable="batch_stats")
    y, model = model.apply(IMAGES, training=True)
    assert_close(y, expected)
    assert_close(model(IMAGES), theirs.apply({**variables, **changed}, IMAGES, True))


def test_dropout():
    x, key = jnp.ones((50, 40)), jax.random.key(0)
    theirs = linen.Dropout(0.25, [0]).apply({}, x, False, jax.random.fold_in(key, 0))
    assert_close(nn.Dropout(0.25, [0])(x, key, training=True), theirs)
    assert nn.Dropout(0.25)(x) is x


def split_gates(weights, gates):
    return (
        dict(zip(gates, jnp.split(weights[name], len(gates), -1), strict=True))
        for name in ("wx", "wh", "b")
    )


def flax_lstm(weights):
    wx, wh, b = split_gates(weights, "ifgo")
    params = {f"i{g}": {"kernel": wx[g]} for g in wx}
    return linen.LSTMCell(3), params | {f"h{g}": {"kernel": wh[g], "bias": b[g]} for g in wh}


def flax_gru(weights):
    wx, wh, b = split_gates(weights, "rzn")
    params = {f"i{g}": {"kernel": wx[g], "bias": b[g]} for g in wx}
    params |= {f"h{g}": {"kernel": wh[g]} for g in wh}
    params["hn"]["bias"] = weights["b_candidate"]
    return linen.GRUCell(3), params


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sequence", "cell", "convert"),
    [(nn.LSTM, nn.LSTMCell, flax_lstm), (nn.GRU, nn.GRUCell, flax_gru)],
)
def test_recurrent_layers(sequence, cell, convert):
    model = randomized(sequence(3, return_state=True), SEQUENCES)
    theirs, params = convert(model.weights)
    expected = linen.RNN(theirs).apply({"params": {"cell": params}}, SEQUENCES)
    assert_close(model(SEQUENCES)[0], expected)
    carry = model(SEQUENCES[:, :2])[1]
    rest = model.replace(layer=sequence(3, initial_state=True))((SEQUENCES[:, 2:], carry))
    step, _ = model.replace(layer=cell(3))((SEQUENCES[:, 2], carry))
    assert_close((rest, step), (expected[:, 2:], expected[:, 2]))
