"""Compares the other families, classifiers and `generate` with transformers and PEFT.

It needs the `reference` extra. With `--save`, it keeps those libraries' values and tiny folders for
the tests:

    python -m tests.models.make_families --save
"""

import argparse
import copy
import shutil
import tempfile
from pathlib import Path

import numpy as np

from abreast.models import generate, load_bert, load_llama, load_peft, save_peft
from tests.models.make_reference import HERE, IDS, MASK, SMOLLM, TINY, with_random_adapters

DECODERS, CLASSIFIERS = ["mistral", "qwen2", "qwen3"], ["bert_head", "roberta_head"]
SEGMENTS = np.tile(np.arange(12) >= 3, (3, 1)).astype(int)
# RoBERTa takes the id 1 for padding.
WORDS, RIGHT = np.where(MASK, IDS, 1)[[0, 2, 0]], MASK[[0, 2, 0]]
PROMPTS = ["The capital of France is", "One, two,", "def add(a, b):\n    return", "Dear Sam, I"]
INDEX, NEW_TOKENS = [1, 0, 2, 1], 12
FILTERS = [(0.7, 5, None), (1.0, None, 0.8), (1.5, 20, 0.5), (1.0, None, 1e-4), (2.0, 99, 1.0)]
LOGITS = np.random.default_rng(0).normal(0, 2, (4, 50)).astype(np.float32)


def compare(label, ours, theirs, ids, mask, segments=None):
    import torch

    given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
    given = {name: x for name, x in given.items() if x is not None}
    with torch.no_grad():
        result = theirs.eval()(**{name: torch.tensor(x) for name, x in given.items()})
    expected = (result.logits if "logits" in result else result.last_hidden_state).numpy()
    differences = np.abs(ours(tuple(given.values())) - expected)
    largest = (differences if expected.ndim == 2 else differences[mask > 0]).max()
    print(f"{label}: largest difference {largest:.1e}")
    assert largest < 1e-4
    return expected


def greedy(theirs, prompt, **settings):
    """What transformers adds to one prompt alone, padded with its last token."""
    import torch

    ids = torch.tensor(np.asarray(prompt)[None])
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0, **settings}
    new = theirs.eval().generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return np.pad(
        new[0, len(prompt) :].numpy(), (0, len(prompt) + NEW_TOKENS - new.shape[1]), "edge"
    )


def with_random_head(model):
    normal = np.random.default_rng(1).normal
    head = {p: normal(0, 0.3, w.shape) for p, w in model.weights.items() if "classifier" in p}
    return model.replace(weights=model.weights | {p: np.float32(w) for p, w in head.items()})


def handed_over(ours, theirs):
    from peft import PeftModel

    with tempfile.TemporaryDirectory() as folder:
        save_peft(ours, folder)
        return PeftModel.from_pretrained(copy.deepcopy(theirs), folder)


def stored(model, folder):
    import torch

    for weight in model.parameters():  # so that no bias is 0, and no scale 1
        weight.data = torch.randn_like(weight).mul(0.4).bfloat16().float()
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return model


def decoders(folder):
    import transformers as t

    tiny = TINY | {"num_key_value_heads": 2, "sliding_window": 4, "eos_token_id": 7}
    sliding = {"use_sliding_window": True, "max_window_layers": 1}
    models = [
        t.MistralForCausalLM(t.MistralConfig(**tiny)),
        t.Qwen2ForCausalLM(t.Qwen2Config(**tiny, **sliding, tie_word_embeddings=True)),
        t.Qwen3ForCausalLM(t.Qwen3Config(**tiny, head_dim=8)),
    ]
    for name, theirs in zip(DECODERS, models, strict=True):
        stored(theirs, folder / name)
        ours = with_random_adapters(base := load_llama(folder / name), 0.2)
        yield name, compare(name, base, theirs, IDS, MASK)
        adapted = handed_over(ours, theirs)
        yield f"{name}_with_ours", compare(f"{name}, with our adapter", ours, adapted, IDS, MASK)
        tokens = np.stack(
            [greedy(adapted, ids[mask > 0]) for ids, mask in zip(IDS, MASK, strict=True)]
        )
        assert np.array_equal(generate(ours, IDS, MASK, max_new_tokens=NEW_TOKENS).ids, tokens)
        yield f"{name}_tokens", tokens


