"""Recurrent modules beside Haiku, and the cost of depth in `Repeat` and `Reversible`."""

import haiku as hk
import jax
import jax.numpy as jnp

import abreast as ab
from abreast import nn
from benchmarks.networks import random_arrays
from benchmarks.timing import check, compile_race, race, scratch, show

WIDTH, BATCH, STEPS = 64, 32, 40


def start(modules):
    return (jnp.zeros((modules, BATCH, WIDTH)),) * 2


def ours(modules, xs):
    net = nn.Scan(nn.Ensemble(nn.LSTMCell(WIDTH), modules, in_axis=(None, 0)))
    model = net.init((xs, start(modules)))
    return jax.grad(lambda model, xs: jnp.mean(model((xs, start(modules)))[0] ** 2)), model, xs


def in_haiku(step, state, xs):
    """`step(x, state)` gives the stacked outputs and the next state."""

    def loss(xs):
        run = step()
        return jnp.mean(hk.scan(lambda state, x: run(x, state)[::-1], state, xs)[1] ** 2)

    init, apply = hk.without_apply_rng(hk.transform(loss))
    return (
        jax.grad(apply),
        random_arrays(jax.tree.map(jnp.shape, jax.eval_shape(init, jax.random.key(0), xs))),
        xs,
    )


def haiku_loop(modules, xs):
    def step():
        cells = [hk.LSTM(WIDTH) for _ in range(modules)]

        def run(x, states):
            ys, states = zip(
                *(cell(x, s) for cell, s in zip(cells, states, strict=True)), strict=True
            )
            return jnp.stack(ys), list(states)

        return run

    return in_haiku(step, ab.unstack(hk.LSTMState(*start(modules))), xs)


def haiku_switch(modules, xs):
    def step():
        cells = [hk.LSTM(WIDTH) for _ in range(modules)]
        if hk.running_init():
            for cell in cells:
                cell(xs[0], cell.initial_state(BATCH))
        mapped = hk.vmap(lambda i, x, s: hk.switch(i, cells, x, s), (0, None, 0), split_rng=False)
        return lambda x, state: mapped(jnp.arange(modules), x, state)

    return in_haiku(step, hk.LSTMState(*start(modules)), xs)


def recurrent_modules():
    xs = random_arrays((STEPS, BATCH, WIDTH))
    runs, compiles = compile_race({"ours": ours(32, xs), "Haiku loop": haiku_loop(32, xs)}, 4)
    times = race(runs)
    show("32 LSTM modules in a 40-step scan, gradient", times)
    show("  to compile", compiles, "s")
    check("compile, Haiku loop / ours", compiles["Haiku loop"] / compiles["ours"], at_least=8)
    check("run, Haiku loop / ours", times["Haiku loop"] / times["ours"], at_least=1.3)
    times = race(compile_race({"ours": ours(8, xs), "switch": haiku_switch(8, xs)}, 1)[0])
    show("8 modules", times)
    check("Haiku's vmap of switch / ours", times["switch"] / times["ours"], at_least=6)


def depth():
    x, block = jnp.ones((1024, 128)), [nn.LayerNorm(), nn.Dense(512), nn.Gelu(), nn.Dense(128)]

    def gradient(net):
        return jax.grad(lambda model, x: jnp.mean(model(x) ** 2)), net.init(x), x

    _, times = compile_race({n: gradient(nn.Repeat(nn.Residual(block), n)) for n in (4, 48)}, 4)
    show("Repeat, compile by blocks", times, "s")
    check("48 / 4", times[48] / times[4], at_most=1.3)
    nets = {n: nn.Serial(nn.Dup(), nn.Reversible(block, block, n), nn.Add()) for n in (4, 32)}
    sizes = {n: scratch(*gradient(net)) for n, net in nets.items()}
    show("Reversible, scratch by blocks", sizes, "MiB")
    check("32 / 4", sizes[32] / sizes[4], at_most=1.3)


def main():
    recurrent_modules()
    depth()
