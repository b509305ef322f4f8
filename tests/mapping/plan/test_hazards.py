"""What is not shown to be safe runs as a loop does, and common models stay fast."""

import copy

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.experimental import io_callback

import abreast as ab
from abreast import nn
from tests.fuzz.vocabulary import (
    clipped_backward,
    steered_backward,
    straight_through,
    unbatchable,
    with_slope,
)
from tests.hardware import FOND_OF_STEPS, pretending
from tests.helpers import assert_close, compilations, devices, keys, loop, normal, scratch

XS = normal(0, 5, 3)


def plan_of(fn, *args, **options):
    return ab.explain(ab.vmap(fn, **options), *args)[-1]


def is_fused(fn, xs):
    (plan,) = ab.explain(jax.grad(lambda xs: ab.map(fn, xs).sum()), xs)
    return "fused gradients" in plan.reason


@pytest.fixture
def small_cache():
    with pretending(**FOND_OF_STEPS):
        yield


@pytest.mark.parametrize("options", [{}, {"chunk": 2}, {"strategy": "vmap"}])
@pytest.mark.parametrize(
    "member", [lambda s, x: steered_backward(s, x) * 5, lambda s, x: clipped_backward(s) * x]
)
def test_a_backward_rule_sees_each_members_own_cotangent(member, options):
    def gradient(mapper):
        return jax.grad(lambda s: mapper(lambda x: member(s, x), XS).sum())(jnp.ones(3))

    assert_close(gradient(lambda fn, xs: ab.map(fn, xs, **options)), gradient(loop))


@pytest.mark.skipif("jax_custom_vjp3" not in jax.config.values, reason="this JAX has one kind")
def test_so_does_one_under_jaxs_upgrade_flag():
    before = jax.config.jax_custom_vjp3
    jax.config.update("jax_custom_vjp3", True)
    try:
        clip = jax.custom_vjp(lambda x: x)
        clip.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
        assert jax.grad(lambda w: ab.map(lambda a: clip(w) * a, jnp.ones(4)).sum())(1.0) == 4
    finally:
        jax.config.update("jax_custom_vjp3", before)


def test_the_copies_that_fill_a_mesh_add_no_gradient():
    decayed = jax.custom_vjp(lambda x: x)
    decayed.defvjp(lambda x: (x, x), lambda x, g: (g + 0.1 * x,))
    mesh = jax.sharding.Mesh(devices(4), ("members",))

    def gradients(mapper):
        return jax.grad(lambda xs, s: mapper(lambda x: decayed(x * s), xs).sum(), (0, 1))(XS, 2.0)

    assert_close(gradients(lambda fn, xs: ab.map(fn, xs, mesh=mesh)), gradients(loop))


@pytest.mark.parametrize("options", [{"chunk": 2}, {"strategy": "scan"}])
def test_a_second_derivative_keeps_the_users_rule(options):
    def second(mapper):
        first = jax.value_and_grad(lambda xs: mapper(lambda x: straight_through(x) * x, xs).sum())
        return jax.jvp(first, (XS,), (XS,))

    assert_close(second(lambda fn, xs: ab.map(fn, xs, **options)), second(loop))


@pytest.mark.usefixtures("small_cache")
def test_so_does_that_of_a_gradient_taken_in_the_forward_loop():
    def member(x):
        return jnp.cos(straight_through(x) * x + x).sum()

    def second(mapper):
        first = jax.value_and_grad(lambda xs: mapper(member, xs).sum())
        return jax.jvp(first, (xs,), (xs,))

    xs = normal(0, 24, 4)
    assert is_fused(member, xs)
    assert_close(second(ab.map), second(loop))


@pytest.mark.slow
@pytest.mark.parametrize("functions", [[jax.nn.relu] * 4, [jax.nn.relu, jax.nn.softplus] * 2])
def test_a_second_derivative_keeps_the_rule_at_the_kink_of_jaxs_own_function(functions):
    def second(total):
        return jax.hessian(lambda s: (total(lambda fn: fn(jnp.zeros(3) + s).sum()) + s) ** 2)(0.0)

    found = second(lambda member: ab.map(member, functions, chunk=2).sum())
    assert_close(found, second(lambda member: sum(map(member, functions))))


