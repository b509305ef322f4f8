import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import abreast as ab
from abreast import nn
from abreast.models import load_peft, next_token_loss, save_peft
from tests.helpers import assert_close
from tests.models.make_reference import ADAPTERS, IDS, MASK, with_random_adapters
from tests.models.tiny_models import TINY, check, edited, tiny

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_folder_that_peft_wrote_gives_its_outputs(name):
    base = tiny(ADAPTERS[name][0])
    model = load_peft(base, TINY / name)
    check(model, name)
    assert {*map(id, base.weights.values())} <= {*map(id, model.weights.values())}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tied", "llama3", "bert"])
def test_our_folder_gives_the_outputs_that_peft_gave_for_it(tmp_path, name):
    model = with_random_adapters(tiny(name), 0.2)
    save_peft(model, tmp_path / "new" / "folder")
    loaded = load_peft(tiny(name), tmp_path / "new" / "folder")
    assert_close(loaded.weights, model.weights, 0)
    check(loaded, f"{name}_with_ours")


@pytest.mark.parametrize("name", ["plain", "encoder"])
def test_we_write_what_peft_wrote(tmp_path, name):
    save_peft(load_peft(tiny(ADAPTERS[name][0]), TINY / name), tmp_path, base_name="a/b")
    theirs = {n: x for n, x in load_file(TINY / name / WEIGHTS).items() if "pooler" not in n}
    assert_close(load_file(tmp_path / WEIGHTS), theirs, 0)
    config, expected = (json.loads((f / CONFIG).read_text()) for f in (tmp_path, TINY / name))
    assert config.keys() <= expected.keys() and config["base_model_name_or_path"] == "a/b"
    assert all(config[n] == expected[n] for n in ("r", "lora_alpha", "peft_type", "bias"))
    assert sorted(file.name for file in tmp_path.iterdir()) == [CONFIG, WEIGHTS]


def test_a_target_in_bert_does_not_select_the_layer_whose_name_ends_with_it(tmp_path):
    save_peft(nn.add_lora(tiny("bert"), 2, lambda path: path.endswith("down")), tmp_path)
    targets = json.loads((tmp_path / CONFIG).read_text())["target_modules"]
    assert re.fullmatch(targets, "encoder.layer.2.output.dense")
    assert not re.fullmatch(targets, "encoder.layer.2.attention.output.dense")


@pytest.mark.slow
def test_an_adapter_of_bert_under_a_head_and_in_half_precision(tmp_path):
    def change(tensors):
        return {
            n.replace(".model.", ".model.bert."): x.astype(np.float16) for n, x in tensors.items()
        }

    check(load_peft(tiny("bert"), edited("encoder", tmp_path, change)), "encoder", 2e-3)


@pytest.mark.slow
def test_what_fills_an_uneven_adapter_has_no_gradient():
    model = load_peft(tiny("llama3"), TINY / "uneven")
    gradient = jax.jit(jax.grad(next_token_loss))(model, IDS, MASK)
    for path in "decoder/block/feed_forward/up/lora_a", "decoder/block/feed_forward/up/lora_b":
        assert np.array_equal(gradient.weights[path] == 0, model.weights[path] == 0)
        assert not model.weights[path][1].any()


@pytest.mark.parametrize(
    "changes",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["classifier"]},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 1]]},
        {"kasa_config": {}},
        {"exclude_modules": 5},
        {"exclude_modules": [None]},
        {"target_modules": ["q_proj", 1]},
        {"target_modules": None},
        {"layers_to_transform": "0"},
        {"layers_to_transform": [True]},
        {"modules_to_save": "norm"},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"use_a_variant_yet_to_come": True},
    ],
    ids=str,
)
def test_other_variants_are_refused_by_name_before_any_weight_is_read(tmp_path, changes):
    (edited("plain", tmp_path, **changes) / WEIGHTS).unlink()
    with pytest.raises(ValueError, match=f"has {next(iter(changes))}="):
        load_peft(tiny("tied"), tmp_path)


@pytest.mark.parametrize(
    ("base", "tensors", "changes", "message"),
    [
        ("llama3", None, {}, r"shape \(16, 2\) at .*q_proj\.lora_B.*calls for \(32, 2\)"),
        ("bert", None, {}, "for another model"),
        ("tied", None, {"r": 4}, r"calls for \(4, 16\)"),
        ("tied", None, {"alpha_pattern": {"(": 1}}, "no regular expression"),
        ("tied", lambda t: {n: t[n] for n in sorted(t)[1:]}, {}, "lacks the tensor .*lora_A"),
        ("tied", lambda t: t | {"e.lora_embedding_A": np.ones(1)}, {}, "lora_embedding_A"),
        ("tied", lambda t: {}, {"target_modules": ["x"]}, "holds no adapter"),
        ("tied", None, {"target_modules": ["q_proj"]}, "v_proj.*does not target it"),
        ("tied", None, {"layers_to_transform": 0}, r"layers\.1\..*does not target it"),
        ("tied", None, {"exclude_modules": ".*2.*"}, r"layers\.2\..*does not target it"),
        ("tied", None, {"target_modules": "all-linear"}, "lacks the tensor .*k_proj"),
    ],
)
def test_a_folder_that_does_not_suit_the_base(tmp_path, base, tensors, changes, message):
    with pytest.raises(ValueError, match=message):
        load_peft(tiny(base), edited("plain", tmp_path, tensors, **changes))


def test_a_llama_with_no_head_and_copies_of_its_embeddings(tmp_path):
    def headless(tensors):
        return {name.replace(".model.model.", ".model."): x for name, x in tensors.items()}

    base, names = tiny("tied"), ("model.embed_tokens", "lm_head")
    table = np.asarray(base.weights["embeddings/w"], np.float16)
    copies = {f"base_model.model.{name}.weight": table.copy() for name in names}
    for change in headless, lambda tensors: tensors | copies:
        loaded = load_peft(base, edited("plain", tmp_path, change))
        assert_close(loaded, load_peft(base, TINY / "plain"), 0)


def test_a_head_that_was_changed_is_refused():
    base = tiny("llama3")
    with pytest.raises(ValueError, match=r"other weights at .*lm_head"):
        load_peft(
            base.replace(weights=base.weights | {"head/w": -base.weights["head/w"]}),
            TINY / "uneven",
        )


def test_bad_arguments_leave_an_old_folder_as_it_was(tmp_path):
    base = tiny("tied")
    model = load_peft(base, edited("plain", tmp_path))
    with_a_head = nn.Serial(*tiny("bert").layer.layers, nn.Dense(2)).init((IDS, MASK))
    for bad, error, message in [
        (base, ValueError, "no adapters"),
        (nn.add_lora(model, 1), ValueError, "one adapter over another"),
        (nn.add_lora(with_a_head, 1), ValueError, "no layer of the pretrained"),
        (ab.Members([model]), TypeError, "Pick one"),
        (nn.add_lora(nn.Dense(2).init(np.ones(2)), 1), TypeError, "ab.save"),
    ]:
        with pytest.raises(error, match=message):
            save_peft(bad, tmp_path)
    with pytest.raises(NotADirectoryError):
        save_peft(model, tmp_path / CONFIG)
    with pytest.raises(ValueError, match="already has an adapter"):
        load_peft(nn.add_lora(base, 2), tmp_path)
    assert_close(load_peft(base, tmp_path), model, 0)
    (tmp_path / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="never read"):
        load_peft(base, tmp_path)
