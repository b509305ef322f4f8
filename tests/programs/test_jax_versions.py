"""What abreast assumes of JAX's insides. If one fails, mend programs/_jax_versions.py."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import sparse
from jax.extend.linear_util import WrappedFun

from abreast.programs import Fingerprint, equations_under, trace
from abreast.programs import _jax_versions as versions
from tests.fuzz.vocabulary import straight_through, unbatchable


def only_equation(fn, *args):
    (eqn,) = trace(fn, args)[0].eqns
    return eqn


def with_jvp():
    def rule(primals, tangents):
        return primals[0], 2 * tangents[0]

    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(rule)
    return fn, {rule}


def with_vjp():
    def forward(x):
        return x, None

    def backward(_, cotangent):
        return (2 * cotangent,)

    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(forward, backward)
    return fn, {forward, backward}


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
def test_the_users_derivative_rules_are_found(make):
    def functions(rule):
        parts = versions.rule_parts(rule)
        return {f for p in parts if isinstance(p, WrappedFun) for f in functions(p)} or {parts[0]}

    fn, rules = make()
    params = only_equation(fn, 1.0).params.values()
    assert {f for p in params if isinstance(p, WrappedFun) for f in functions(p)} >= rules


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
def test_jaxs_bookkeeping_does_not_tell_equal_rules_apart(make):
    one, other = (Fingerprint(trace(make()[0], [1.0])[0]) for _ in range(2))
    assert one == other


def test_a_scans_operands_are_counted():
    def scan(a, b, c, xs):
        return jax.lax.scan(lambda carry, x: (carry * a + b * x, x), c, xs)

    one = jnp.ones(())
    assert versions.scan_counts(only_equation(scan, one, one, one, jnp.ones(3))) == (2, 1)


def test_an_inner_jaxpr_opens_and_its_constants_are_reachable():
    table = jnp.arange(3.0)
    jaxpr, closed_over = trace(jax.jit(lambda x: x * table), [1.0])
    inner = jaxpr.eqns[0].params["jaxpr"]
    assert versions.is_jaxpr(inner) and versions.opened(inner).eqns[-1].primitive.name == "mul"
    assert [x.tolist() for x in (*versions.constants(inner), *closed_over)] == [[0, 1, 2]]


@pytest.mark.parametrize(
    "draw", [jax.random.bits, jax.random.split, lambda key: jax.random.fold_in(key, 1)]
)
def test_draws_have_no_unknown_parameter(draw):
    eqns = trace(draw, [jax.random.key(0)])[0].eqns
    (eqn,) = (eqn for eqn in eqns if eqn.primitive.name.startswith("random_"))
    others = [item for item in eqn.params.items() if item[0] not in ("shape", "bit_width")]
    assert [item for item in others if item not in versions.PLAIN_DRAW_PARAMS] == []


@pytest.mark.parametrize(
    "name", ["enable_x64", "default_matmul_precision", "default_device", "threefry_partitionable"]
)
def test_settings_that_change_results_follow_work_to_other_threads(name):
    assert any(setting is getattr(jax, name) for setting in versions.THREAD_SETTINGS)


def test_a_missing_batching_rule_is_seen():
    def callback(**options):
        return only_equation(lambda x: jax.pure_callback(abs, x, x, **options), 1.0)

    assert versions.has_batching_rule(only_equation(jax.lax.neg, 1.0))
    assert versions.has_batching_rule(callback(vmap_method="sequential"))
    assert not versions.has_batching_rule(callback())
    assert not versions.has_batching_rule(only_equation(unbatchable, jnp.ones(3)))


def test_an_operation_that_jax_writes_as_a_class_goes_by_its_own_name():
    (eqn,) = trace(jax.jit(jax.vmap(jnp.searchsorted)), [jnp.ones((2, 3))] * 2)[0].eqns
    assert "call_hi_primitive" not in map(versions.operation_name, equations_under(eqn))


def test_types_with_a_vmap_rule_are_listed():
    assert sparse.BCOO in versions.types_with_vmap_rule()


def test_whether_a_scan_drops_rules():
    def gradient(xs):
        return jax.grad(lambda xs: (jax.lax.map(straight_through, xs) ** 2).sum())(xs)

    _, second = jax.jvp(gradient, (jnp.zeros(1),), (jnp.ones(1),))
    assert second.item() == (6 if versions.SCAN_DROPS_RULES else 18)
