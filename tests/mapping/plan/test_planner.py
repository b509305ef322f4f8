import functools
import tomllib
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast as ab
from abreast import nn
from abreast.mapping.plan._candidates import Candidates
from abreast.programs import _hardware, _rates
from tests.hardware import FOND_OF_STEPS, GPU, describe, pretending
from tests.helpers import assert_close, devices, equations, loop, normal


def shapes(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def convolve(kernel, x):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME")


def mlp(width, batch):
    def loss(w, x):
        return (jax.nn.relu(jax.nn.relu(x @ w[0]) @ w[1]) ** 2).mean()

    return loss, [(64, width), (width, width)], (batch, 64)


def rnn(width, batch):
    def loss(w, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w[0] + x), None), xs[0], xs)[0].sum()

    return loss, [(width, width)], (40, batch, width)


def convnet(channels, side, batch):
    def loss(w, x):
        return (convolve(w[1], jax.nn.relu(convolve(w[0], x))) ** 2).mean()

    return loss, [(channels, channels, 3, 3)] * 2, (batch, channels, side, side)


def attention(tokens):
    def attend(w, x):
        return jax.nn.softmax(x @ w[0] @ x.T) @ x

    return attend, [(32, 32)], (tokens, 32)


WORKLOADS = {
    "256 tiny MLPs": (256, mlp(16, 8)),
    "130 MLPs at batch 1": (130, mlp(256, 1)),
    "131 MLPs": (131, mlp(128, 64)),
    "8 wide MLPs": (8, mlp(1024, 256)),
    "512 small RNNs": (512, rnn(16, 4)),
    "32 large RNNs": (32, rnn(256, 4)),
    "64 small convnets": (64, convnet(16, 4, 2)),
    "8 large convnets": (8, convnet(64, 32, 64)),
    "64 heads": (64, attention(512)),
}
MACHINES = {
    "older CPU": {"backend": "cpu", "rates": _rates._OLDER_CPU, "cores": 2},
    "newer CPU": {"backend": "cpu", "rates": _rates._NEWER_CPU, "cores": 2},
    "large CPU": {"backend": "cpu", "rates": _rates._NEWER_CPU, "cores": 32},
    "GPU": GPU,
}


def planned(members, network):
    """The plan for the call alone, and for its gradient."""
    fn, weights, x = network

    def total(w, x):
        return ab.vmap(fn, (0, None))(w, x).sum()

    args = [shapes(members, *shape) for shape in weights], shapes(*x)
    plans = (ab.explain(f, *args)[0] for f in (total, jax.grad(total)))
    return " | ".join(plan.reason.removeprefix("predicted fastest: ") for plan in plans)


@pytest.mark.parametrize("machine", MACHINES)
def test_the_table_of_plans(machine):
    """A change of the costs shows here. `make bench ARGS=planner` says whether it is a gain."""
    with pretending(**MACHINES[machine], far_cache=32 << 20, memory=2**35):
        found = {name: planned(*workload) for name, workload in WORKLOADS.items()}
    assert found == tomllib.loads(Path(__file__).with_name("plans.toml").read_text())[machine]


SMALL = {"mlp": mlp(3, 2), "rnn": rnn(2, 2), "convnet": convnet(2, 4, 2), "attention": attention(3)}


@functools.partial(jax.jit, static_argnums=0)
def one_members_gradient(fn, weights, x):
    return jax.value_and_grad(lambda w: jnp.sin(fn(w, x)).sum())(weights)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
@given(data=st.data())
@settings(max_examples=5)
def test_any_candidate_equals_the_loop(name, data):
    fn, weights, x = SMALL[name]
    members, ranked = data.draw(st.sampled_from([6, 7, 12])), Candidates.ranked
    args = [normal(i, members, *shape) / 3 for i, shape in enumerate(weights)], normal(9, *x)
    picked = data.draw(st.integers(0, 999))

    def any_first(*args):
        found = ranked(*args)
        return [found[picked % len(found)]]

    def total(w, x):
        return jnp.sin(ab.vmap(fn, (0, None))(w, x)).sum()

    ab.clear_caches()
    with mock.patch.object(Candidates, "ranked", any_first):
        ours = jax.jit(jax.value_and_grad(total))(*args)
    ab.clear_caches()
    each = map(np.asarray, args[0])
    values, gradients = loop(lambda *w: one_members_gradient(fn, list(w), args[1]), *each)
    assert_close(ours, (values.sum(), gradients), 1e-4)