_flattening = jax.custom_jvp(jnp.tanh)
_flattening.defjvp(lambda xs, ts: (jnp.tanh(xs[0].ravel()).reshape(xs[0].shape), 3 * ts[0]))


@pytest.mark.parametrize("activation", [jax.nn.relu, straight_through, _flattening])
def test_a_forward_rule_has_its_members_on_the_right_axis(activation):
    def gradient(mapper):
        return jax.grad(lambda ws: mapper(lambda w: (activation(x @ w) @ w)[0, 1], ws).sum())(ws)

    ws, x = normal(0, 4, 3, 3), normal(1, 2, 3)  # as many examples as members in a chunk
    assert_close(gradient(lambda fn, ws: ab.map(fn, ws, chunk=2)), gradient(loop))


def test_forward_rules_that_differ_where_values_do_not():
    def gradient(member, members):
        return jax.grad(lambda s: ab.map(lambda m: member(m, s), members).sum())(jnp.ones(2))

    sloped = jax.custom_jvp(lambda slope, s: jnp.tanh(s))
    sloped.defjvp(lambda values, tangents: (jnp.tanh(values[1]), values[0] * tangents[1]))
    assert gradient(sloped, jnp.array([2.0, 5.0])).tolist() == [7, 7]
    assert gradient(lambda fn, s: fn(s), [with_slope(2.0), with_slope(5.0)]).tolist() == [7, 7]


def test_collectives_refuse_only_what_a_batch_would_silently_change():
    def centred(fn):
        return ab.vmap(lambda x: fn(x) - lax.pmean(x, "members"), axis_name="members")(XS)

    def noting(x):
        io_callback(print, None, 1)
        return x

    assert_close(centred(lambda x: eqx.error_if(x, x[0] > 100, "large")), XS - XS.mean(0))
    with pytest.raises(ValueError, match="would run only once; leave `axis_name` out"):
        centred(noting)


def test_an_inner_loop_does_not_run_for_a_finished_member():
    def triangle(n):
        def outer(c):  # the inner loop would never end for a count of 0
            inner = lax.while_loop(
                lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] + 1), (c[0] - 1, 0)
            )
            return c[0] - 1, c[1] + inner[1]

        return lax.while_loop(lambda c: c[0] > 0, outer, (n, 0))[1]

    counts = jnp.array([3.0, 1.0])
    assert "finished members" in plan_of(triangle, counts).reason  # else the next line hangs
    assert ab.vmap(triangle)(counts).tolist() == [3, 0]


def test_a_check_does_not_fire_for_a_finished_member():
    def count(n):
        return lax.while_loop(lambda i: i < n, lambda i: eqx.error_if(i, i >= n, "past") + 1, 0)

    assert ab.vmap(count)(jnp.array([1, 3, 2])).tolist() == [1, 3, 2]


def test_ordered_callbacks_run_in_turn_across_kinds():
    seen = []

    def member(name, x):
        io_callback(lambda x: seen.append((name, int(x))), None, x, ordered=True)
        return x

    ab.map(member, list("abba"), jnp.arange(4))
    jax.effects_barrier()
    assert seen == list(zip("abba", range(4), strict=True))


def test_what_is_unknown_runs_one_at_a_time_and_explain_says_why():
    odd = jax.custom_batching.custom_vmap(jnp.sin)
    odd.def_vmap(lambda size, is_batched, x: (jnp.cos(x), True))
    for fn, reason in [(odd, "not known to batch"), (unbatchable, "no rule to batch")]:
        plan = plan_of(fn, XS)
        assert plan.chunk == 1 and reason in plan.reason
        assert_close(ab.vmap(fn)(XS), loop(fn, XS))


@pytest.mark.usefixtures("small_cache")
def test_a_fused_gradient_is_finite_where_the_loops_is():
    weights, x = normal(1, 40, 3, 3), normal(2, 2, 3)

    def hinge(w):
        return (jax.nn.relu(x @ w - 100) ** 2).mean()

    def power(w):
        return jnp.where(x @ w > 0, (x @ w) ** 1.5, 0).sum()

    assert is_fused(hinge, weights) and is_fused(power, weights)
    assert not jax.grad(lambda w: jnp.sqrt(ab.vmap(hinge)(w)).sum())(weights).any()
    ours, theirs = (jax.jvp(m(power), (weights,), (weights,))[1] for m in (ab.vmap, jax.vmap))
    assert np.isfinite(ours).all()
    assert_close(ours, theirs)


