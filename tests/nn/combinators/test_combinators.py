import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast import nn
from tests.helpers import assert_close, normal
from tests.nn.custom_layers import Counter, Noise

TWICE, NEGATE = nn.Fn("Twice", lambda x: 2 * x), nn.Fn("Negate", lambda x: -x)
POSITIVE = nn.Fn("Positive", lambda x: x > 0)
RUNNING_SUM = nn.Fn("RunningSum", lambda x, total: (x + total,) * 2, n_out=2)
A = jnp.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    ("layer", "x", "expected"),
    [
        (nn.Serial(), 1, 1),
        (nn.Serial([nn.Add(), [nn.Multiply()]]), (1, 2, 3), 9),
        (nn.Serial(nn.Drop()), 1, ()),
        (nn.Parallel(None, nn.Add(), [TWICE, NEGATE]), (1, 2, 3, 4), (1, 5, -8)),
        (nn.Branch(None, nn.Add(), [], nn.Swap()), (1, 2), (1, 3, 1, 2, 1)),
        (nn.Residual(TWICE, TWICE), 1, 5),
        (nn.Residual(nn.Swap(), shortcut=NEGATE), (1, 5), (4, 1)),
        (nn.Select([2, 0, 0], n_in=4), (1, 2, 3, 4), (3, 1, 1)),
        (nn.SubtractTop(), (1, 5), 4),
        (nn.Gate(), (8, 0.25, 4), 5),
        (nn.Serial(nn.Split(3), nn.Swap(), nn.Concatenate(3)), A, A[:, [1, 0, 2]]),
        (nn.Scan(RUNNING_SUM, axis=1), (A, jnp.zeros(2, int)), (A.cumsum(1), A.sum(1))),
        (nn.Scan(RUNNING_SUM, remat=True), (A, jnp.zeros(3, int)), (A.cumsum(0), A.sum(0))),
        (nn.Scan(TWICE, n_carry=0), A, 2 * A),
        (nn.Cond(POSITIVE, TWICE, NEGATE), (1, 5), 10),
        (nn.Cond(POSITIVE, nn.Swap()), (0, 5, 6), (5, 6)),
        (nn.Switch(TWICE, NEGATE, None), (1, 5), -5),
        (nn.BatchLeadingAxes(nn.Fn("Flip", lambda x: x[::-1]), 0), A, 5 - A),
        (
            nn.Bidirectional(nn.Fn("Sum", lambda x: x.cumsum(1))),
            A[:1],
            jnp.array([[0, 1, 3, 3, 3, 2]]),
        ),
        (nn.SerialWithSideOutputs([[nn.Dup(), TWICE]] * 2), 1, (4, 1, 2)),
        (nn.Remat(nn.Add()), (1, 2), 3),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, nn.Layer) else "",
)
def test_documented_behaviour(layer, x, expected):
    assert_close(layer(x), expected)


STACK_OPERATIONS = {
    nn.Dup: lambda a, *rest: (a, a, *rest),
    nn.Swap: lambda a, b, *rest: (b, a, *rest),
    nn.Drop: lambda a, *rest: rest,
    nn.SubtractTop: lambda a, b, *rest: (b - a, *rest),
}


@given(st.lists(st.sampled_from(list(STACK_OPERATIONS)), min_size=1, max_size=8), st.integers(0, 8))
def test_serial_is_a_stack_machine(classes, cut):
    layers = [cls() for cls in classes]
    net = nn.Serial(layers[:cut], *[nn.Serial(layers[cut:])] * bool(layers[cut:]))
    stack = inputs = tuple(10**i for i in range(net.n_in))
    for cls in classes:
        stack = STACK_OPERATIONS[cls](*stack)
    assert net(inputs if net.n_in > 1 else inputs[0]) == (stack if net.n_out != 1 else stack[0])


@pytest.mark.parametrize("size", [1, 3, 7, 9])
def test_chunk_changes_neither_values_nor_gradients(size):
    x, model = normal(0, 7, 3), nn.Remat(nn.Dense(2)).init(normal(0, 7, 3))
    chunked = model.replace(layer=nn.Chunk(nn.Dense(2), size))
    assert_close(
        *(jax.value_and_grad(lambda x, m=m: (m(x) ** 2).sum())(x) for m in (chunked, model))
    )


@pytest.mark.slow
@pytest.mark.parametrize("examples", [6, 8])
def test_each_chunk_draws_and_normalises_as_a_batch_of_its_own(examples):
    x, inner = normal(0, examples, 2), nn.Serial(nn.BatchNorm(0.5), nn.Dropout(0.5), Counter())
    model = nn.Serial(nn.Chunk(inner, 3), Noise()).init(x)

    def by_hand(scope, x):
        def step(scope, _, rows):
            return None, scope.run(inner, rows)

        y = nn.scan(scope, step, None, x[:6].reshape(2, 3, 2))[1].reshape(6, 2)
        return jnp.concatenate([y, scope.run(inner, x[6:])]) if examples > 6 else y

    def outcome(model):
        def total(model):
            y, model = model.apply(x, 0, training=True)
            return jnp.sin(y).sum(), (y, list(model.state.values()))

        gradient, results = jax.jit(jax.grad(total, has_aux=True, allow_int=True))(model)
        return list(gradient.weights.values()), results

    assert_close(outcome(model), outcome(nn.Serial(nn.transform(by_hand), Noise()).init(x)), 1e-4)


@pytest.mark.parametrize(
    ("fn", "size"),
    [
        (lambda x: jnp.where(x > 3, 1.0, 0.0), 2),
        (lambda x: x, 2),
        (lambda x: x.sum(-1).squeeze(), 1),
    ],
    ids=["weak", "tiny", "scalar"],
)
def test_chunk_hands_outputs_on_untouched(fn, size):
    x = np.float32([[1e-40], [1], [2], [4], [5]])
    chunked, whole = nn.Chunk(nn.Fn("f", fn), size)(x), fn(jnp.asarray(x))
    assert jax.typeof(chunked) == jax.typeof(whole) and chunked.tolist() == whole.tolist()


def test_chunk_refuses_a_layer_that_drops_examples():
    with pytest.raises(nn.LayerError, match="one row of each output"):
        nn.Chunk(nn.Fn("First", lambda x: x[:1]), 2)(jnp.ones(4))


def test_cache_runs_its_layer_once():
    model = nn.Cache(Counter()).init(A)
    first, model = model.apply(A)
    second, model = model.apply(A + 100)
    assert_close((first, second, model.state["layer/count"]), (A, A, 1))


def test_the_two_directions_have_their_own_weights():
    weights = nn.Bidirectional(nn.GRU(2)).init(normal(0, 2, 5, 3)).weights
    assert not np.allclose(weights["forwards/wx"], weights["backwards/wx"])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Select([3], n_in=2), "`n_in` must be at least 4"),
        (lambda: nn.Scan(TWICE), "`n_carry` is 1"),
        (lambda: nn.Cond(POSITIVE, nn.Add(), TWICE), "agree in"),
        (lambda: nn.Switch(), "`branches` must exist"),
        (lambda: nn.Chunk(TWICE, 0), "`chunk_size`"),
        (lambda: nn.SerialWithSideOutputs([TWICE], 2), "`n_side_outputs`"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()
