"""`save_peft` writes each weight that differs from the base's, or refuses."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import abreast as ab
from abreast import nn
from abreast.models import _checkpoints, load_llama, load_peft, next_token_loss, save_peft
from tests.helpers import assert_close
from tests.models.make_reference import IDS, MASK
from tests.models.tiny_models import edited, tiny

QUERY = "decoder/block/attention/heads/query"


def adapted(base):
    return nn.add_lora(base, 2, lambda path: path.endswith("query"), alpha=4.0)


def moved(model, path, entry=0, by=1e-3):
    weight = np.array(model.weights[path])
    weight.flat[entry % weight.size] += by
    return model.replace(weights=model.weights | {path: weight})


def whole_layers(model, folder, **options):
    save_peft(model, folder, **options)
    return json.loads((folder / "adapter_config.json").read_text())["modules_to_save"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "llama3", "bert"])
@settings(max_examples=8)
@given(data=st.data())
def test_a_change_to_any_one_number_comes_back_or_is_refused(tmp_path_factory, name, data):
    model, folder = adapted(tiny(name)), tmp_path_factory.mktemp("adapter")
    path = data.draw(st.sampled_from(sorted(model.weights)))
    model = moved(model, path, data.draw(st.integers(0, 10_000)))
    is_tied = (name, path) == ("tied", "embeddings/w")
    if is_tied or path.endswith(("query/layer/w", "query_bias")):
        with pytest.raises(
            ValueError, match=f"differs from its base at {path.replace('/layer', '')}"
        ):
            save_peft(model, folder)
        assert not list(folder.iterdir())
    else:
        save_peft(model, folder)
        assert_close(load_peft(tiny(name), folder), model, 0)


def test_a_trained_head_is_written_as_peft_names_it(tmp_path):
    model = moved(adapted(tiny("llama3")), "head/w")
    assert whole_layers(model, tmp_path) == ["lm_head"]
    saved = load_file(tmp_path / "adapter_model.safetensors")["base_model.model.lm_head.weight"]
    assert np.array_equal(saved, model.weights["head/w"].T)
    assert whole_layers(load_peft(tiny("llama3"), tmp_path), tmp_path) == ["lm_head"]


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.astype(jnp.bfloat16),
        lambda w: w.astype(np.float16),
        lambda w: w.astype(jnp.bfloat16).astype(np.float32),
        lambda w: w.astype(np.float64),
        lambda w: 0.3 * w + 0.7 * (w + w + w) / 3,
    ],
    ids=["bfloat16", "float16", "there and back", "float64", "a mean"],
)
def test_a_cast_or_rounding_is_no_change_and_hides_none(tmp_path, change):
    model = jax.tree.map(change, jax.device_get(adapted(tiny("llama3"))))
    assert whole_layers(model, tmp_path) is None
    assert whole_layers(moved(model, "norm/scale", by=0.02), tmp_path) == ["model.norm"]


def test_a_base_of_the_users_own(tmp_path):
    tuned = moved(tiny("tied"), f"{QUERY}/w")
    model = adapted(tuned)
    with pytest.raises(ValueError, match="give it as `base`"):
        save_peft(model, tmp_path)
    for base in tuned, jax.device_get(tuned), model:
        assert whole_layers(model, tmp_path, base=base) is None
    assert_close(load_peft(tuned, tmp_path), model, 0)
    assert whole_layers(moved(model, "norm/scale"), tmp_path, base=tuned) == ["model.norm"]


def test_a_head_that_the_pretrained_model_lacks_is_refused(tmp_path):
    bert = adapted(tiny("bert"))
    model = nn.Serial(*bert.layer.layers, nn.Dense(2, name="labels")).init((IDS, MASK))
    model = model.replace(weights=model.weights | bert.weights)
    with pytest.raises(ValueError, match="at labels/"):
        save_peft(model, tmp_path)
    assert whole_layers(model, tmp_path, base=model) is None


def test_two_checkpoints_are_one_kind_and_stay_known_in_a_pickle(tmp_path, monkeypatch):
    other = load_llama(edited("tied", tmp_path, lambda t: {n: 2 * x for n, x in t.items()}))
    models = [adapted(tiny("tied")), adapted(other)]
    assert jax.tree.structure(models[0]) == jax.tree.structure(models[1])
    stored = pickle.dumps(ab.Members(models))
    monkeypatch.setattr(_checkpoints, "_KNOWN", {})  # as in a new process
    for model in pickle.loads(stored):
        assert whole_layers(model, tmp_path) is None
        assert whole_layers(moved(model, "norm/scale"), tmp_path) == ["model.norm"]


def test_a_pickle_with_no_sketches_is_of_the_same_kind_and_saves(tmp_path, monkeypatch):
    model = adapted(tiny("tied"))
    with monkeypatch.context() as patch:
        patch.delattr(_checkpoints.Pretrained, "__getstate__")
        stored = pickle.dumps(model)
    old = pickle.loads(stored)
    assert old.layer.checkpoints is None and old.layer == model.layer
    assert whole_layers(old, tmp_path) is None


@pytest.mark.slow
def test_what_fit_trained_survives_a_file_and_a_peft_folder(tmp_path):
    def loss(model, batch, key):
        return next_token_loss(model, *batch)

    base = tiny("llama3")
    options = {"epochs": 2, "trainable": lambda p: "lora_" in p or "norm" in p, "progress": False}
    members = ab.fit([adapted(base)], loss, optax.sgd(0.1), (IDS, MASK), **options).members
    ab.save(tmp_path / "members", members)
    assert len(whole_layers(ab.load(tmp_path / "members", adapted(base), 0), tmp_path)) == 7
    assert_close(load_peft(base, tmp_path), members[0], 0)
