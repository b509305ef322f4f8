"""Seeded random workloads from five families, for testing the planner on what it has not seen."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import networks

MOST_FLOPS = 4e9  # in a forward pass over all members, so that a set runs in minutes


class Workload(NamedTuple):
    family: str
    title: str
    members: int
    network: tuple
    has_gradient: bool


def mlp(pick, batch):
    width, depth = pick([16, 64, 128, 256, 512]), pick([1, 2, 3])
    widths = (pick([8, 64, 256]), *[width] * depth, 10)
    flops = 2 * batch * np.dot(widths[1:], widths[:-1])
    return "-".join(map(str, widths)), networks.mlp(widths, batch), flops


def convnet(pick, batch):
    form = pick(["plain", "strided", "dilated", "grouped", "depthwise", "1-D", "transposed"])
    rank, channels = 1 if form == "1-D" else 2, pick([4, 8, 16, 32])
    side, taps = pick([8, 16, 32]) * (4 if rank == 1 else 1), pick([3, 3, 5])
    groups = {"grouped": 2, "depthwise": channels}.get(form, 1)
    space = "HW"[:rank]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1 + (form == "strided"),) * rank,
        padding=((taps // 2,) * 2,) * rank,
        lhs_dilation=(1 + (form == "transposed"),) * rank,
        rhs_dilation=(1 + (form == "dilated" and side > 8),) * rank,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
    )

    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.relu(convolve(x, kernel))
        return jnp.mean(x**2)

    kernel = (*[taps] * rank, channels // groups, channels)
    growth = {"transposed": 20, "strided": 0.3}.get(form, 2)
    # Narrow convolutions are bound by memory, so they count as if they had 16 channels.
    flops = 2 * growth * batch * (side * taps) ** rank * channels * max(channels, 16)
    network = [kernel] * 2, (batch, *[side] * rank, channels), loss
    return f"{form}, {channels} channels, side {side}, {taps} taps", network, flops


def gru(pick, batch):
    width, steps = pick([16, 32, 64, 128]), pick([10, 40])

    def loss(weights, xs):
        def step(h, x):
            a, b = jnp.split(x @ weights[0] + weights[2], 3, -1), jnp.split(h @ weights[1], 3, -1)
            reset, keep = jax.nn.sigmoid(a[0] + b[0]), jax.nn.sigmoid(a[1] + b[1])
            h = keep * h + (1 - keep) * jnp.tanh(a[2] + reset * b[2])
            return h, h

        return jnp.mean(lax.scan(step, jnp.zeros((batch, width)), xs)[1] ** 2)

    network = [(width, 3 * width)] * 2 + [(3 * width,)], (steps, batch, width), loss
    return f"width {width}, {steps} steps", network, 12 * batch * steps * width * max(width, 32)


def transformer(pick, batch):
    width, tokens = pick([32, 64, 128]), pick([16, 64, 128])

    def loss(weights, x):
        y = jax.nn.standardize(x)
        q, k, v = ((y @ w).reshape(batch, tokens, 4, -1) for w in weights[:3])
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        x = x + jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape) @ weights[3]
        return jnp.mean((x + jax.nn.gelu(jax.nn.standardize(x) @ weights[4]) @ weights[5]) ** 2)

    shapes = [(width, width)] * 4 + [(width, 4 * width), (4 * width, width)]
    flops = batch * tokens * (24 * width**2 + 4 * tokens * max(width, 128))
    return f"width {width}, {tokens} tokens", (shapes, (batch, tokens, width), loss), flops


def rollout(pick, batch):
    """A policy that acts in a noisy world, as in reinforcement learning."""
    width, steps = pick([16, 32, 64]), pick([32, 128])

    def loss(weights, start):
        def act(world, key):
            action_key, reset_key = jax.random.split(key)
            logits = jnp.tanh(jnp.tanh(world @ weights[0]) @ weights[1]) @ weights[2]
            action = jax.random.categorical(action_key, logits)
            chance = jnp.take_along_axis(jax.nn.log_softmax(logits), action[:, None], 1)
            world += 0.1 * jnp.sin(jnp.roll(world, 1, 1)) + 0.1 * (action[:, None] - 0.5)
            has_ended = jnp.abs(world).max(1, keepdims=True) > 1
            fresh = jax.random.uniform(reset_key, world.shape, maxval=0.1)
            return jnp.where(has_ended, fresh, world), chance * has_ended

        seed = lax.bitcast_convert_type(lax.stop_gradient(weights[0][0, 0]), np.uint32)
        return lax.scan(act, start, jax.random.split(jax.random.key(seed), steps))[1].mean()

    network = [(4, width), (width, width), (width, 2)], (batch, 4), loss
    # Its many small operations cost as much as this arithmetic would.
    return f"width {width}, {steps} steps", network, steps * (1e5 + batch * 200 * width)


def draw(seed, count):
    generator = np.random.default_rng(seed)

    def pick(options):
        return options[generator.integers(len(options))]

    families = [mlp, convnet, gru, transformer, rollout]
    for number in range(count):
        family, flops, has_gradient = families[number % 5], np.inf, bool(number // 5 % 2)
        while not 2e7 < flops < MOST_FLOPS:
            members, batch = 2 ** pick(range(1, 11)), 2 ** pick(range(10))
            members += pick([0, 0, 0, 1, 2, members // 4])  # some counts have awkward divisors
            title, network, flops = family(pick, batch)
            flops *= members
            if family is convnet and has_gradient and flops * members > 8 * MOST_FLOPS:
                flops = np.inf  # jax.vmap's time is quadratic in members there, up to many minutes
        title = f"{members} x {title}, batch {batch}, {'gradient' if has_gradient else 'forward'}"
        yield Workload(family.__name__, title, members, network, has_gradient)
