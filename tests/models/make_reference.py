"""Compares our models and adapters with transformers and PEFT, in both directions.

It needs the `reference` extra. With `--save`, it keeps those libraries' values and tiny folders for
the tests:

    python -m tests.models.make_reference --save
"""

import argparse
import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np

from abreast import nn
from abreast.models import load_bert, load_llama, load_peft, save_peft

HERE = Path(__file__).parent
MINILM, SMOLLM = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["Many networks, side by side.", "One."]
KEPT_LOGITS = np.s_[..., ::768]
IDS = np.random.default_rng(0).integers(0, 40, (3, 12))
MASK = np.array([[1] * 12, [0] * 5 + [1] * 7, [1] * 4 + [0] * 8])
TINY = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
TINY |= {"num_attention_heads": 4, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
# For each folder that PEFT writes, its base and its settings.
ADAPTERS = {
    "plain": ("tied", {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}),
    "uneven": (
        "llama3",
        {"r": 3, "lora_alpha": 5, "use_rslora": True, "lora_dropout": 0.1}
        | {"target_modules": r"lm_head|.*\.[02]\..*_proj"}
        | {"rank_pattern": {"2.mlp.up_proj": 5, "k_proj": 1}, "alpha_pattern": {r"0\..*o_proj": 9}},
    ),
    "encoder": ("bert", {"r": 2, "lora_alpha": 4, "target_modules": ["query", "dense"]}),
}


def outputs(model, ids=IDS, mask=MASK):
    import torch

    with torch.no_grad():
        given = model.eval()(input_ids=torch.tensor(ids), attention_mask=torch.tensor(mask))
    return (given.logits if "logits" in given else given.last_hidden_state).numpy()


def compare(label, ours, theirs, ids=IDS, mask=MASK):
    expected = outputs(theirs, ids, mask)
    difference = np.abs(ours((ids, mask)) - expected)[mask > 0].max()
    print(f"{label}: largest difference {difference:.1e}")
    assert difference < 1e-3
    return expected


def with_random_adapters(base, size):
    """Two ranks and scales, on the output of attention and on two other layers."""
    model = nn.add_lora(base, 2, lambda path: path.endswith(("query", "down")), alpha=5)
    model = nn.add_lora(model, 3, lambda path: path.endswith("output"))
    normal = np.random.default_rng(0).normal
    trained = {p: normal(0, size, w.shape) for p, w in model.weights.items() if "lora_b" in p}
    return model.replace(weights=model.weights | {p: np.float32(w) for p, w in trained.items()})


def hand_over(label, base, theirs, size, *batch):
    from peft import PeftModel

    ours = with_random_adapters(base, size)
    with tempfile.TemporaryDirectory() as folder:
        save_peft(ours, folder)
        loaded = PeftModel.from_pretrained(copy.deepcopy(theirs), folder)
    return compare(f"{label}, with our adapter", ours, loaded, *batch)


def take_over(label, base, theirs, settings, folder, *batch):
    import torch
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(copy.deepcopy(theirs), LoraConfig(**settings))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3 / theirs.config.hidden_size**0.5)
    adapted.peft_config["default"].base_model_name_or_path = None
    adapted.save_pretrained(folder)
    Path(folder, "README.md").unlink()
    return compare(f"{label}, with PEFT's adapter", load_peft(base, folder), adapted, *batch)


def pretrained(folder):
    import torch
    from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

    for name, load, auto in (
        (MINILM, load_bert, AutoModel),
        (SMOLLM, load_llama, AutoModelForCausalLM),
    ):
        tokenizer, base = AutoTokenizer.from_pretrained(name), load(name)
        sides = ["right"] if name == MINILM else ["right", "left"]
        batches = [tokenizer(TEXTS, padding=True, padding_side=side) for side in sides]
        ids, mask = (
            np.concatenate([b[n] for b in batches]) for n in ("input_ids", "attention_mask")
        )
        theirs = auto.from_pretrained(name, dtype=torch.float32)
        expected = compare(name, base, theirs, ids, mask)
        hand_over(name, base, theirs, 0.02, ids, mask)
        with tempfile.TemporaryDirectory() as adapter:
            take_over(name, base, theirs, {"target_modules": "all-linear"}, adapter, ids, mask)
        if name == MINILM:
            np.savez(folder / "minilm_reference.npz", ids=ids, mask=mask, hidden=expected)
        else:
            np.savez(
                folder / "smollm_reference.npz", ids=ids, mask=mask, logits=expected[KEPT_LOGITS]
            )


def tiny(folder):
    import torch
    from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    biases = {"attention_bias": True, "mlp_bias": True}
    llama3 = LlamaConfig(
        **TINY, **biases, num_key_value_heads=2, head_dim=8, rope_parameters=LLAMA3
    )
    models = {
        "tied": LlamaForCausalLM(LlamaConfig(**TINY, tie_word_embeddings=True)),
        "llama3": LlamaForCausalLM(llama3),
        "bert": BertModel(BertConfig(**TINY)),
    }
    found, ours = {}, {}
    for name, model in models.items():
        for weight in model.parameters():  # so that no bias is 0, and no scale 1
            weight.data = torch.randn_like(weight).mul(0.4).bfloat16().float()
        stored = copy.deepcopy(model).bfloat16()
        stored.save_pretrained(folder / name, max_shard_size="8KB" if name == "llama3" else "1GB")
        (folder / name / "generation_config.json").unlink(missing_ok=True)
        ours[name] = (load_bert if name == "bert" else load_llama)(folder / name)
        found[name] = compare(name, ours[name], model)
        found[f"{name}_with_ours"] = hand_over(name, ours[name], model, 0.2)
    for name, (base, settings) in ADAPTERS.items():
        found[name] = take_over(name, ours[base], models[base], settings, folder / name)
    np.savez(folder / "outputs.npz", **found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true")
    saves = parser.parse_args().save
    with tempfile.TemporaryDirectory() as folder:
        tiny(Path(folder, "tiny"))
        pretrained(Path(folder))
        if saves:
            shutil.copytree(folder, HERE, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
