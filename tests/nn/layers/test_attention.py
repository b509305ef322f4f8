import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import abreast as ab
from abreast import nn
from abreast.nn.layers import token_positions
from abreast.nn.layers._attend import Attend
from abreast.nn.layers._cudnn import attend_fused
from tests.helpers import assert_close, compilations, devices, few_examples, normal, scratch


def one_head(q, k, v, allowed):
    weights = jax.nn.softmax(q @ k.T / np.sqrt(q.shape[-1]), where=allowed)
    return weights @ v


@contextlib.contextmanager
def head_by_head():
    """Has a layer with a budget run as it does on inputs that are too large to project whole."""
    with mock.patch.object(nn.Attention, "_bytes_if_whole", return_value=np.inf):
        yield


def turned(x, rotary):
    """As complex numbers, whose real parts are the first half of the features."""
    if rotary is None:
        return x
    half = x.shape[1] // 2
    speeds = np.array(rotary) if np.ndim(rotary) else 1 / rotary ** (np.arange(half) / half)
    z = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * np.outer(np.arange(len(x)), speeds))
    return jnp.concatenate([z.real, z.imag], -1)


def oracle(weights, x, context, allowed, heads, groups, rotary):
    def project(name, source):
        return source @ weights[f"{name}/w"] + weights[f"{name}_bias"]

    def example(x, context, allowed):
        qs = jnp.split(project("query", x), heads, -1)
        ks, vs = (jnp.split(project(name, context), groups, -1) for name in ("key", "value"))
        qs, ks = ([turned(a, rotary) for a in arrays] for arrays in (qs, ks))
        group = [h * groups // heads for h in range(heads)]
        ys = [one_head(q, ks[g], vs[g], allowed) for q, g in zip(qs, group, strict=True)]
        return project("output", jnp.concatenate(ys, -1))

    return jax.vmap(example)(x, context, allowed)


@pytest.mark.slow
@few_examples
@given(
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 2, 3]),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
    st.sampled_from([None, 7.0, [0.9, 0.2]]),
)
@example(True, True, 2, 2, True, 7.0)
@example(True, False, 3, 1, False, [0.9, 0.2])
@head_by_head()
def test_equals_a_loop_over_heads(causal, cross, mask_rank, groups, budgeted, rotary):
    x, context = normal(0, 2, 5, 6), normal(1, 2, 7, 3)
    keys = 7 if cross else 5
    mask = normal(2, *(2, 5, keys)[:: 4 - mask_rank if mask_rank else 1]) > 0
    allowed = jnp.broadcast_to(mask.reshape(2, -1, keys), (2, 5, keys)) | (mask_rank == 0)
    allowed = jnp.tril(allowed) if causal else allowed
    settings = {"causal": causal, "cross": cross, "masked": bool(mask_rank), "use_bias": True}
    settings |= {"rotary": rotary, "head_size": 4}
    layer = nn.Attention(8, 4, num_kv_heads=groups, memory="1MB" if budgeted else None, **settings)

    def packed(x):
        return (x, *[context] * cross, *[mask] * bool(mask_rank)) if layer.n_in > 1 else x

    shapes = ab.fast_eval_shape(layer.init, packed(x)).weights
    weights = {path: normal(i, *w.shape) / 2 for i, (path, w) in enumerate(shapes.items())}
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda *args, f=f: jnp.sin(f(*args)).sum(), (0, 1)))(weights, x)
        for f in (
            lambda w, x: layer.pure_fn(packed(x), w, {})[0],
            lambda w, x: oracle(w, x, context if cross else x, allowed, 4, groups, rotary),
        )
    )
    assert_close(ours, theirs, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        nn.Attention(1, 1, masked=True),
        nn.Attention(1, 1, masked=True, memory="1MB"),
        nn.MultiHead(nn.AttentionHead(1, masked=True), 1),
    ],
)
def test_a_query_that_sees_no_key_gives_zeros(layer):
    x, mask = jnp.array([[[10.0], [30.0]]]), jnp.array([[[True, False], [False, False]]])
    model = jax.tree.map(jnp.ones_like, layer.init((x, mask)))
    with head_by_head():
        assert model((x, mask)).ravel().tolist() == [10, 0]
        gradients = jax.grad(lambda model, x: model((x, mask)).sum(), (0, 1))(model, x)
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients))


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, jax.random.key(0)])
def test_the_size_of_the_blocks_changes_nothing(key):
    args, mask = (normal(0, 2, 7, 3), normal(1, 3, 7), normal(2, 3, 7)), normal(3, 7, 7) > -1

    def evaluate(most):
        y, pull_back = jax.vjp(lambda *a: Attend(True, 0.5, most)(*a, mask, key), *args)
        return y, pull_back(y)

    assert_close(jax.jit(lambda: evaluate(21))(), jax.jit(lambda: evaluate(1000))())


