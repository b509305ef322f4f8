import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from abreast.models import load_llama, next_token_loss
from tests.helpers import assert_close, scratch
from tests.models.make_reference import IDS, KEPT_LOGITS, LLAMA3, MASK, SMOLLM
from tests.models.tiny_models import OUTPUTS, TINY, check, edited, tiny

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.slow
def test_smollm_equals_the_transformers_library_with_padding_on_either_side():
    reference = np.load(Path(__file__).parent / "smollm_reference.npz")
    ids, mask = reference["ids"], reference["mask"] > 0
    assert not mask[:, 0].all() and not mask[:, -1].all()
    logits = jax.jit(lambda model: model((ids, mask))[KEPT_LOGITS])(load_llama(SMOLLM))
    np.testing.assert_allclose(logits[mask], reference["logits"][mask], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "48KiB"])
@pytest.mark.parametrize("name", ["tied", "llama3"])
def test_tiny_models_equal_the_transformers_library(name, memory):
    model = load_llama(TINY / name, memory=memory)
    assert {str(w.dtype) for w in model.weights.values()} == {"float32"}
    assert ("head/w" in model.weights) == (name != "tied")
    check(model, name)


@pytest.mark.slow
def test_bfloat16_is_kept_throughout():
    model = load_llama(TINY / "llama3", "bfloat16")
    assert {w.dtype for w in (*model.weights.values(), model((IDS, MASK)))} == {
        jnp.dtype("bfloat16")
    }
    assert next_token_loss(model, IDS, MASK).dtype == np.float32
    check(model, "llama3", 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_the_scaling_as_older_configs_spell_it(tmp_path, key):
    scaling = {n: v for n, v in LLAMA3.items() if not n.startswith("rope")} | {key: "llama3"}
    old = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": LLAMA3["rope_theta"]}
    check(load_llama(edited("llama3", tmp_path, **old)), "llama3")
    with pytest.raises(AssertionError):
        check(load_llama(edited("llama3", tmp_path, **old | {"rope_scaling": None})), "llama3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_editors_save_it(tmp_path, encoding):
    config = edited("tied", tmp_path) / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()), indent=1), encoding, newline="\r\n"
    )
    assert_close(load_llama(str(tmp_path)), tiny("tied"), 0)


def test_a_tied_table_under_either_name_or_both(tmp_path):
    def renamed(tensors):
        return {HEAD if name == TABLE else name: x for name, x in tensors.items()}

    for change in renamed, lambda tensors: tensors | {HEAD: tensors[TABLE].copy()}:
        assert_close(load_llama(edited("tied", tmp_path, change)), tiny("tied"), 0)
    with pytest.raises(ValueError, match="set tie_word_embeddings to false"):
        load_llama(edited("tied", tmp_path, lambda tensors: tensors | {HEAD: -tensors[TABLE]}))
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
        load_llama(edited("tied", tmp_path, tie_word_embeddings=False))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"sliding_window": 4}, "sliding_window=4"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "type='linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks 'low_freq_factor'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings='false'"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "full_attention"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights"),
        ({"transformers_weights": "model.bin"}, "transformers_weights"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"hidden_size": "16"}, "hidden_size='16'"),
        ({"vocab_size": None}, "lacks 'vocab_size'"),
    ],
)
def test_what_is_not_implemented_is_refused_before_any_weight_is_read(tmp_path, changes, message):
    (edited("tied", tmp_path, **changes) / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load_llama(tmp_path)


def test_damaged_folders(tmp_path):
    edited("llama3", tmp_path)
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        load_llama(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        load_llama(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other"}}')
    with pytest.raises(ValueError, match="files beside it"):
        load_llama(tmp_path)
    with pytest.raises(ValueError, match=r"I8 at model\.embed_tokens"):
        load_llama(edited("tied", tmp_path / "b", lambda t: t | {TABLE: t[TABLE].astype(np.int8)}))


def test_the_first_context_at_the_top_of_the_config_wins(tmp_path):
    name = "original_max_position_embeddings"
    both = {"rope_parameters": LLAMA3 | {name: 8}, name: LLAMA3[name]}
    assert load_llama(edited("llama3", tmp_path, **both)).layer == tiny("llama3").layer


def test_bad_arguments():
    with pytest.raises(ValueError, match="`dtype` must be a floating"):
        load_llama(TINY / "tied", "1GiB")
    with pytest.raises(ValueError, match="`memory` must be"):
        load_llama(TINY / "tied", memory="much")
    with pytest.raises(Exception, match="`ids` must be integers"):
        tiny("tied")((IDS.astype(np.float32), MASK))
    with pytest.raises(ValueError, match="`counted` needs the shape"):
        next_token_loss(tiny("tied"), IDS, MASK, MASK[:, 1:])
    with pytest.raises(TypeError, match="labels != -100"):
        next_token_loss(tiny("tied"), IDS, MASK, IDS)
    with pytest.raises(TypeError, match="from load_llama"):
        next_token_loss(tiny("bert"), IDS, MASK)


LOSS = jax.jit(next_token_loss)


@pytest.mark.slow
@settings(max_examples=8)
@given(st.sampled_from(["tied", "llama3"]), st.integers(0, 99), st.sampled_from([0, 0.5, 1]))
def test_the_loss_is_the_mean_over_the_tokens_that_count(name, seed, share):
    counted = np.random.default_rng(seed).random(IDS.shape) < share
    losses = [
        -log_softmax(OUTPUTS[name][row, t - 1])[IDS[row, t]]
        for row, t in np.argwhere(counted & (MASK > 0))
        if t and MASK[row, t - 1]
    ]
    assert_close(
        LOSS(tiny(name), np.where(MASK, IDS, -100), MASK, counted), np.mean(losses or 0), 1e-4
    )


@pytest.mark.extended
def test_a_budget_bounds_the_logits_and_changes_no_gradient(tmp_path):
    def widened(tensors):
        return tensors | {TABLE: np.tile(tensors[TABLE], (200, 1))}

    folder, budget = edited("tied", tmp_path, widened, vocab_size=8000), 2**21
    ids = np.random.default_rng(0).integers(0, 8000, (4, 64))

    def plain(model):
        logits = jax.nn.log_softmax(model((ids, None))[:, :-1])
        return -jnp.take_along_axis(logits, ids[:, 1:, None], -1).mean()

    gradient = jax.value_and_grad(lambda model: next_token_loss(model, ids, ids >= 0))
    whole, bounded = load_llama(folder), load_llama(folder, memory=budget)
    assert scratch(gradient, bounded) < 2 * budget < ids.size * 8000 * 4 < scratch(gradient, whole)
    ours, theirs = jax.jit(gradient)(bounded), jax.jit(jax.value_and_grad(plain))(whole)
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs))
