"""A sweep of LoRA ranks and learning rates on one frozen SmolLM2. The best is saved for PEFT.

By default it learns the prose of Python's language reference, which comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import abreast as ab
from abreast import nn

RANKS, RATES = (2, 8), (3e-4, 1e-3, 3e-3)
TOKENS, HELD_OUT = 64, 16


def read_text(path, encoding):
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise SystemExit(f"{path} is not in {encoding} ({error}). Give --encoding.") from None
    if "\0" in text:
        raise SystemExit(
            f"{path} has null characters, so it is not in {encoding}. Give --encoding."
        )
    return text


def sequences(text, model, count):
    """Stretches of `text` that do not overlap, in a random order."""
    file = Path(model, "tokenizer.json").expanduser()
    tokenizer = (
        Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(model)
    )
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0, only a compiled one encodes
        tokenizer = tokenizer.compile()
    ids = np.array(tokenizer.encode(text).ids)
    if len(ids) < count * TOKENS:
        raise SystemExit(
            f"The text has {len(ids)} tokens, but needs {count * TOKENS}. Give fewer --sequences."
        )
    rows = ids[: len(ids) // TOKENS * TOKENS].reshape(-1, TOKENS)
    return np.random.default_rng(0).permutation(rows)[:count]


def loss(model, ids, key):
    return ab.models.next_token_loss(model, ids, mask=np.ones(ids.shape, bool))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--text", type=Path, help="a plain text file to learn")
    parser.add_argument("--encoding", default="utf-8", help="of that file")
    parser.add_argument(
        "--sequences", type=int, default=48, help=f"of {TOKENS} tokens, to train on"
    )
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--out", default="runs/best_adapter", help="the PEFT folder to write")
    flags = parser.parse_args()

    text = read_text(flags.text, flags.encoding) if flags.text else "\n".join(topics.values())
    base = ab.models.load_llama(flags.model)
    held_out, train = np.split(sequences(text, flags.model, HELD_OUT + flags.sequences), [HELD_OUT])
    print(f"held-out loss before {jax.jit(loss)(base, held_out, None):.3f}")

    def make(key, rank):
        return nn.add_lora(base, rank, lambda path: path.endswith(("query", "value")), rng=key)

    found = ab.search(
        make,
        loss,
        optax.adamw,
        train,
        [{"rank": rank, "learning_rate": rate} for rank in RANKS for rate in RATES],
        epochs=flags.epochs,
        batch_size=2,
        shared=lambda path: "lora_" not in path,
        validation=held_out,
        validation_batch_size=2,
        memory=flags.memory,
    )
    print(found.table())
    best = found.ranking[0]
    ab.models.save_peft(found.members_of(best)[0], flags.out, base_name=flags.model)
    print(f"held-out loss after {found.scores[best]:.3f}, with the adapter in {flags.out}")


if __name__ == "__main__":
    main()