def test_kinds_of_one_member_take_turns_in_memory():
    def member(m):
        scores = jax.nn.softmax(m["scale"] * jnp.outer(m["w"], m["w"]))
        return jnp.tanh(scores @ scores).sum()  # a GPU would fuse anything less, and store nothing

    def used(kinds, **options):
        members = ab.Members({"w": jnp.ones(256), "scale": 2.0 + i % kinds} for i in range(12))
        return scratch(jax.grad(lambda ms: (ab.map(member, ms, **options) ** 2).sum()), members)

    assert used(12, chunk=1) < 3 * used(1, chunk=1)
    assert used(12, memory="2MiB") <= 2 << 20


def _ours(*layers):
    def make(key, x):  # of layers that are equal, but other objects each time
        return nn.Serial(*copy.deepcopy(layers)).init(x, key)

    return make, lambda m, x, key: m.apply(x, key, True)[0]


def _linen(module):
    return module.init, lambda m, x, key: module.apply(m, x)


_HAIKU = hk.transform(
    lambda x: hk.nets.MLP([4, 2])(hk.LayerNorm(-1, True, True)(x), 0.1, hk.next_rng_key())
)
MODELS = {
    "mlp": _ours(
        nn.Dense(4), nn.Relu(), nn.Dropout(0.1), nn.BatchNorm(), nn.Dense(2), nn.LogSoftmax()
    ),
    "transformer": _ours(nn.LayerNorm(), nn.Attention(2, 2), nn.Dense(4), nn.Gelu()),
    "recurrent": _ours(nn.GRU(4), nn.Softplus()),
    "linen": _linen(linen.Sequential([linen.Conv(2, 3), linen.silu, linen.MultiHeadAttention(2)])),
    "haiku": (_HAIKU.init, lambda m, x, key: _HAIKU.apply(m, key, x)),
    "nnx": (
        lambda key, x: nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(key)), nnx.relu6),
        lambda m, x, key: m(x),
    ),
    "equinox": (
        lambda key, x: eqx.nn.MLP(4, 2, 4, 1, key=key),
        lambda m, x, key: jax.vmap(m)(x[0]),
    ),
    "solver": (
        lambda key, x: jax.random.normal(key, (4, 4)),
        lambda m, x, key: (
            jnp.linalg.solve(m, x[0, 0]) + jnp.linalg.slogdet(m)[1] + jnp.linalg.pinv(m)
        ),
    ),
    "search": (
        lambda key, x: jax.random.normal(key, (4,)),
        lambda m, x, key: (
            jax.vmap(jnp.interp, (0, None, None))(x, jnp.sort(m), m)
            + jnp.unique(jnp.frexp(m)[0], size=4)
            + jax.random.choice(key, m, p=jax.nn.softmax(m))
        ),
    ),
    "rollout": (
        lambda key, x: jax.random.normal(key, (4,)),
        lambda m, x, key: (
            lax.cond(m[0] > 0, jnp.sin, jnp.cos, m).at[jax.random.categorical(key, m)].add(1)
        ),
    ),
    "straight through": (
        lambda key, x: jax.random.normal(key, (4,)),
        lambda m, x, key: clipped_backward(straight_through(m * x)),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_common_models_are_batched_and_compile_once(name):
    (make, apply), x = MODELS[name], normal(0, 2, 3, 4)
    members = ab.Members(make(key, x) for key in keys(3))

    def losses():
        return ab.map(lambda member, key: apply(member, x, key).sum(), members, keys(3))

    plan = ab.explain(losses)[-1]
    assert repr(members) == "Members(3 of 1 kind)"
    assert (plan.kinds, plan.strategy) == (1, "vmap") and "not merged" not in plan.reason
    losses()
    with compilations() as compiled:
        losses()
    assert not compiled
