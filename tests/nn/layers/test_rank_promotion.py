"""The built-in layers and models run where JAX's implicit rank promotion is forbidden."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from abreast import nn
from abreast.models import load_bert, load_llama, next_token_loss
from tests.helpers import assert_close, normal
from tests.models.tiny_models import TINY

X = np.asarray(normal(0, 2, 6, 4))
H, IDS = X[:, 0], np.arange(12).reshape(2, 6)
DOCUMENTS = np.array([[1, 1, 2, 2, 2, 0], [0, 1, 1, 1, 1, 1]])
ATTENTION = {"masked": True, "causal": True, "use_bias": True, "rotary": 7.0, "dropout": 0.5}
LAYERS = {
    "dense": (nn.Serial(nn.LoRA(nn.Dense(3), 2), nn.Dropout(0.5, [1]), nn.Softmax()), X),
    "experts": (nn.Experts(nn.Dense(3), 3, top_k=2, masked=True), (X, DOCUMENTS)),
    "embedding": (nn.Embedding(12, 3), IDS),
    "conv": (nn.Serial(nn.Conv(3, 2), nn.AvgPool(2), nn.MaxPool(2), nn.Flatten()), X),
    "norms": (nn.Serial(nn.LayerNorm(), nn.RMSNorm(), nn.BatchNorm()), X),
    "sequences": (nn.Serial(nn.LSTM(3), nn.GRU(3)), X),
    "lstm cell": (nn.LSTMCell(4), (H, (H, H))),
    "gru cell": (nn.GRUCell(4), (H, H)),
    "attention": (nn.Attention(4, 2, **ATTENTION), (X, DOCUMENTS > 0)),
    "by pairs": (nn.Attention(4, 2, **ATTENTION), (X, np.ones((2, 6, 6), int))),
    "by heads": (nn.Attention(4, 2, memory=16_000, **ATTENTION), (X, DOCUMENTS)),
    "heads": (nn.MultiHead(nn.AttentionHead(2, causal=True, masked=True), 2), (X, DOCUMENTS)),
    "ensemble": (nn.Ensemble(nn.Repeat(nn.Dense(4), 2), 2), X),
    "reversible": (nn.Reversible(nn.Dense(4), nn.Dense(4), 2), (X, X)),
}


def gradient(model, x, training):
    def total(model):
        return jnp.sin(jax.tree.leaves(model.apply(x, 0, training)[0])[0]).sum()

    return jax.grad(total)(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_starts_infers_and_trains(name):
    layer, x = LAYERS[name]
    with jax.numpy_rank_promotion("raise"):
        jax.eval_shape(lambda: (layer.init(x)(x), gradient(layer.init(x), x, True)))


def test_features_go_on_the_last_axis_where_all_axes_are_as_long():
    x = np.asarray(normal(0, 3, 3, 3))
    with jax.numpy_rank_promotion("raise"):
        model = nn.Serial(nn.Dense(3), nn.BatchNorm(epsilon=0)).init(x)
        model = jax.tree.map(
            lambda w: w + np.float32([1, 2, 3]).reshape(*[1] * (w.ndim - 1), 3), model
        )
        y = model(x)
    w = jax.device_get(model.weights | model.state)
    normed = (x @ w["0/w"] + w["0/b"] - w["1/mean"]) / np.sqrt(w["1/variance"])
    assert_close(y, normed * w["1/scale"] + w["1/bias"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "llama3", "bert"])
@pytest.mark.parametrize("mask", [DOCUMENTS, DOCUMENTS > 0], ids=["documents", "booleans"])
def test_a_pretrained_model_loads_mixes_and_trains(name, mask):
    with jax.numpy_rank_promotion("raise"):
        base = (load_bert if name == "bert" else load_llama)(TINY / name)
        model = nn.add_lora(base, 2)
        jax.eval_shape(lambda: gradient(model, (IDS, mask), True))
        jax.eval_shape(lambda: nn.mix_lora([base, model], [1, 0], (IDS, mask)))
        if name != "bert":
            jax.eval_shape(jax.grad(next_token_loss), model, IDS, mask)
