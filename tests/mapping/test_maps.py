import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import abreast as ab
from tests.helpers import (
    STRATEGIES,
    assert_close,
    compilations,
    devices,
    equations,
    few_examples,
    keys,
    loop,
    normal,
)

chunks = st.none() | st.integers(1, 8)
strategies = st.sampled_from(STRATEGIES)


def test_a_list_is_a_sequence_of_members():
    assert ab.map(lambda a: a[0] * a[1], [jnp.array([2, 3]), jnp.array([5, 7])]).tolist() == [6, 35]


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_numbers_in_dicts_are_mapped(container):
    items, x = container([{"a": 3, "b": 4}] * 2), jnp.array([2, 2])
    assert ab.map(lambda p, x: p["a"] * x + p["b"], items, x).tolist() == [10, 10]
    if container is np.array:
        assert ab.vmap(lambda p, x: p["a"] * x + p["b"])(items, x).tolist() == [10, 10]


def test_numbers_are_weak_and_flags_are_static():
    x = jnp.ones(2, jnp.bfloat16)
    y = ab.map(lambda a, flip, x: -a * x if flip else a * x, [2.0, 3.0], [True, False], x)
    assert (y.dtype, y.tolist()) == (jnp.bfloat16, [-2, 3])


@pytest.mark.slow
@few_examples
@given(st.lists(st.integers(1, 2), min_size=1, max_size=7), chunks, strategies)
@example([1, 2, 1, 1, 2], 2, "auto")
def test_values_and_gradients_equal_the_loop(widths, chunk, strategy):
    items = [{"w": normal(i, 3, width), "act": jnp.tanh} for i, width in enumerate(widths)]
    xs, shared = normal(50, len(items), 3), normal(51, 3, 3)

    def member(shared, item, x):
        y = item["act"](x @ (shared @ shared) @ item["w"])
        return y.sum() * x, y.mean(), y.max()

    def ours(members, xs, shared):
        return ab.map(
            lambda item, x: member(shared, item, x),
            members,
            xs,
            out_axes=(1, "sum", "mean"),
            chunk=chunk,
            strategy=strategy,
        )

    def theirs(members, xs, shared):
        a, b, c = loop(lambda item, x: member(shared, item, x), list(members), xs)
        return a.T, b.sum(), c.mean()

    def evaluate(fn):
        def total(*args):
            outputs = fn(*args)
            return sum(jnp.sin(y).sum() for y in outputs), outputs

        return jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(ab.Members(items), xs, shared)

    assert_close(evaluate(ours), evaluate(theirs), 1e-4)


@pytest.mark.parametrize("chunk", [1, 3, 7, 10])
def test_axes_shared_arrays_and_flags_equal_jax(chunk):
    def fn(x, w, flag, *, bias):
        return {"y": (w @ x if flag else x) + bias, "w": 2 * w}

    axes = (1, None, None), {"y": 1, "w": None}
    args, bias = (normal(0, 3, 7), normal(1, 3, 3), True), normal(2, 7)
    expected = jax.vmap(fn, *axes)(*args, bias=bias)
    assert_close(ab.vmap(fn, *axes, chunk=chunk)(*args, bias=bias), expected)


@pytest.mark.parametrize(
    ("in_axes", "out_axes"), [(-1, -1), ([{"a": 1, "b": None}], [0, -2]), (({"a": 0, "b": 1},), 0)]
)
def test_prefixes_and_negative_axes_equal_jax(in_axes, out_axes):
    def fn(tree):
        return [tree["a"] * tree["b"].sum(), tree["a"]]

    tree = {"a": normal(0, 5, 5), "b": normal(1, 5, 5)}
    expected = jax.vmap(fn, in_axes, out_axes)(tree)
    assert_close(ab.vmap(fn, in_axes, out_axes, chunk=2)(tree), expected)


def test_unmapped_arguments_can_be_anything():
    def fn(x, table, shape):
        return jnp.full(shape, x * table[1] * table["a"])

    y = ab.vmap(fn, (0, None, None))(jnp.arange(2), {1: 2, "a": 3}, np.array([1]))
    assert y.tolist() == [[0], [6]]
    assert ab.vmap(lambda: 1.5, axis_size=3, chunk=2)().tolist() == [1.5] * 3


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("chunk", [None, 1, 3])
def test_no_members(strategy, chunk):
    mapped = ab.vmap(lambda x: (x, x), 0, (0, "sum"), chunk=chunk, strategy=strategy)
    stacked, total = mapped(jnp.ones((0, 2)))
    assert (stacked.shape, total.tolist()) == ((0, 2), [0, 0])
    assert jax.grad(lambda x: mapped(x)[1].sum())(jnp.ones((0, 2))).shape == (0, 2)


