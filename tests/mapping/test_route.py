import equinox as eqx
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import abreast as ab
from tests.helpers import assert_close, equations, few_examples, keys, normal


def apply(expert, x):
    return jnp.tanh(x @ expert["w"]) @ expert["w"].T


def all_experts(experts, index, x, weights):
    """The oracle runs every expert on every example, and picks."""
    table = jnp.stack([apply(expert, x) for expert in experts])
    return (table[index, np.arange(len(x))[:, None]] * weights[..., None]).sum(1)


def with_gradients(fn, experts, index, x, weights):
    y, pull_back = jax.vjp(lambda e, x, w: fn(e, index, x, w), experts, x, weights)
    return y, pull_back(jnp.cos(y))


def check(widths, index):
    experts = ab.Members([{"w": normal(i, 3, width)} for i, width in enumerate(widths)])
    args = experts, index, normal(50, len(index), 3), normal(51, *index.shape)
    run = jax.jit(with_gradients, static_argnums=0)
    ours = run(lambda *args: ab.route(*args, fn=apply), *args)
    assert_close(ours, run(all_experts, *args), 1e-4)
    return ours


@pytest.mark.extended
@few_examples
@given(st.lists(st.integers(1, 2), min_size=1, max_size=6), st.integers(1, 40), st.data())
def test_equals_running_every_expert(widths, examples, data):
    generator = np.random.default_rng(data.draw(st.integers(0, 99)))
    skew = generator.dirichlet(np.full(len(widths), 0.5))
    check(widths, generator.choice(len(widths), (examples, data.draw(st.integers(1, 3))), p=skew))


@pytest.mark.slow
def test_skew_drops_nothing_and_unused_experts_get_zero():
    index = np.random.default_rng(0).permutation([5] * 224 + [0] * 31 + [2])
    _, (gradient, *_) = check([4] * 8, index[:, None])
    assert [i for i, g in enumerate(gradient) if g["w"].any()] == [0, 2, 5]


def test_an_expert_never_sees_what_is_not_its_own():
    experts = ab.Members([{"a": jnp.array(a)} for a in (1.0, -1.0, np.nan)])

    def total(experts, x):
        return ab.route(experts, [0, 1, 0], x, fn=lambda e, x: jnp.sqrt(e["a"] * x)).sum()

    gradient, of_x = jax.grad(total, (0, 1))(experts, jnp.array([4.0, -4.0, 1.0]))
    assert_close(([g["a"] for g in gradient], of_x), ([1.5, -1, 0], jnp.array([0.25, -0.25, 0.5])))


@pytest.mark.slow
def test_modules_are_called_and_transforms_compose():
    nets, x = [eqx.nn.Linear(3, 2, key=key) for key in keys(3)], normal(0, 2, 4, 3)
    index = jnp.array([[2, 0, 2, 1], [0, 0, 0, 0]])
    expected = [
        [nets[i](v) for i, v in zip(*row, strict=True)] for row in zip(index, x, strict=True)
    ]
    assert_close(jax.vmap(lambda i, x: ab.route(nets, i, x))(index, x), jnp.array(expected))
    assert ab.route(nets, np.zeros(0, int), x[0, :0]).shape == (0, 2)


@pytest.mark.extended
def test_second_derivatives():
    with jax.enable_x64():
        experts = ab.Members([{"w": np.asarray(normal(i, 3, 2), float)} for i in range(2)])
        routed = jax.jit(lambda e, x: ab.route(e, [1, 0, 1], x, fn=apply))
        jax.test_util.check_grads(routed, (experts, np.asarray(normal(5, 3, 3), float)), order=2)


def test_an_index_out_of_range_raises_or_gives_nan():
    experts, index = ab.Members([{"w": jnp.ones((3, 2))}] * 2), jnp.array([0, 2, -1, 1])

    def routed(index):
        return ab.route(experts, index, jnp.ones((4, 3)), fn=apply)

    assert np.isnan(jax.jit(routed)(index)[:, 0]).tolist() == [False, True, True, False]
    with pytest.raises(IndexError, match=r"index\[1\] is 2, but there are 2 experts"):
        routed(index)


def test_program_size_does_not_grow_with_experts():
    def size(count):
        experts = ab.Members([{"w": jnp.ones((3, 2))}] * count)
        args = experts, jnp.zeros(64 * count, int), jnp.ones((64 * count, 3))
        return len(equations(lambda *args: ab.route(*args, fn=apply), *args))

    assert size(256) < 1.3 * size(16)


@pytest.mark.parametrize(
    ("index", "weights", "message"),
    [
        ([0.0, 1.0], None, "`index` must be integers"),
        ([[0], [1]], None, r"shape of `index`, \(2, 1\), but none"),
        ([0, 1], np.ones(3), r"they have \(3,\)"),
        ([0, 1, 0], None, "`index` has 3 examples"),
        ([0, 1], None, r"Expert 1 gives the shapes \{'result': \(2,\)\}"),
    ],
)
def test_bad_input(index, weights, message):
    experts = [{"w": jnp.ones((3, width))} for width in (1, 2)]
    with pytest.raises(ValueError, match=message):
        ab.route(experts, index, jnp.ones((2, 3)), weights, fn=lambda e, x: x @ e["w"])