@pytest.mark.slow
@pytest.mark.parametrize("most_scores", [10, 1000])
def test_forward_mode_and_second_derivatives(most_scores):
    qkv, mask = normal(0, 3, 5, 2), normal(1, 5, 5) > 0
    mask = mask.at[0].set(False)

    def derivatives(attend):
        def total(qkv):
            return jnp.sin(attend(*qkv)).sum()

        twice_backwards = jax.grad(lambda qkv: jnp.vdot(jax.grad(total)(qkv), qkv))
        return jax.jacfwd(total)(qkv), jax.hessian(total)(qkv), twice_backwards(qkv)

    attend = Attend(False, 0.0, most_scores)
    ours = jax.jit(lambda: derivatives(lambda q, k, v: attend(q[None], k.T, v.T, mask, None)[0]))()
    sees_any = mask.any(-1, keepdims=True)
    theirs = jax.jit(lambda: derivatives(lambda *a: one_head(*a, mask | ~sees_any) * sees_any))()
    assert_close(ours, theirs, 1e-4)


@head_by_head()
def test_a_second_call_outside_jit_compiles_nothing():
    x = normal(0, 2, 5, 4)
    model = nn.Attention(4, 2).init(x)
    model(x)
    with compilations() as seen:
        model(x)
    assert not seen


@pytest.mark.slow
@head_by_head()
def test_dropout_is_unbiased_and_the_same_under_a_budget():
    x = normal(0, 1, 4, 4)
    model = nn.Attention(4, 2, dropout=0.5).init(x)
    many = model.apply(x.repeat(4000, 0), 0, training=True)[0]
    assert many.std(0).min() > 0.01
    assert (abs(many.mean(0) - model(x)[0]) < 5 * many.std(0) / np.sqrt(4000)).all()
    budgeted = model.replace(layer=nn.Attention(4, 2, dropout=0.5, memory="1MB"))
    assert_close(budgeted.apply(x, 0, training=True)[0], model.apply(x, 0, training=True)[0])


def test_the_fused_call_masks_as_the_layer_does():
    (q, k, v), mask = normal(0, 3, 1, 5, 1, 4), jnp.array([[False, False, True, True, False]])
    expected = one_head(q[0, :, 0], k[0, :, 0], v[0, :, 0], jnp.tril(mask.repeat(5, 0)))
    assert_close(attend_fused(q, k, v, mask, causal=True, kernel="xla")[0, :, 0], expected)


@pytest.mark.slow
def test_memory_is_linear_in_length_and_within_the_budget():
    def size(tokens, memory=None):
        x = jax.ShapeDtypeStruct((1, tokens, 64), jnp.float32)
        model = ab.fast_eval_shape(nn.Attention(64, 2, causal=True, memory=memory).init, x)
        return scratch(jax.grad(lambda model, x: model(x).sum()), model, x)

    assert size(16384) < 4 * size(4096)
    assert size(4096, "16MiB") <= 16 * 2**20


@pytest.mark.slow
def test_a_budget_holds_with_a_mask_of_integers_that_is_larger_than_it():
    x, mask = jax.ShapeDtypeStruct((2, 1024, 8), "f4"), jax.ShapeDtypeStruct((2, 1024, 1024), "i4")
    model = ab.fast_eval_shape(nn.Attention(8, 2, masked=True, memory="2MiB").init, (x, mask))
    gradient = jax.grad(lambda model, x, mask: model((x, mask)).sum())
    assert scratch(gradient, model, x, mask) <= 2 * 2**20


@settings(max_examples=20)
@given(st.lists(st.integers(0, 3), min_size=6, max_size=6))
def test_each_document_counts_its_own_tokens(row):
    expected = [row[:i].count(number) for i, number in enumerate(row)] if max(row) > 1 else range(6)
    assert jax.jit(token_positions, static_argnums=0)(6, np.array(row)).tolist() == list(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("causal", "memory"), [(False, None), (True, "1MB")])