@pytest.mark.parametrize("chunk", [None, 1, 7])
def test_sums_are_accumulated_wide(chunk):
    mapped = ab.vmap(lambda x: (x, x, x > 0, x > 0), 0, ("sum", "mean") * 2, chunk=chunk)
    total, mean, count, share = mapped(jnp.ones(1024, jnp.bfloat16))
    assert (total.dtype, mean.dtype) == (jnp.bfloat16, jnp.bfloat16)
    assert [total.item(), mean.item(), count.item(), share.item()] == [1024, 1, 1024, 1]


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("chunk", [None, 3])
def test_keys_draw_as_in_a_loop_and_a_short_chunk_has_finite_gradients(impl, chunk):
    some, xs = jax.random.split(jax.random.key(0, impl=impl), 7), jnp.arange(1.0, 8.0)

    def total(w, mapper):
        ys = mapper(lambda key, x: jnp.sqrt(w * x) * jax.random.normal(key), some, xs)
        return ys.sum(), ys

    ours = jax.grad(total, has_aux=True)(2.0, lambda *a: ab.map(*a, chunk=chunk))
    assert np.isfinite(ours[0])
    assert_close(ours, jax.grad(total, has_aux=True)(2.0, loop))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_loop_in_the_branch_not_taken_does_not_run(strategy):
    def steps_to_zero(n):
        def count():  # never ends for a negative n
            return jax.lax.while_loop(lambda c: c[0] != 0, lambda c: (c[0] - 1, c[1] + 1), (n, 0))[
                1
            ]

        return jax.lax.cond(n >= 0, count, lambda: -1)

    mapped = ab.vmap(steps_to_zero, strategy=strategy)
    assert ab.explain(mapped, jnp.zeros(3))[0].chunk == 1
    assert mapped(jnp.array([2.0, -1.0, 3.0])).tolist() == [2, -1, 3]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "scan", "loop"])
def test_composes_with_transforms(strategy):
    xs, w = normal(0, 5, 3), normal(1, 3)

    def under(mapper):
        def f(w):
            return mapper(lambda x: mapper(lambda a: jax.nn.softplus(a * w).sum(), x), xs)

        return (
            jax.jit(f)(w),
            jax.jvp(f, (w,), (w,)),
            jax.grad(lambda w: f(w).sum())(w),
            jax.vmap(f)(xs),
            jax.lax.scan(lambda w, _: (f(w).mean(0), w), w, length=2),
        )

    with jax.checking_leaks():
        ours = under(lambda *a: ab.map(*a, chunk=2, strategy=strategy))
    assert_close(ours, under(lambda f, x: jax.vmap(f)(x)))


