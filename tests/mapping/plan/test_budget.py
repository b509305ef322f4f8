import functools
import re

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import optax
import pytest

import abreast as ab
from abreast.support import parse_bytes
from tests.hardware import GPU, pretending
from tests.helpers import assert_close, compilations, equations, keys, loop, normal, scratch


def shapes(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def wide(x, w):
    return jnp.tanh(jnp.sin(jnp.outer(x, x)) @ w).sum(0)


def with_gradient(mapped):
    def run(xs, w, cotangent):
        ys, pull_back = jax.vjp(mapped, xs, w)
        return ys, pull_back(cotangent)

    return run


@functools.cache
def gradient_scratch(items, **how):
    mapped = with_gradient(ab.vmap(wide, (0, None), **how))
    return scratch(mapped, shapes(items, 128), shapes(128, 128), shapes(items, 128))


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"chunk": 4}, {"chunk": 5}, {"strategy": "scan"}])
def test_a_chunk_bounds_the_backward_pass(how):
    copies_of_arguments = 4 * 256 * 128 * 4
    assert gradient_scratch(256, **how) < 1.3 * gradient_scratch(16, **how) + copies_of_arguments
    assert gradient_scratch(256, **how) < gradient_scratch(256, strategy="vmap") / 10


def test_a_single_step_recomputes_nothing():
    def products(**how):
        run = with_gradient(ab.vmap(wide, (0, None), **how))
        eqns = equations(run, shapes(4, 8), shapes(8, 8), shapes(4, 8))
        return sum(eqn.primitive.name == "dot_general" for eqn in eqns)

    assert products(chunk=4) == products(strategy="vmap") == products(chunk=2) - 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"chunk": 4}, {"chunk": 1}, {"chunk": 1000, "strategy": "loop"}])
def test_a_shared_bfloat16_gradient_is_summed_wide(how):
    def total(w):
        return ab.map(lambda x: w * x, jnp.ones(4096, jnp.bfloat16), out_axes="sum", **how)

    gradient = jax.grad(total)(jnp.bfloat16(1))
    assert (gradient.dtype, gradient.item()) == (jnp.bfloat16, 4096)


@pytest.mark.extended
@pytest.mark.parametrize("how", [{"chunk": 3}, {"memory": "1MiB"}])
def test_derivatives_with_closed_over_weights_integers_masks_and_keys(how):
    ids, mask, some = jnp.arange(7) % 3, jnp.arange(7) % 2 == 0, keys(7)

    def total(vmap):
        def of_weight(w):
            def item(i, keep, key):
                return jnp.where(keep, jnp.sin(w[i] * w.sum()), 0) * jax.random.normal(key), i + 1

            return vmap(item)(ids, mask, some)[0].sum()

        return of_weight

    w, ours = normal(0, 3), jax.jit(total(lambda fn: ab.vmap(fn, **how)))
    got, expected = (
        (jax.grad(f)(w), jax.jvp(f, (w,), (w,)), jax.hessian(f)(w)) for f in (ours, total(jax.vmap))
    )
    assert_close(got, expected, 1e-4)
    with jax.enable_x64():
        exact = jax.jit(total(lambda fn: ab.vmap(fn, **how)))
        jax.test_util.check_grads(exact, (np.asarray(w, np.float64),), order=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("items", "budget", "strategy"),
    [
        (64, 2**20, "scan"),
        (640, 2**20, "auto"),
        (61, 2**22, "auto"),
        (61, 2**22, "vmap"),
        (8, 2**26, "auto"),
    ],
)
def test_the_compiled_scratch_is_within_the_budget(items, budget, strategy):
    assert gradient_scratch(items, memory=budget, strategy=strategy) <= budget


def test_a_generous_budget_changes_nothing_and_a_tight_one_is_explained():
    def plan(memory):
        mapped = ab.vmap(wide, (0, None), memory=memory, strategy="vmap")
        return ab.explain(mapped, shapes(64, 128), shapes(128, 128))[0]

    assert plan("1GiB").strategy == "vmap"
    tight = plan("4MiB")
    assert 1 < tight.chunk < 64 and 2**20 < tight.bytes <= 2**22 and "4 MiB" in tight.reason


@pytest.mark.slow
def test_the_error_names_a_budget_that_works():
    args = normal(0, 6, 128), normal(1, 128, 128) / 16
    with pytest.raises(ValueError, match="`memory` allows 1000 B, but one member needs") as caught:
        ab.vmap(wide, (0, None), memory=1000)(*args)
    enough = re.search(r'memory="(\w+)"', str(caught.value))[1]
    expected = jax.vmap(wide, (0, None))(*args)
    assert_close(ab.vmap(wide, (0, None), memory=enough)(*args), expected, 1e-4)


def test_the_decision_is_cached():
    def total(xs):
        return ab.map(lambda x: wide(x, jnp.outer(x, x)), xs, memory="1MiB").sum()

    jax.make_jaxpr(jax.grad(total))(shapes(12, 128))
    with compilations() as seen:
        jax.make_jaxpr(jax.grad(lambda xs: total(xs) + 1))(shapes(12, 128))
    assert not seen


@pytest.mark.slow
def test_mixed_kinds_share_one_budget():
    items = [{"w": normal(i, 128, 64 + i % 2) / 16} for i in range(24)]
    members, x = ab.Members(items), normal(0, 128)

    def total(members):
        return ab.map(lambda m: wide(x, m["w"])[:3], members, memory="1MiB").sum()

    assert scratch(jax.grad(total), members) <= 2**20
    assert_close(total(members), loop(lambda m: wide(x, m["w"])[:3], items).sum(), 1e-4)


