"""Results on this device beside a Python loop's. Each check gives `(ours, the loop's)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn
from abreast.programs.passes import run_with_fast_convolutions
from benchmarks import networks
from benchmarks.mapping import routing
from benchmarks.networks import random_arrays

FULL, HALF = 1e-4, 3e-2  # the largest error, as a share of an array's largest value


def mapped(network, **options):
    shapes, input_shape, loss = network
    stacked, x = random_arrays(shapes, 6), random_arrays(input_shape)
    ours = jax.jit(jax.grad(lambda w: ab.vmap(loss, (0, None), **options)(w, x).sum()))(stacked)
    one = jax.jit(jax.grad(loss))
    return ours, ab.stack([one(weights, x) for weights in ab.unstack(stacked)])


def convolved(form):
    def convolve(kernel, x):
        return jax.lax.conv(x, kernel, (2, 1), "SAME")

    def gradient(convolve):
        return jax.grad(lambda *args: jnp.sin(convolve(*args)).sum(), (0, 1))

    args = random_arrays([(5, 4, 3, 3), (2, 4, 7, 7)], 3)
    in_form = functools.partial(run_with_fast_convolutions, convolve, form=form)
    expected = ab.stack(list(map(jax.jit(gradient(convolve)), *args)))
    return jax.jit(gradient(jax.vmap(in_form)))(*args), expected


def routed():
    stacked, x = random_arrays([(8, 16), (16,), (16, 8), (8,)], 4), random_arrays((40, 8))
    index = np.random.default_rng(0).choice(4, 40, p=[0.8, 0.1, 0.1, 0])

    def ours(stacked):
        return ab.route(ab.Members.from_stacked(stacked), index, x, fn=routing.expert)

    def looped(stacked):
        return jnp.stack([routing.expert(w, x) for w in ab.unstack(stacked)])[index, np.arange(40)]

    return [jax.jit(jax.grad(lambda w, f=f: jnp.sin(f(w)).sum()))(stacked) for f in (ours, looped)]


def attended(tokens, masked):
    """In bfloat16, where a call that nobody differentiates may go to cuDNN."""
    x, mask = 10 * random_arrays((2, tokens, 32)), np.arange(tokens) < np.array([[tokens], [5]])
    layer = nn.Attention(32, 4, causal=True, masked=masked, num_kv_heads=2)
    models = [layer.init((x, mask) if masked else x, seed) for seed in range(3)]

    def results(call, x):
        def of(x):
            return call((x, mask) if masked else x).astype(jnp.float32)

        return of(x), jax.grad(lambda x: of(x).sum())(x), jax.jvp(of, (x,), (x,))[1]

    halves, half_x = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (ab.Members(models), x))
    expected = jax.jit(functools.partial(results, lambda x: jnp.stack([m(x) for m in models])))(x)
    uses_cudnn = "cudnn$fmha" in jax.jit(results).lower(halves, half_x).as_text()
    print("with cuDNN" if uses_cudnn else "without cuDNN")
    return jax.jit(results)(halves, half_x), expected


def fitted(widths):
    x, optimizer = random_arrays((32, 8)), optax.sgd(0.5, momentum=0.9)
    made = [networks.mlp((8, width, 3), 32) for width in widths]
    nets, loss = [random_arrays(shapes) for shapes, _, _ in made], made[0][2]

    @jax.jit
    def alone(net):
        state = optimizer.init(net)
        for _ in range(3):
            updates, state = optimizer.update(jax.grad(loss)(net, x), state)
            net = optax.apply_updates(net, updates)
        return net

    run = ab.fit(nets, loss, optimizer, x, epochs=3, progress=False)
    return list(run.members), list(map(alone, nets))


MLP, LSTM = networks.mlp((8, 32, 3), 16), networks.lstm(8, 4, 5)
CHECKS = {
    "MLPs": (functools.partial(mapped, MLP), FULL),
    "MLPs in chunks": (functools.partial(mapped, MLP, chunk=4), FULL),
    "MLPs under a budget": (functools.partial(mapped, MLP, memory="64MiB"), FULL),
    "LSTMs": (functools.partial(mapped, LSTM), FULL),
    "convnets": (functools.partial(mapped, networks.convnet(8, 2, 8)), FULL),
    "convolutions by kernel": (functools.partial(convolved, "kernel"), FULL),
    "convolutions by patches": (functools.partial(convolved, "patches"), FULL),
    "routing": (routed, FULL),
    "attention, odd length": (functools.partial(attended, 15, False), HALF),
    "attention, masked": (functools.partial(attended, 16, True), HALF),
    "a fit": (functools.partial(fitted, [16, 16]), FULL),
    "a packed fit": (functools.partial(fitted, [5, 12, 16]), FULL),
}


def error_between(ours, expected):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True)
    return np.max([np.abs(np.asarray(a, float) - b).max() / np.abs(b).max() for a, b in pairs])
