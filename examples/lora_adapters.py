"""Adapters from training to use: a sweep on one frozen SmolLM2, judged by what each one writes.

The task is made up. Given three words and an arrow, the model must write the first and the last of
them, and stop. Every config trains in one run, all of them then answer the same new prompts in one
batch, and the best is saved for PEFT. It needs the `hub` extra.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np
import optax
from huggingface_hub import hf_hub_download

import abreast as ab
from abreast import nn

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS, BATCH_SIZE, PROMPTS = 3, 8, 32
PROMPT_TOKENS, ANSWER_TOKENS = WORDS + 1, 3


def read_vocabulary():
    """The id of each token, in whose text "Ġ" stands for a space."""
    tokenizer = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_bytes())
    return tokenizer["model"]["vocab"]


def examples(vocabulary, count, seed):
    """Rows of ids: the words, an arrow, the first and the last word, and the end of the text."""
    words = sorted(i for text, i in vocabulary.items() if re.fullmatch("Ġ[a-z]{4,8}", text))
    drawn = np.random.default_rng(seed).choice(words[:2000], (count, WORDS))
    arrow, end = (np.full((count, 1), vocabulary[text]) for text in ("Ġ->", "<|im_end|>"))
    return np.hstack([drawn, arrow, drawn[:, [0, -1]], end])


def loss(model, ids, key, training=True):
    mask = np.ones(ids.shape, bool)
    is_answer = mask & (np.arange(ids.shape[1]) >= PROMPT_TOKENS)
    return ab.models.next_token_loss(model, ids, mask, is_answer, rng=key, training=training)


def answers_of(models, prompts):
    """What each model writes after each prompt, with shape `(models, prompts, tokens)`."""
    index = np.repeat(np.arange(len(models)), len(prompts))
    ids = np.tile(prompts, (len(models), 1))
    written = ab.models.generate(models, ids, max_new_tokens=ANSWER_TOKENS, index=index)
    return np.reshape(written.ids, (len(models), len(prompts), -1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 3e-3])
    parser.add_argument("--steps", type=int, default=40, help=f"of {BATCH_SIZE} examples each")
    parser.add_argument("--out", default="runs/best_adapter", help="the PEFT folder to write")
    flags = parser.parse_args()

    base, vocabulary = ab.models.load_llama(NAME), read_vocabulary()
    train = examples(vocabulary, flags.steps * BATCH_SIZE, seed=0)
    held_out = examples(vocabulary, PROMPTS, seed=1)

    def is_adapted(path):
        return path.endswith(("query", "key", "value", "output"))

    def make(key, rank):
        return nn.add_lora(base, rank, is_adapted, dropout=0.05, rng=key)

    found = ab.search(
        make,
        loss,
        optax.adamw,
        train,
        [{"rank": rank, "learning_rate": rate} for rank in flags.ranks for rate in flags.rates],
        epochs=1,
        batch_size=BATCH_SIZE,
        shared=lambda path: "lora_" not in path,
        validation=held_out[:BATCH_SIZE],
    )

    models = found.run.members + [base]  # noqa: RUF005
    prompts, expected = np.split(held_out, [PROMPT_TOKENS], axis=1)
    answers = answers_of(models, prompts)
    *matches, bare_match = (answers == expected).all(2).mean(1)
    ranking = sorted(found.ranking, key=lambda config: -matches[config])  # ties go by the loss
    for config in ranking:
        print(f"{found.configs[config]}: exact match {matches[config]:.0%}")
    print(f"The bare model: exact match {bare_match:.0%}")

    best, texts = ranking[0], {i: text for text, i in vocabulary.items()}
    for name, ids in ("prompt", prompts[0]), ("bare", answers[-1, 0]), ("best", answers[best, 0]):
        print(f"{name:>6}: {''.join(texts[i] for i in ids.tolist()).replace('Ġ', ' ')}")
    ab.models.save_peft(models[best], flags.out, base_name=NAME)
    print(f"The best adapter is in {flags.out}")


if __name__ == "__main__":
    main()
