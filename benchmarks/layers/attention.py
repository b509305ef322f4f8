"""`nn.Attention` beside Flax and, if it is installed, PyTorch: value and gradient."""

import importlib.util

import flax.linen as linen
import jax
import numpy as np

from abreast import nn
from benchmarks.networks import random_arrays
from benchmarks.timing import MIB, check, compiled, race, scratch, seconds, show

HEADS, WIDTH = 12, 768


def with_gradient(apply):
    return jax.value_and_grad(lambda weights, x: (apply(weights, x) ** 2).sum(), (0, 1))


def in_torch(x):
    import torch

    x = torch.tensor(np.asarray(x), requires_grad=True)
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)]

    def run():
        q, k, v = (layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in layers[:3])
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(-2)
        torch.autograd.grad((layers[3](y) ** 2).sum(), [x, *(layer.weight for layer in layers)])

    return run


def main():
    x, theirs = random_arrays((4, 1024, WIDTH)), linen.MultiHeadAttention(HEADS, use_bias=False)
    ours = with_gradient(nn.Model.__call__), nn.Attention(WIDTH, HEADS).init(x), x
    runs = {
        "ours": compiled(*ours)[0],
        "Flax": compiled(with_gradient(theirs.apply), theirs.init(jax.random.key(0), x), x)[0],
    }
    if importlib.util.find_spec("torch"):
        runs["PyTorch"] = in_torch(x)
    times = race(runs, rounds=8, patience=10)
    show("Attention, 4 examples, 12 heads, 1,024 tokens", times)
    check("ours / Flax", times["ours"] / times["Flax"], at_most=1)
    if "PyTorch" in times:
        check("ours / PyTorch", times["ours"] / times["PyTorch"], at_most=1.1)
    check("scratch in MiB", scratch(*ours) / MIB, at_most=128)

    x = random_arrays((1, 16384, WIDTH))
    long = ours[0], nn.Attention(WIDTH, HEADS, memory="512MiB").init(x), x
    show("16,384 tokens", {"forward and backward": seconds(compiled(*long)[0])}, "s")
    check("scratch in MiB", scratch(*long) / MIB, at_most=512)