def test_the_hardware_is_read_from_the_machine():
    found = describe.__wrapped__(jax.devices("cpu")[0])
    assert found.cores == len(psutil.Process().cpu_affinity())
    assert 2**16 <= found.far_cache < found.memory
    assert found.memory <= psutil.virtual_memory().total


def test_a_card_is_described_by_what_it_says():
    card = mock.Mock(platform="gpu", device_kind="A100", compute_capability="8.0", core_count=108)
    card.memory_stats.return_value = {"bytes_limit": 2**35}
    found = describe(card)
    assert (found.kind, found.capability, found.cores, found.memory) == ("A100", 8, 108, 2**35)


def test_plans_follow_the_device_of_the_arrays():
    _, second = devices(2)
    described, seen = _hardware.describe, []
    on_second = jax.device_put(jnp.ones((3, 2)), second)
    members = ab.Members([nn.Dense(2).init(jnp.ones(2))])
    with mock.patch.object(_hardware, "describe", lambda d: seen.append(d) or described(d)):
        results = ab.map(jnp.sin, on_second, memory="1MB"), members(on_second)
    assert set(seen) == {second} and all(y.devices() == {second} for y in results)


def test_explain_sees_every_map_even_in_a_cached_jit():
    @jax.jit
    def fn(xs):
        return ab.map(lambda row: ab.map(jnp.sin, row, chunk=2), xs, strategy="loop")

    fn(jnp.ones((3, 5)))
    for _ in range(2):
        plans = ab.explain(fn, jnp.ones((3, 5)))
        assert [(p.members, p.strategy, p.chunk) for p in plans] == [(5, "scan", 2), (3, "loop", 1)]
    assert str(plans).splitlines()[1].split()[:6] == ["0", "5", "1", "1", "scan", "2"]


def test_program_size_does_not_grow_with_members():
    def size(members, **how):
        gradient = jax.grad(lambda *args: ab.map(convolve, *args, **how).sum())
        return len(
            equations(gradient, shapes(members, 16, 16, 3, 3), shapes(members, 8, 16, 32, 32))
        )

    for how in ({}, {"chunk": 3}, {"strategy": "scan"}):
        assert size(64, **how) == size(1024, **how)


def wide_loss(w, x, scale, finish=lambda y: y):
    return jnp.mean(finish(jnp.tanh(jnp.outer(x, w) * scale)) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("out_axes", [0, "sum", "mean"])
def test_gradients_taken_in_the_forward_loop_equal_jax(out_axes):
    args = normal(0, 23, 512), normal(1, 23, 512), jnp.float32(0.7)
    ours = ab.vmap(wide_loss, (0, 0, None), out_axes)

    def theirs(*args):
        losses = jax.vmap(wide_loss, (0, 0, None))(*args)
        return losses if out_axes == 0 else getattr(losses, out_axes)()

    def derivatives(fn):
        def total(*args):
            return 1000 * jnp.sin(fn(*args)).sum()

        gradient = jax.grad(total, (0, 1))
        return (
            jax.grad(total, (0, 2))(*args),
            jax.jvp(fn, args, args),
            jax.jvp(gradient, args, args),
        )

    with pretending(**FOND_OF_STEPS | {"far_cache": 1 << 24}):
        assert "fused" in ab.explain(jax.grad(lambda *args: ours(*args).sum()), *args)[0].reason
        actual = jax.jit(lambda: derivatives(ours))()
    assert_close(actual, jax.jit(lambda: derivatives(theirs))(), 1e-4)


def test_a_backward_rule_that_clips_sees_the_real_cotangent():
    clip = jax.custom_vjp(lambda y: y)
    clip.defvjp(lambda y: (y, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))

    def gradient(vmap):
        mapped = vmap(lambda w: wide_loss(w, w, 1.0, clip))
        return jax.grad(lambda ws: 1e4 * mapped(ws).sum())(normal(0, 23, 512))

    assert_close(gradient(ab.vmap), gradient(jax.vmap))