def classifiers(folder):
    import torch
    import transformers as t
    from peft import LoraConfig, get_peft_model

    models = [
        t.BertForSequenceClassification(t.BertConfig(**TINY, num_labels=3)),
        t.RobertaForSequenceClassification(t.RobertaConfig(**TINY, num_labels=3)),
    ]
    batch = WORDS, RIGHT, SEGMENTS
    for name, theirs in zip(CLASSIFIERS, models, strict=True):
        stored(theirs, folder / name)
        yield name, compare(name, base := load_bert(folder / name), theirs, *batch)
        bare = load_bert(folder / name, labels=0)
        yield f"{name}_states", compare(f"{name}, with no head", bare, theirs.base_model, *batch)

        ours = with_random_head(with_random_adapters(load_bert(folder / name, labels=2), 0.2))
        other = {"num_labels": 2, "ignore_mismatched_sizes": True, "dtype": torch.float32}
        adapted = handed_over(ours, type(theirs).from_pretrained(folder / name, **other))
        yield f"{name}_with_ours", compare(f"{name}, with our head", ours, adapted, *batch)

        settings = {"r": 2, "lora_dropout": 0.25, "target_modules": ["query", "dense"]}
        adapted = get_peft_model(copy.deepcopy(theirs), LoraConfig(task_type="SEQ_CLS", **settings))
        for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
            torch.nn.init.normal_(weight, std=0.2)
        adapted.save_pretrained(peft := folder / f"{name}_peft")
        (peft / "README.md").unlink()
        yield peft.name, compare(f"{name}, with PEFT's", load_peft(base, peft), adapted, *batch)

    with tempfile.TemporaryDirectory() as masked:
        stored(t.BertForMaskedLM(t.BertConfig(**TINY)), Path(masked))
        ours = with_random_head(with_random_adapters(load_bert(masked, labels=2), 0.2))
        theirs = t.BertForSequenceClassification.from_pretrained(masked, dtype=torch.float32)
        compare("BERT with a new pooler", ours, handed_over(ours, theirs), *batch)


def filters():
    import torch
    import transformers as t

    for number, (temperature, top_k, top_p) in enumerate(FILTERS):
        scores = t.TemperatureLogitsWarper(temperature)(None, torch.tensor(LOGITS))
        scores = t.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
        scores = t.TopPLogitsWarper(top_p)(None, scores) if top_p else scores
        yield f"filter_{number}", scores.softmax(-1).numpy()


def smollm_adapters(base):
    return [base, with_random_adapters(base, 0.01), with_random_adapters(base, 0.02)]


def pretrained():
    import torch
    import transformers as t

    texts = ["Many networks, side by side.", "One."], ["Are they fast?", "Is that all of them?"]
    for name, auto in (
        ("FacebookAI/roberta-base", t.AutoModel),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", t.AutoModelForSequenceClassification),
    ):
        batch = t.AutoTokenizer.from_pretrained(name)(*texts, padding=True, return_tensors="np")
        arrays = map(batch.get, ("input_ids", "attention_mask", "token_type_ids"))
        compare(name, load_bert(name), auto.from_pretrained(name, dtype=torch.float32), *arrays)

    tokenizer = t.AutoTokenizer.from_pretrained(SMOLLM)
    batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="np")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    ours = smollm_adapters(load_llama(SMOLLM))
    bare = t.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    theirs = [bare, *(handed_over(each, bare) for each in ours[1:])]
    rows = zip(INDEX, ids, mask, strict=True)
    tokens = np.stack([greedy(theirs[i], prompt[flags > 0]) for i, prompt, flags in rows])
    found = generate(ours, ids, mask, max_new_tokens=NEW_TOKENS, index=INDEX)
    print(f"{SMOLLM}: {np.sum(found.ids == tokens)} of {tokens.size} greedy tokens are equal")
    assert np.array_equal(found.ids, tokens)
    yield from {"smollm_ids": ids, "smollm_mask": mask, "smollm_tokens": tokens}.items()


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true")
    saves = parser.parse_args().save
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        found = [*decoders(Path(folder)), *classifiers(Path(folder)), *filters(), *pretrained()]
        np.savez(Path(folder, "families.npz"), **dict(found))
        if saves:
            shutil.copytree(folder, HERE / "tiny", dirs_exist_ok=True)


if __name__ == "__main__":
    main()