def test_works_inside_shard_map():
    mesh = jax.sharding.Mesh(devices(2), "d")

    def local(xs, w):
        return ab.map(lambda x: x * w, xs, out_axes="sum", chunk=2)[None]

    spread = jax.shard_map(local, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"))
    assert jax.grad(lambda w: spread(jnp.arange(10.0), w).sum())(1.0) == 45


def test_collectives_need_one_step():
    def share(x):
        return x / jax.lax.psum(x, "i"), jax.lax.psum(x, "i"), jax.lax.axis_index("i")

    xs = jnp.arange(1.0, 5.0)
    expected = xs / 10, jnp.array(10.0), jnp.arange(4)
    assert_close(ab.vmap(share, 0, (0, None, 0), axis_name="i", chunk=4)(xs), expected)
    for how in ({"chunk": 2}, {"strategy": "scan"}, {"strategy": "loop"}):
        with pytest.raises(ValueError, match="axis_name='i' needs all members"):
            ab.vmap(share, axis_name="i", **how)(xs)
    with pytest.raises(ValueError, match="2 kinds"):
        ab.vmap(lambda m: share(m.sum()), axis_name="i")(ab.Members([xs, xs[1:]]))


@pytest.mark.slow
def test_a_returned_module_comes_back_as_members():
    nets = [
        eqx.nn.MLP(2, 2, 3, depth, key=key) for depth, key in zip([1, 2, 1], keys(3), strict=True)
    ]
    for shared in (None, lambda path: "[0].bias" in path):
        nets = [jax.tree.map(lambda x: x * (x.ndim - 1) if eqx.is_array(x) else x, n) for n in nets]
        members = ab.Members(nets, shared)
        _, returned = ab.map(lambda net: (1.0, net), members, chunk=1)
        assert_close(returned, members)
    made = ab.map(lambda key: eqx.nn.Linear(2, 2, key=key), keys(3))
    assert_close(list(made), [eqx.nn.Linear(2, 2, key=key) for key in keys(3)])


def test_modules_that_disagree_on_a_shared_leaf_are_refused():
    a, b = (eqx.nn.Linear(2, 2, key=key) for key in keys(2))
    members = ab.Members([{"a": a, "b": b}] * 2, shared=lambda path: True)
    with pytest.raises(ValueError, match=r"different shared arrays at \.weight"):
        ab.map(lambda member, name: member[name], members, ["a", "b"])


def test_collectives_count_all_members_and_only_our_own_excuse_out_axes_none():
    functions = np.array([lambda x: x for _ in range(4)])
    mean = ab.vmap(lambda f, x: jax.lax.pmean(f(x), "i"), axis_name="i")
    assert mean(functions, jnp.arange(1.0, 5)).tolist() == [2.5] * 4
    inner = ab.vmap(lambda x: jax.lax.psum(x, "outer"), out_axes=None, chunk=1)
    with pytest.raises(ValueError, match="can differ between members"):
        jax.vmap(inner, axis_name="outer")(jnp.ones((2, 3)))


def test_a_change_in_place_is_returned_or_refused():
    def bump(member):
        member["n"] = member["n"] + 1
        return member

    items = [{"n": 1}, {"n": 2}]
    assert ab.map(bump, items)["n"].tolist() == [2, 3]
    with pytest.raises(ValueError, match=r"changed sequences\[0\]\['n'\] in place"):
        ab.map(lambda member: bump(member)["n"] * 2, items)
    log = []
    with pytest.raises(ValueError, match=r"changed args\[1\] in place"):
        ab.vmap(lambda x, log: log.append(x), (0, None))(jnp.ones(2), log)
    assert (items, log) == ([{"n": 1}, {"n": 2}], [])


def test_a_second_call_does_not_compile_yet_sees_new_values():
    xs, settings = normal(0, 6, 3), {}

    def total(w):
        return ab.map(lambda x: jax.nn.relu(x * w * settings["scale"]), xs, chunk=4).sum()

    w, first, second = normal(1, 3), normal(2, 3), normal(3, 3)
    settings["scale"] = first
    with compilations() as seen:
        total(w), jax.grad(total)(w)
    assert seen
    settings["scale"] = second
    with compilations() as seen:
        results = total(w), jax.grad(total)(w)
    assert not seen
    assert_close(results, jax.value_and_grad(lambda w: jax.nn.relu(xs * w * second).sum())(w))


def test_work_on_shared_values_stays_outside_the_loop():
    def fn(w, x, heads):
        return ab.map(jax.jit(lambda head: jnp.tanh(x @ w) * head), heads, chunk=2)

    args = normal(0, 3, 3), normal(1, 3), normal(2, 7, 3)
    eqns = equations(fn, *args)
    loops = [str(eqn) for eqn in eqns if eqn.primitive.name == "scan"]
    assert loops and not any("dot_general" in text for text in loops)
    assert sum(eqn.primitive.name == "dot_general" for eqn in eqns) == 1
    assert_close(fn(*args), jnp.tanh(args[1] @ args[0]) * args[2])


ONES = jnp.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ab.map(abs, []), r"sequences\[0\] has no members"),
        (lambda: ab.map(abs), "at least one sequence"),
        (lambda: ab.map(abs, {"a": ONES}), "ab.vmap"),
        (lambda: ab.map(max, ONES, [1, 2]), r"\[0\] has 3 members but sequences\[1\] has 2"),
        (lambda: ab.map(abs, ONES, chunk=0), "`chunk` must be at least 1"),
        (lambda: ab.map(abs, ONES, chunk=1.5), "`chunk` must be a whole number"),
        (lambda: ab.map(abs, ONES, strategy="fast"), "`strategy` must be one of"),
        (lambda: ab.map(abs, ONES, out_axes="max"), "`out_axes` must be"),
        (lambda: ab.map(abs, ONES, out_axes=2), "on axis 2"),
        (lambda: ab.map(abs, ONES, out_axes=None), "can differ between members"),
        (lambda: ab.map(abs, ONES, out_axes=(0, 0)), "`out_axes` must be a pytree prefix"),
        (lambda: ab.map(lambda x: {"y": x}, [ONES, ONES[0]]), r"\['y'\], member 1 gives shape"),
        (lambda: ab.map(lambda k: {k: 1}, ["a", "b"]), r"\['a'\], member 1 gives nothing"),
        (lambda: ab.vmap(abs)([{"a": 3}]), r"args\[0\]\[0\]\['a'\].*ab.map"),
        (lambda: ab.vmap(abs)([ONES, ONES.T]), "ab.map"),
        (lambda: ab.vmap(abs, 2)(ONES), "no such axis"),
        (lambda: ab.vmap(abs, (0, 0))(ONES), "2 entries"),
        (lambda: ab.vmap(abs, None)(ONES), "axis_size"),
        (lambda: ab.vmap(abs, axis_size=4)(ONES), "`axis_size` has 4"),
        (lambda: ab.vmap(abs, 1)(ab.Members([ONES])), "members on axis 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_chunked_sum_of_doubles_needs_no_promotion():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        total = ab.vmap(jnp.multiply, (0, None), "sum", chunk=2)(jnp.arange(5.0), jnp.array(2.0))
        assert (total.item(), total.dtype) == (20, np.float64)