@head_by_head()
def test_documents_in_one_row_attend_as_if_alone(causal, memory):
    x, mask = normal(0, 2, 6, 4), np.array([[1, 1, 1, 2, 2, 0], [0, 7, 3, 7, 3, 3]])
    settings = {"causal": causal, "rotary": 7.0, "use_bias": True, "memory": memory}
    model = nn.Attention(4, 2, masked=True, **settings).init((x, mask))
    y = model((x, mask))
    for row, number in (0, 1), (0, 2), (1, 7), (1, 3):
        own = mask[row] == number
        alone, allowed = x[row, own][None], np.ones((1, own.sum(), own.sum()), bool)
        allowed = np.tril(allowed) if causal else allowed
        assert_close(y[row, own], oracle(model.weights, alone, alone, allowed, 2, 2, 7.0)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("cross", "shape"), [(False, (2, 5)), (True, (2, 5)), (False, (2, 5, 5))])
def test_integers_that_number_no_documents_are_read_as_booleans(cross, shape):
    x, most = normal(0, 2, 5, 4), 1 if shape == (2, 5) and not cross else 3
    mask = np.random.default_rng(0).integers(0, most + 1, shape)
    inputs = (x, -x) if cross else (x,)
    model = nn.Attention(4, 2, masked=True, cross=cross, rotary=7.0).init((*inputs, mask))
    assert_close(model((*inputs, mask)), model((*inputs, mask > 0)), 0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 5)])
def test_examples_that_are_split_over_an_explicit_axis(shape):
    inputs = normal(0, 2, 5, 4), np.random.default_rng(0).integers(0, 3, shape)
    model = nn.Attention(4, 2, masked=True, rotary=7.0).init(inputs)
    mesh = jax.sharding.Mesh(devices(2), "batch", axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        y = jax.jit(model.__call__)(jax.device_put(inputs, jax.P("batch")))
    assert_close(y, model(inputs))


def test_the_fused_call_keeps_documents_apart():
    (q, k, v), mask = normal(0, 3, 1, 4, 1, 4), jnp.array([[1, 1, 2, 2]])
    expected = one_head(q[0, :, 0], k[0, :, 0], v[0, :, 0], mask == mask.T)
    assert_close(attend_fused(q, k, v, mask, causal=False, kernel="xla")[0, :, 0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_a_budget_changes_no_dropout_with_another_generator(impl):
    def outputs(memory, seed):
        model = nn.Attention(4, 2, dropout=0.5, memory=memory).init(x)
        return model.apply(x, jax.random.key(seed, impl=impl), training=True)[0]

    x = normal(0, 2, 48, 4)
    assert_close(outputs("64KiB", 0), outputs(None, 0))
    assert not np.allclose(outputs(None, 1), outputs(None, 0), atol=1e-2)


def test_bad_input():
    x = normal(0, 2, 5, 4)
    with pytest.raises(nn.LayerError, match=r"shape \(2, 5\) or \(2, 5, 5\)"):
        nn.Attention(4, 2, masked=True).init((x, jnp.ones(5, bool)))
    with pytest.raises(nn.LayerError, match="set `cross` or `masked`"):
        nn.Attention(4, 2).init((x, x))
    with pytest.raises(ValueError, match="must divide `num_heads`"):
        nn.Attention(4, 4, num_kv_heads=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("examples", "tokens", "width"), [(1, 1024, 16), (64, 8, 64), (2, 256, 128)]
)
def test_the_smallest_budget_under_which_it_projects_whole_holds(examples, tokens, width):
    x, budget = jnp.ones((examples, tokens, width)), examples * tokens * 7 * width * 48
    layer = nn.Attention(width, 4, causal=True, rotary=1e4, dropout=0.1, memory=budget)
    assert layer._bytes_if_whole(x, x) == budget
    gradient = jax.grad(lambda model, x: jnp.sin(model.apply(x, 0, True)[0]).sum(), (0, 1))
    assert scratch(gradient, layer.init(x), x) <= budget


def test_a_budget_counts_the_copies_of_narrow_weights():
    x = jnp.ones((1, 16, 1024))
    for dtype, fits in (jnp.float32, True), (jnp.bfloat16, False):
        assert (nn.Attention(1024, 16, weight_dtype=dtype)._bytes_if_whole(x, x) <= 6 << 20) == fits


@pytest.mark.parametrize(
    ("head_size", "rotary", "message"),
    [(3, 1e4, "must be even"), (4, True, "positive base"), (4, 0, "base"), (4, [1.0], "2 freq")],
)
def test_bad_rotary_settings(head_size, rotary, message):
    with pytest.raises(ValueError, match=message):
        nn.Attention(8, 2, head_size=head_size, rotary=rotary)
