import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import abreast as ab
from tests.helpers import assert_close, few_examples, normal, scratch

BOTH, BATCH, HEAD, NEITHER = (True, True), (True, False), (False, True), (False, False)


def double_loop(fun, args, in_flags, out_flags, examples, heads):
    def one(b, h):
        picks = [((b,) * fb + (h,) * fh) for fb, fh in in_flags]
        return fun(*(x[pick] for x, pick in zip(args, picks, strict=True)))

    table = [[one(b, h) for h in range(heads)] for b in range(examples)]
    results = []
    for i, (has_batch, has_head) in enumerate(out_flags):
        full = jnp.array([[cell[i] for cell in row] for row in table])
        results.append(full.sum((0,) * (not has_batch) + (1,) * (not has_head)))
    return tuple(results)


def mixing(*args):
    product = jnp.prod(jnp.sin(jnp.stack(args)), 0)
    return product, jnp.outer(product, args[0])


@pytest.mark.slow
@few_examples
@given(
    st.lists(st.sampled_from([BOTH, BATCH, HEAD, NEITHER]), max_size=2),
    st.tuples(*[st.sampled_from([BOTH, BATCH, HEAD])] * 2),
    st.tuples(st.integers(1, 3), st.integers(1, 4)),
    st.none() | st.integers(1, 13),
    st.booleans(),
)
@example([BOTH, NEITHER], (BATCH, HEAD), (3, 4), 5, False)
def test_equals_a_double_loop(more_flags, out_flags, sizes, parallel, use_python_loop):
    in_flags = [BATCH, HEAD, *more_flags]
    args = [normal(i, *np.compress(flags, sizes), 2) for i, flags in enumerate(in_flags)]
    settings = (
        *zip(*in_flags, strict=True),
        *zip(*out_flags, strict=True),
        parallel,
        use_python_loop,
    )

    def with_gradients(fn):
        outputs, pull_back = jax.vjp(fn, *args)
        return outputs, pull_back(jax.tree.map(jnp.cos, outputs))

    expected = with_gradients(lambda *a: double_loop(mixing, a, in_flags, out_flags, *sizes))
    assert_close(with_gradients(ab.chunked_multihead_map(mixing, *settings)), expected, 1e-4)
    cotangent = jax.tree.map(jnp.cos, expected[0])
    assert_close(ab.chunked_multihead_map(mixing, *settings, cotangent)(*args), expected, 1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("parallel", [2, 7])
def test_second_derivatives(parallel):
    flags = (True, False), (False, True), (True, False), (False, True)
    with jax.enable_x64():
        args = np.asarray(normal(0, 3, 2), float), np.asarray(normal(1, 3, 2), float)
        mapped = jax.jit(ab.chunked_multihead_map(mixing, *flags, parallel))
        jax.test_util.check_grads(mapped, args, order=2)


def test_prefixes_static_values_and_one_forward_evaluation():
    calls = []

    def fun(x, head, mode):
        jax.debug.callback(lambda x: calls.append(1), x)
        assert mode == "scale"
        return {"y": x * head["w"][head["i"]], "i": head["i"]}

    x, head = jnp.array([1.0, 2.0]), {"w": jnp.arange(6.0).reshape(3, 2), "i": jnp.array([0, 1, 1])}
    flags = (True, False, False), (False, True, False), True, {"y": False, "i": True}
    mapped = ab.chunked_multihead_map(fun, *flags, 1, grad={"y": jnp.ones(2), "i": None})
    outputs, gradients = mapped(x, head, "scale")
    jax.effects_barrier()
    assert len(calls) == 6
    assert_close(outputs, {"y": 8 * x, "i": jnp.array([[0, 1, 1]] * 2)})
    w = jnp.array([[3, 0], [0, 3], [0, 3]])
    assert_close(gradients, (jnp.array([8, 8]), {"w": w, "i": None}, None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("examples", "dtype"), [(2, "float32"), (400, "float32"), (40, "bfloat16")]
)
def test_a_budget_holds_for_any_number_of_examples(examples, dtype):
    def attend(x, w):
        return jax.nn.softmax(x @ w @ x.T) @ x

    def run(x, w, cotangent):
        mapped = ab.chunked_multihead_map(attend, BATCH, HEAD, True, False, memory="3MiB")
        y, pull_back = jax.vjp(mapped, x, w)
        return y, pull_back(cotangent)

    x, w = jax.ShapeDtypeStruct((examples, 256, 16), dtype), jnp.ones((6, 16, 16), dtype)
    assert scratch(run, x, w, x) <= 3 * 2**20


X, W = jnp.ones((2, 3)), jnp.ones((4, 3))


@pytest.mark.parametrize(
    ("settings", "args", "message"),
    [
        (((True,), HEAD, True, True), (X, W), "`in_has_batch_dim` must be a pytree prefix"),
        ((BATCH, HEAD, BOTH, True), (X, W), "`out_has_batch_dim` must be a pytree prefix"),
        (((1, 0), HEAD, True, True), (X, W), r"in_has_batch_dim\[0\] must be True or False"),
        ((True, HEAD, True, True), (X, W), r"args\[1\] has a batch axis of 4, but args\[0\] has 2"),
        ((BATCH, True, True, True), (X, W), r"args\[1\] has a head axis of 4, but args\[0\] has 3"),
        ((BATCH, False, True, True), (X, W), "No argument has a head axis"),
        ((BATCH, HEAD, False, False), (X, W), "result has neither"),
        ((BATCH, HEAD, True, True), (X, 2.0), "Python value 2.0"),
        ((BATCH, True, True, True), (X[0], W), "too few axes"),
        ((BATCH, HEAD, True, True, 0), (X, W), "`num_parallel_heads` must be at least 1"),
        ((BATCH, HEAD, True, True, 1, False, X), (X, W), r"shape \(2, 3\).*shape \(2, 4\)"),
    ],
)
def test_bad_input(settings, args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ab.chunked_multihead_map(jnp.dot, *settings)(*args)
