"""Mistral, Qwen, RoBERTa and classifiers, against what make_families.py had transformers give."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import abreast as ab
from abreast import nn
from abreast.models import generate, load_bert, load_llama, load_peft, save_peft
from tests.helpers import assert_close
from tests.models.make_families import (
    CLASSIFIERS,
    DECODERS,
    RIGHT,
    SEGMENTS,
    WORDS,
    with_random_head,
)
from tests.models.make_reference import IDS, MASK, with_random_adapters
from tests.models.tiny_models import OUTPUTS, TINY, check, edited, tiny

BATCH = WORDS, RIGHT, SEGMENTS


def check_logits(model, name):
    assert_close(jax.jit(lambda model: model(BATCH))(model), OUTPUTS[name], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_equals_transformers_whole_and_head_by_head(name):
    check(tiny(name), name)
    check(with_random_adapters(load_llama(TINY / name, memory="48KiB"), 0.2), f"{name}_with_ours")


@pytest.mark.slow
def test_a_window_counts_within_each_packed_document():
    packed, model = np.repeat([[1, 2]], 6, axis=1), tiny("mistral")
    alone = model((IDS[:1].reshape(2, 6), None))
    assert_close(model((IDS[:1], packed)), alone.reshape(1, 12, -1), 1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "windows"),
    [
        ("mistral", {"sliding_window": None}, None),
        ("qwen2", {"layer_types": None}, (None, 4, 4)),
        ("qwen2", {"layer_types": None, "max_window_layers": 0}, (4, 4, 4)),
        ("qwen2", {"layer_types": None, "use_sliding_window": False}, None),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"] * 2}, (4, None, 4)),
    ],
)
def test_windows_as_configs_spell_them(tmp_path, name, settings, windows):
    assert load_llama(edited(name, tmp_path, **settings)).layer.windows == windows


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {"model_type": "qwen2_moe"}),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 4}}),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}),
        ("mistral", {"layer_types": ["full_attention"] * 3}),
    ],
)
def test_what_a_family_may_have_and_is_not_implemented_is_refused(tmp_path, name, settings):
    with pytest.raises(ValueError, match=f"has {next(iter(settings))}="):
        load_llama(edited(name, tmp_path, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_equals_transformers_and_peft_in_both_directions(tmp_path, name):
    check_logits(tiny(name), name)
    states = load_bert(TINY / name, labels=0)(BATCH)
    assert_close(states[RIGHT > 0], OUTPUTS[f"{name}_states"][RIGHT > 0], 1e-4)
    assert_close(load_bert(TINY / name, labels=3), tiny(name), 0)

    theirs = load_peft(tiny(name), TINY / f"{name}_peft")
    check_logits(theirs, f"{name}_peft")
    save_peft(theirs, tmp_path)
    assert_close(
        *(load_file(f / "adapter_model.safetensors") for f in (tmp_path, TINY / f"{name}_peft")), 0
    )
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["lora_dropout"], config["task_type"]) == (0.25, "SEQ_CLS")
    assert config["modules_to_save"] == ["classifier"]

    base = load_bert(TINY / name, labels=2)
    save_peft(with_random_head(with_random_adapters(base, 0.2)), tmp_path)
    check_logits(load_peft(load_bert(TINY / name, labels=2, rng=1), tmp_path), f"{name}_with_ours")
    with pytest.raises(ValueError, match="give load_bert `labels`"):
        load_peft(load_bert(TINY / name, labels=0), tmp_path)


@pytest.mark.extended
def test_a_new_head_trains_with_the_adapters_and_their_dropout():
    def loss(model, batch, key, training=True):
        logits, _ = model.apply(batch[:2], key, training=training)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[2]).mean()

    base, data = load_bert(TINY / "bert", labels=2), (WORDS[:2], RIGHT[:2], np.array([0, 1]))
    models = [nn.add_lora(base, 2, dropout=0.1, rng=seed) for seed in range(2)]
    members = ab.Members(models, shared=lambda path: "lora_" not in path)
    run = ab.fit(members, loss, optax.adam(0.01), data, epochs=3, progress=False)
    moved = {p for p, w in run.members[0].weights.items() if (w != models[0].weights[p]).any()}
    head = {"classifier/lora_logits/w", "classifier/lora_logits/b"}
    assert moved == head | {p for p in models[0].weights if p.endswith(("lora_a", "lora_b"))}
    mixed = nn.mix_lora(run.members, [1, 0], data[:2])
    assert_close(mixed, np.stack([run.members[1 - i](data[:2])[i] for i in range(2)]))
    with pytest.raises(ValueError, match=r"LoRA's dropout .* inference mode"):
        ab.fit(
            members, lambda model, batch, key: model(batch[:2]).sum(), optax.sgd(1), data, epochs=1
        )


@pytest.mark.slow
def test_a_decoder_that_release_0_2_pickled_generates():
    model = pickle.loads((Path(__file__).parents[1] / "release/llama_0_2.pickle").read_bytes())
    check(model, "plain")
    found = (
        generate(each, IDS, MASK, max_new_tokens=3, stop=())
        for each in (model, load_peft(tiny("tied"), TINY / "plain"))
    )
    assert_close(*found, 0)
    with pytest.raises(ValueError, match="Give `stop`"):
        generate(model, IDS, max_new_tokens=1)


def test_a_head_is_read_even_if_peft_did_not_list_it(tmp_path):
    folders = edited("bert_head_peft", tmp_path, modules_to_save=None), TINY / "bert_head_peft"
    assert_close(*(load_peft(tiny("bert_head"), folder) for folder in folders), 0)


def test_a_head_of_another_form_can_be_left_out(tmp_path):
    folder = edited("bert", tmp_path, architectures=["BertForSequenceClassification"])
    assert_close(load_bert(folder, labels=0), tiny("bert"), 0)
    with pytest.raises(ValueError, match="give labels=0"):
        load_bert(folder)