def test_a_budget_works_without_a_reverse_derivative_and_under_a_named_axis():
    def halve(x):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    assert ab.map(halve, jnp.array([3.0, 8.0]), memory="1MB").tolist() == [0.75, 1]
    inner = ab.vmap(lambda x: jax.lax.psum(x, "outer"), memory="1MB")
    assert jax.vmap(inner, axis_name="outer")(jnp.ones((3, 2))).tolist() == [[3, 3]] * 3


def test_auto_does_not_ask_for_more_than_the_device_has():
    def plan(size):
        mapped = ab.vmap(lambda x, table: jnp.sin(jnp.outer(x, x)) @ x * table[0], (0, None))
        with pretending(**GPU, memory=2**30):
            return ab.explain(mapped, shapes(1024, 1024), shapes(size))[0]

    empty, crowded = plan(1), plan(7 * 2**25)
    assert empty.strategy == "scan" and "half of the device" in empty.reason
    assert 2**27 < empty.bytes <= 2**29
    assert crowded.bytes <= 2**26  # the arguments take seven eighths of it


def long_training(w):
    def step(w, _):
        return w - 1e-3 * jax.grad(lambda w: jnp.tanh(jnp.ones((128, 64)) @ w).sum())(w), None

    return jax.lax.scan(step, w, None, 100_000)[0]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_a_map_is_sized_for_a_gradient_only_if_one_is_taken(transform):
    weights = shapes(16, 64, 64)
    assert ab.explain(transform(ab.vmap(long_training)), weights)[0].bytes < 4 * 2**20
    budgeted = transform(ab.vmap(long_training, memory="8MiB"))
    assert scratch(budgeted, weights) <= 8 * 2**20
    with pytest.raises(ValueError, match="`memory` allows 8 MiB, but one member needs"):
        jax.eval_shape(jax.grad(lambda w: budgeted(w).sum()), weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda *args: jax.lax.cond(args[1][0, 0] > 0, f, lambda x, w: x, *args),
        lambda f: lambda xs, w: jax.lax.scan(lambda x, _: (f(x, w), None), xs, length=2)[0],
        lambda f: lambda xs, w: ab.map(lambda x: f(x, w), xs[None])[0],
    ],
)
def test_a_budget_holds_for_a_gradient_of_a_map_that_was_traced_without_one(around):
    run = with_gradient(around(ab.vmap(wide, (0, None), memory="2MiB")))
    copies_of_arguments = 4 * 64 * 128 * 4
    args = shapes(64, 128), shapes(128, 128), shapes(64, 128)
    assert scratch(run, *args) <= 2 * 2**20 + copies_of_arguments


def test_a_budget_leaves_out_the_gradient_of_what_is_frozen():
    mapped = ab.vmap(lambda x, w: jnp.tanh(x @ w) @ w, (0, None), memory="256KiB")
    xs, w = normal(0, 4, 512), normal(1, 512, 512) / 32
    ours, theirs = (
        jax.grad(lambda xs, f=f: f(xs, w).sum())(xs) for f in (mapped, mapped.__wrapped__)
    )
    assert_close(ours, theirs, 1e-4)


def test_a_result_that_does_not_move_gets_no_tangent():
    def total(xs):
        sines, zeros = ab.map(lambda x, y: (jnp.sin(x), y), xs, jnp.zeros(3), memory="1MB")
        return sines + jnp.sqrt(zeros)

    assert jax.jvp(total, (jnp.zeros(3),), (jnp.ones(3),))[1].tolist() == [1, 1, 1]


def test_a_fit_whose_state_exceeds_the_card_says_so():
    members = ab.Members([{"w": jnp.ones((64, 64))}] * 8)
    with pretending(**GPU, memory=300_000), pytest.raises(ValueError, match=r"need 384.* KiB, but"):
        ab.fit(
            members, lambda m, x, key: (x @ m["w"]).sum(), optax.adam(1), normal(0, 2, 64), epochs=1
        )


@pytest.mark.slow
def test_fit_under_a_budget_ends_where_it_would_without():
    members, data = ab.Members([{"w": normal(i, 64, 64) / 8} for i in range(16)]), normal(0, 4, 64)

    def loss(member, batch, key):
        return jax.vmap(wide, (0, None))(batch, member["w"]).mean()

    free, held = (
        ab.fit(members, loss, optax.sgd(0.1), data, epochs=2, progress=False, memory=memory)
        for memory in (None, "512KiB")
    )
    assert held.plan.chunk < free.plan.chunk and held.plan.bytes <= 2**19
    assert_close(held.members, free.members, 1e-4)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("512MiB", 512 * 2**20),
        ("512 mb", 512 * 10**6),
        ("1.5G", 15 * 10**8),
        (" 2 gi ", 2**31),
        (".5kB", 500),
        ("2e9", 2 * 10**9),
        ("1_000 bytes", 1000),
        (2e9, 2 * 10**9),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_people_type_them(size, expected):
    assert parse_bytes("memory", size) == expected


@pytest.mark.parametrize("size", ["", "lots", "1,5G", "-1MB", "5 MX", "0", 0.5, np.nan, True, [1]])
def test_other_sizes_are_refused(size):
    with pytest.raises((ValueError, TypeError), match=f"`memory` must be.*{re.escape(repr(size))}"):
        ab.vmap(abs, memory=size)


def test_chunk_and_memory_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        ab.vmap(abs, chunk=1, memory=100)
