"""Compares `load_bert` with the transformers library, and can keep that library's values.

Needs torch and transformers. The test's file comes from:

    python tests/models/make_reference.py sentence-transformers/all-MiniLM-L6-v2 \
        --save tests/models/minilm_reference.npz
"""

import argparse

import numpy as np

TEXTS = ["Many networks, side by side.", "One."]


def main():
    import torch
    from transformers import AutoModel, AutoTokenizer

    from abreast.models import load_bert

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--save")
    arguments = parser.parse_args()
    batch = AutoTokenizer.from_pretrained(arguments.name)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        hidden = AutoModel.from_pretrained(arguments.name)(**batch).last_hidden_state.numpy()
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    print("largest difference:", np.abs(load_bert(arguments.name)((ids, mask)) - hidden).max())
    if arguments.save:
        np.savez(arguments.save, ids=ids, mask=mask, hidden=hidden)


if __name__ == "__main__":
    main()
