"""A training step for 32 MLPs beside each framework's own stacking, and Haiku's LSTMs."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx

import abreast as ab
from abreast.interop import haiku as many
from benchmarks.layers import many_members
from benchmarks.networks import random_arrays
from benchmarks.timing import check, compile_race, race, show

ADAM, WIDTHS = optax.adam(1e-3), (128, 128, 10)


def nnx_mlp(key):
    linear = functools.partial(nnx.Linear, rngs=nnx.Rngs(key))
    return nnx.Sequential(linear(64, 128), nnx.relu, linear(128, 128), nnx.relu, linear(128, 10))


def frameworks(keys, x):
    """For each: how to make and apply one member, and its own stacked weights and mapped apply."""

    def equinox_mlp(key):
        return eqx.nn.MLP(64, 10, 128, 2, key=key)

    def batched(net, x):
        return jax.vmap(net)(x)

    weights, static = eqx.partition(eqx.filter_vmap(equinox_mlp)(keys), eqx.is_array)
    mapped = eqx.filter_vmap(batched, in_axes=(eqx.if_array(0), None))
    yield "Equinox", equinox_mlp, batched, weights, lambda w, x: mapped(eqx.combine(w, static), x)

    graph, weights = nnx.split(nnx.vmap(nnx_mlp)(keys))
    each = nnx.vmap(lambda net, x: net(x), in_axes=(0, None))
    yield (
        "NNX",
        nnx_mlp,
        nnx.Sequential.__call__,
        weights,
        lambda w, x: each(nnx.merge(graph, w), x),
    )

    dense = [part for width in WIDTHS for part in (linen.Dense(width), linen.relu)][:-1]
    haiku = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP(WIDTHS)(x)))
    for name, net in (("Linen", linen.Sequential(dense)), ("Haiku", haiku)):
        make = functools.partial(lambda net, key: net.init(key, x), net)
        yield name, make, net.apply, jax.vmap(make)(keys), jax.vmap(net.apply, (0, None))


def stepper(total, optimizer, weights, x):
    @jax.jit
    def step(weights, state, x):
        updates, state = optimizer.update(jax.grad(total)(weights, x), state, weights)
        return optax.apply_updates(weights, updates), state

    return functools.partial(step, weights, optimizer.init(weights), x)


def compare_steps(name, members, apply, stacked, mapped, x):
    def ours(members, x):
        return ab.map(lambda m: jnp.mean(apply(m, x) ** 2), members, out_axes="sum")

    def theirs(weights, x):
        return jnp.mean(mapped(weights, x) ** 2, (1, 2)).sum()

    steps = {
        "ours": stepper(ours, ab.isolate(ADAM), members, x),
        name: stepper(theirs, ADAM, stacked, x),
    }
    times = race(steps, rounds=40)
    show("32 MLPs 64-128-128-10, batch 128, one step", times)
    check(f"ours / {name}", times["ours"] / times[name], at_most=1.1)


def lstms():
    xs = random_arrays((many_members.STEPS, many_members.BATCH, many_members.WIDTH))
    state, cell = (
        hk.LSTMState(*many_members.start(32)),
        functools.partial(hk.LSTM, many_members.WIDTH),
    )
    steps = {
        "ensemble": lambda: many.ensemble(cell, 32, in_axes=(None, 0)),
        "map": lambda: functools.partial(many.map, [cell() for _ in range(32)], in_axes=(None, 0)),
    }
    forms = {name: many_members.in_haiku(step, state, xs) for name, step in steps.items()}
    runs, compiles = compile_race({**forms, "loop": many_members.haiku_loop(32, xs)}, rounds=4)
    times = race(runs)
    show("32 Haiku LSTMs in a 40-step scan, gradient", times)
    show("  to compile", compiles, "s")
    for name, target in (("ensemble", 8), ("map", 2)):
        check(f"compile, loop / {name}", compiles["loop"] / compiles[name], at_least=target)
        check(f"run, {name} / loop", times[name] / times["loop"], at_most=1)


def main():
    keys, x = jax.random.split(jax.random.key(0), 32), random_arrays((128, 64))
    for name, make, *rest in frameworks(keys, x):
        compare_steps(name, ab.Members.create(make, keys), *rest, x)
    lstms()
