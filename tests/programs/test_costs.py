"""The work that a profile counts, held to sums done by hand."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import abreast as ab
from abreast.programs import profile

BUFFER, ROW = (
    jax.ShapeDtypeStruct((10_000, 8), jnp.float32),
    jax.ShapeDtypeStruct((8,), jnp.float32),
)
BUFFER_BYTES, ROW_BYTES, SMALL = 320_000, 32, 1_000
each_update = pytest.mark.parametrize(
    "update",
    [
        lambda buffer, row: buffer.at[row.argmax()].set(row),
        lambda buffer, row: buffer.at[jnp.stack([row.argmax(), row.argmin()])].add(row),
        lambda buffer, row: lax.dynamic_update_slice(buffer, row[None], (row.argmax(), 0)),
    ],
)


def work_of(fn, *shapes, own=(True, True)):
    return profile(jax.make_jaxpr(fn)(*shapes).jaxpr, own)


@each_update
def test_an_update_costs_what_it_writes_unless_the_array_is_shared(update):
    assert ROW_BYTES <= work_of(update, BUFFER, ROW).value_bytes < SMALL
    assert work_of(update, BUFFER, ROW, own=(False, True)).value_bytes >= BUFFER_BYTES


@each_update
def test_an_update_needs_new_memory_only_if_the_old_array_must_stay(update):
    def buffers(fn):
        return work_of(fn, BUFFER, ROW).live_bytes // BUFFER_BYTES

    def in_a_scan(buffer, row):
        return lax.scan(lambda buffer, _: (update(buffer, row), None), buffer, length=5)[0]

    def in_a_while(buffer, row):
        return lax.while_loop(lambda buffer: buffer[0, 0] < 1, lambda b: update(b, row), buffer)

    def of_a_constant(buffer, row):
        return lax.scan(lambda row, _: (update(buffer, row)[0], None), row, length=5)[0]

    def keeping_both(buffer, row):
        first = update(buffer, row)
        return first, update(first, row)

    assert buffers(update) == buffers(of_a_constant) == 1  # a copy of the caller's array
    assert buffers(lambda buffer, row: update(update(buffer, row), row)) == 1
    assert buffers(in_a_scan) == buffers(in_a_while) == 1
    assert buffers(keeping_both) == 2


def test_a_gradient_is_planned_to_keep_every_version_of_an_updated_array():
    def member(buffer, row):
        def turn(buffer, index):
            buffer = buffer.at[index].set(row)
            return buffer, (buffer @ row).sum()

        return lax.scan(turn, buffer, jnp.arange(20))[1].sum()

    total = jax.grad(lambda *args: ab.map(member, *args).sum(), (0, 1))
    (plan,) = ab.explain(total, jnp.zeros((2, 10_000, 8)), jnp.zeros((2, 8)))
    assert plan.bytes >= 20 * BUFFER_BYTES


def test_a_resized_profile_equals_that_of_the_resized_program():
    def of_sizes(width, turns):
        def network(w, x):
            def inner(h, _):
                return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=turns)[0], None

            return lax.scan(inner, x, length=2)[0]

        return work_of(network, jnp.zeros((width, width)), jnp.zeros((3, width)))

    large = of_sizes(11, 13)
    assert of_sizes(5, 7).resized({5: 11, 7: 13}) == (large.flops, large.value_bytes)
    assert (large.flops, large.value_bytes) == (
        2 * 13 * (2 * 3 * 11 * 11),
        2 * 13 * (2 * 3 * 11 * 4),
    )
