"""Eight LoRA adapters, each with its own learning rate and head, on one frozen MiniLM.

The task is to tell whether a made-up sentence names an animal before a tool, or after it.
"""

import argparse
import itertools

import jax
import numpy as np
import optax
from tokenizers import Tokenizer

import abreast as ab
from abreast import nn

NAME = "sentence-transformers/all-MiniLM-L6-v2"
ANIMALS = ["cat", "dog", "horse", "goat", "fox", "owl", "mouse", "bear"]
TOOLS = ["hammer", "saw", "drill", "knife", "shovel", "ladder"]
RATES = np.geomspace(1e-3, 1e-2, 8)


def make_data():
    pairs = list(itertools.product(ANIMALS, TOOLS))
    texts = [f"the {a} and the {b}" for pair in pairs for a, b in (pair, pair[::-1])]
    tokenizer = Tokenizer.from_pretrained(NAME)
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0, only a compiled one encodes
        tokenizer = tokenizer.compile()
    encoded, order = tokenizer.encode_batch(texts), np.random.default_rng(0).permutation(len(texts))
    table = np.array([(text.ids, text.attention_mask) for text in encoded])[order]
    longest = table[:, 1].sum(-1).max()  # this tokenizer pads every text to 128
    ids, mask = table[..., :longest].swapaxes(0, 1)
    return ids, mask, order % 2


def logits(member, ids, mask):
    return member["head"](member["encoder"]((ids, mask))[:, 2])


def loss(member, batch, key):
    ids, mask, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(member, ids, mask), labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    epochs = parser.parse_args().epochs
    encoder, data = ab.models.load_bert(NAME), make_data()

    def make(key):
        adapted = nn.add_lora(encoder, 4, lambda path: path.endswith(("query", "value")), rng=key)
        return {"encoder": adapted, "head": nn.Dense(2).init(np.zeros(384, np.float32), key)}

    def is_backbone(path):
        return path.startswith("['encoder']") and "lora_" not in path

    members = ab.Members.create(make, jax.random.split(jax.random.key(0), 8), shared=is_backbone)
    train, (ids, mask, labels) = (
        [part[rows] for part in data] for rows in (np.s_[:64], np.s_[64:])
    )
    hyper = {"learning_rate": RATES}
    run = ab.fit(members, loss, optax.adam, train, epochs=epochs, batch_size=16, hyper=hyper)
    accuracy = (ab.map(lambda m: logits(m, ids, mask), run.members).argmax(-1) == labels).mean(1)
    for rate, score in zip(RATES, accuracy, strict=True):
        print(f"rate {rate:.4f}: held-out accuracy {score:.3f}")
    print(f"best {accuracy.max():.3f}")


if __name__ == "__main__":
    main()
