"""Members that differ in size, as `fit` packs them by default and with `pack=False`."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn
from benchmarks.timing import check, show

SECONDS = 1, 6  # that the epochs take apart, in a short run and in a long one
_draw = np.random.default_rng(0)
VECTORS, IMAGES, SEQUENCES = (
    _draw.standard_normal((512, *shape), np.float32) for shape in [(64,), (16, 16, 1), (16, 8)]
)
TOKENS = _draw.integers(0, 100, (512, 32), np.int32)


class Gated(nn.Layer):
    def forward(self, scope, x):
        value, gate = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([value * jax.nn.sigmoid(gate), gate], axis=-1)


def mlp(width, activation=nn.Relu):
    return [nn.Dense(width), activation(), nn.Dense(width), activation()]


# For each, the data and the hidden layers of its members.
MODELS = {
    "MLPs": (VECTORS, [mlp(n) for n in (70, 100, 130)]),
    "activations": (VECTORS, [mlp(128, each) for each in (nn.Relu, nn.Gelu, nn.Selu)]),
    "gated MLPs": (VECTORS, [[nn.Dense(n), Gated(), nn.Dense(n)] for n in (96, 112, 128)]),
    "convnets": (IMAGES, [[nn.Conv(n, (3, 3)), nn.Relu(), nn.Flatten()] for n in (12, 14, 16)]),
    "embeddings": (TOKENS, [[nn.Embedding(100, n), nn.Flatten()] for n in (24, 28, 32)]),
    "attention heads": (SEQUENCES, [[nn.Dense(48), nn.Attention(48, n)] for n in (2, 3, 4)]),
    "attention widths": (SEQUENCES, [[nn.Dense(n), nn.Attention(n, 4)] for n in (48, 56, 64)]),
    "GRUs": (SEQUENCES, [[nn.GRU(n)] for n in (48, 56, 64)]),
}


def loss(model, x, key):
    return jnp.mean(model(x) ** 2)


def fit(members, x, epochs, pack):
    """The seconds of a whole call with nothing compiled, and its run."""
    ab.clear_caches()
    jax.clear_caches()
    started, settings = time.perf_counter(), {"batch_size": 64, "progress": False, "pack": pack}
    run = ab.fit(members, loss, optax.adam(1e-4), x, epochs=epochs, **settings)
    return time.perf_counter() - started, run


def members_of(x, hidden):
    """Two seeds of each, so that both cores have work either way."""
    nets = [nn.Serial(layers, nn.Dense(10)) for layers in hidden]
    return [net.init(x[:1], seed) for net in nets for seed in range(2)]


def epoch_seconds(run, epochs=16):
    started = time.perf_counter()
    run.resume(epochs)
    return (time.perf_counter() - started) / epochs


def main():
    ratios = []
    for name, (x, hidden) in MODELS.items():
        whole_fit = functools.partial(fit, members_of(x, hidden), x)
        each = epoch_seconds(whole_fit(1, False)[1])
        for epochs in (round(seconds / each) for seconds in SECONDS):
            (packed, run), (apart, _) = whole_fit(epochs, True), whole_fit(epochs, False)
            title = f"{name}, {epochs} epochs, {run.plan.programs} programs"
            show(title, {"default": packed, "apart": apart}, "s")
            ratios.append(packed / apart)
    check("default / apart, the worst", max(ratios), at_most=1.2)
