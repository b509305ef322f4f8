"""An adapter's dropout, and merging adapters into their matrices."""

import re

import jax
import numpy as np
import pytest

from abreast import nn
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)


def trained(model):
    normal = np.random.default_rng(1).normal
    new = {p: np.float32(normal(size=w.shape)) for p, w in model.weights.items() if "lora_b" in p}
    return model.replace(weights=model.weights | new)


def test_dropout_falls_on_the_inputs_of_the_adapter_alone():
    eye, x = np.eye(4, dtype=np.float32), np.ones((500, 4), np.float32)
    model = nn.add_lora(nn.Dense(4, use_bias=False).init(x), 4, dropout=0.2)
    model = model.replace(weights={"layer/w": 10 * eye, "lora_a": eye, "lora_b": eye})
    values, counts = np.unique(model.apply(x, 0, training=True)[0], return_counts=True)
    assert values.tolist() == [10, 11.25] and counts[0] / x.size == pytest.approx(0.2, abs=0.03)
    assert (model(x) == 11).all()


def test_a_budget_that_cannot_hold_adapters_with_dropout_is_refused():
    def outputs(memory):
        model = nn.add_lora(nn.Attention(4, 2, memory=memory).init(X), 2, dropout=0.5)
        return jax.eval_shape(lambda: model.apply(X, 0, training=True)[0])

    with pytest.raises(nn.LayerError, match="`memory` must be at least") as caught:
        outputs(100)
    assert outputs(int(re.search(r"(\d+) bytes", str(caught.value))[1])).shape == X.shape


def test_a_users_own_layer_gets_an_adapter_whatever_its_name():
    model = nn.add_lora(nn.Serial(nn.Dense(2, name="lora_head")).init(X), 2)
    assert "lora_head/lora_a" in model.weights


def test_a_merged_model_is_plain_and_gives_the_same_outputs():
    tied = nn.Dense(4)
    base = nn.Serial(nn.Repeat(nn.Attention(4, 2), 2), tied, nn.Tanh(), tied).init(X)
    once = nn.add_lora(base, 2, alpha=0.3, dropout=0.1)
    model = trained(nn.add_lora(once, 1, lambda path: path.endswith("query/layer"), alpha=0.1))
    merged = nn.merge_lora(model)
    assert merged.layer == base.layer and merged.weights.keys() == base.weights.keys()
    assert_close(merged(X), model(X), 1e-4)
    assert not np.allclose(merged(X), base(X), atol=0.01)


def test_an_adapter_over_another_layer_cannot_be_merged():
    with pytest.raises(ValueError, match="adapter at lora_a"):
        nn.merge_lora(nn.LoRA(nn.Serial(nn.Dense(4), nn.Relu()), 2).init(X))
