import jax
import jax.numpy as jnp
import pytest

import abreast as ab
from tests.helpers import assert_close, equations, normal


def shapes(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def convolve(kernel, x):
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME")


CONVNETS = shapes(64, 32, 32, 3, 3), shapes(64, 16, 32, 32, 32)


def test_small_products_are_batched_and_large_convolutions_are_not():
    (small,) = ab.explain(ab.vmap(jnp.matmul), shapes(256, 32, 32), shapes(256, 32, 32))
    assert (small.strategy, small.chunk) == ("vmap", 256)
    if jax.default_backend() == "cpu":
        assert ab.explain(ab.vmap(convolve), *CONVNETS)[0].strategy == "scan"


def test_an_accelerator_starts_from_vmap(monkeypatch):
    monkeypatch.setattr("abreast.mapping._engine.current_backend", lambda: "gpu")
    assert ab.explain(ab.vmap(convolve), *CONVNETS)[0].strategy == "vmap"
    names = {eqn.primitive.name for eqn in equations(ab.vmap(convolve), *CONVNETS)}
    assert "conv_general_dilated" in names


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
    assert jax.default_backend() != "cpu" or "gradient" in ab.explain(ours, *args)[0].reason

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

    assert_close(jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(theirs))(), 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU takes steps unasked")
def test_a_call_with_no_gradient_takes_one_step_if_it_fits():
    def loss(w, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    def loops(fn):
        return sum(eqn.primitive.name == "scan" for eqn in equations(fn, ws, xs))

    ws, xs = normal(0, 64, 16, 16) / 8, normal(1, 40, 256, 16)
    mapped = ab.vmap(loss, (0, None), "sum")
    assert ab.explain(mapped, ws, xs)[0].strategy == "scan"
    assert loops(mapped) == 1  # the member's own
    assert loops(ab.vmap(loss, (0, None), "sum", memory="1GB")) == 2
    assert_close(mapped(ws, xs), sum(loss(w, xs) for w in ws), 1e-4)


def test_a_backward_rule_that_clips_sees_the_real_cotangent():
    clip = jax.custom_vjp(lambda y: y)
    clip.defvjp(lambda y: (y, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))

    def gradient(vmap):
        mapped = vmap(lambda w: wide_loss(w, w, 1.0, clip))
        return jax.grad(lambda ws: 1e4 * mapped(ws).sum())(normal(0, 23, 512))

    assert_close(gradient(ab.vmap), gradient(jax.vmap))
