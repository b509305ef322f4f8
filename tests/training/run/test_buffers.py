"""A step that writes a few rows of a large array costs only those, and can still be undone."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import abreast as ab
from tests.helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Members .* stopped being finite")
ROWS, STEPS = 5003, 12


def by_slice(buffer, count, value):
    return lax.dynamic_update_slice(buffer, jnp.full((2, 2), value), (count % 5, 0))


def by_scatter(buffer, count, value):
    """With a repeated row, and one that is out of range."""
    return buffer.at[jnp.array([0, 1, 1, ROWS]) + count % 3].add(value)


def in_a_scan(buffer, count, value):
    def turn(buffer, i):
        return buffer.at[(count + i) % 4].set(value + i).at[(count + i + 1) % 4, 0].set(-i), i

    return lax.scan(turn, buffer, jnp.arange(3), reverse=True)[0]


def in_a_branch(buffer, count, value):
    writes = jax.jit(by_slice), lambda buffer, *_: buffer, in_a_scan
    return lax.switch(count % 3, writes, buffer, count, value)


def in_a_while_loop(buffer, count, value):
    return lax.fori_loop(0, count % 3, lambda i, buffer: buffer.at[i].set(value), buffer)


def step_with(write):
    def step(state, key, *, bad_row, bad_weight):
        count = state["count"]
        buffer = write(state["buffer"], count, jnp.where(count == bad_row, jnp.nan, count + 1.0))
        seen = buffer[jax.random.randint(key, 4, ROWS - 9, ROWS)].sum()
        weights = state["weights"] + seen + jnp.where(count == bad_weight, jnp.inf, 1)
        return {"buffer": buffer, "count": count + 1, "weights": weights}, {"count": count}

    return step


def start(width):
    buffer = np.full((ROWS, 2), 0.5, np.float32)
    return {"buffer": buffer, "count": np.int32(0), "weights": np.zeros(width, np.float32)}


@pytest.mark.parametrize("write", [by_slice, by_scatter, in_a_scan, in_a_branch, in_a_while_loop])
def test_a_member_that_fails_keeps_its_last_good_state(write):
    step, key = step_with(write), jax.random.key(0)
    alone = jax.jit(step)

    @settings(max_examples=3)
    @given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 15)), min_size=3, max_size=3))
    def check(bad):
        hyper = dict(zip(("bad_row", "bad_weight"), zip(*bad, strict=True), strict=True))
        states = [start(3), start(3), start(4)]
        run = ab.iterate(step, states, steps=STEPS, report_every=4, hyper=hyper, progress=False)
        for i, state in enumerate(states):
            for _ in range(STEPS):
                new, _ = alone(state, key, **{name: values[i] for name, values in hyper.items()})
                state = new if all(np.isfinite(x).all() for x in new.values()) else state
            assert_close(run.members[i], state, 0)
            assert (i in run.failed) == (state["count"] < STEPS)
            is_whole = np.arange(3) < state["count"] // 4
            assert_close(run.history["count"][:, i], np.where(is_whole, [1.5, 5.5, 9.5], np.nan))

    check()


@pytest.mark.parametrize("widths", [(3,), (3, 3, 4, 4)])
@pytest.mark.parametrize("write", [by_slice, by_scatter, in_a_scan])
def test_a_buffer_is_never_copied(write, widths):
    hyper = dict.fromkeys(("bad_row", "bad_weight"), [99] * len(widths))
    run = ab.iterate(step_with(write), map(start, widths), steps=1, hyper=hyper, progress=False)
    (pack,) = vars(run)["_rest"][0].packs
    call = pack.train()
    text = call._run.lower(call._closed_over, *call._types).compile().as_text()
    assert re.search(rf"{ROWS},2\]\S* parameter\(", text)
    assert not re.search(rf"{ROWS},2\]\S* (copy|select)\(", text)


def test_a_step_never_sees_large_weights_that_have_failed():
    def step(state, key, *, rate):
        has_seen = state["has_seen"] | ~jnp.isfinite(state["w"]).all()
        return {"w": state["w"] * rate, "has_seen": has_seen}, {"seen": has_seen}

    states = [{"w": np.ones(20_000, np.float32), "has_seen": np.False_}] * 2
    run = ab.iterate(step, states, steps=9, hyper={"rate": [1, 1e30]}, progress=False)
    assert run.failed == [1] and np.nanmax(run.history["seen"]) == 0
    assert run.members[1]["w"][0] == np.float32(1e30)
