"""Lowering for CUDA and TPU, which needs neither, and shows faults of tracing and batching."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import abreast as ab
from abreast import nn
from abreast.mapping import BlockCall, _block_map
from tests.hardware import GPU, TPU, only_on_a_cpu, pretending
from tests.helpers import assert_close, keys, loop, normal
from tests.models.tiny_models import tiny

CARDS = {"cuda": {**GPU, "capability": 8.0}, "tpu": TPU}
MASK = np.arange(6) < np.array([[6], [3]])
CPU_MARK = "inlineable"  # on the calls that keep the CPU's compiler from fusing
WITH_CUDNN = mock.patch.object(cudnn, "check_cudnn_version", lambda: 91200)
pytestmark = only_on_a_cpu("there it all really runs")


@pytest.fixture(
    params=[("cuda", "float32"), ("cuda", "bfloat16"), ("tpu", "bfloat16")], ids=" ".join
)
def target(request):
    return request.param


@pytest.fixture
def platform(target):
    """Plans are made for that platform, and JAX takes cuDNN to be installed."""
    with pretending(**CARDS[target[0]]), WITH_CUDNN:
        yield target[0]


@pytest.fixture
def dtype(target):
    return jnp.dtype(target[1])


def text_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, tree)


def assert_lowers(platform, fn, weights):
    """The call, its gradient and its forward derivative, with nothing of the CPU's in them."""

    def total(weights):
        return fn(weights).astype(jnp.float32).sum()

    for transformed in (fn, jax.grad(total), lambda w: jax.jvp(fn, (w,), (w,))):
        text = text_for(platform, transformed, weights)
        assert "stablehlo.dot_general" in text or "stablehlo.convolution" in text or "fmha" in text
        assert CPU_MARK not in text


def test_what_is_planned_for_a_cpu_has_the_mark_that_the_others_must_lack():
    def draws(keys):
        return ab.map(lambda key: jax.random.normal(key, (64,)), keys, strategy="vmap")

    assert CPU_MARK in text_for("cpu", draws, keys(5))


@pytest.mark.parametrize("options", [{}, {"chunk": 2}, {"strategy": "loop"}])
def test_maps_of_convnets_with_dropout(platform, dtype, options):
    x, net = normal(0, 2, 6, 6, 3), nn.Serial(nn.Conv(4, (3, 3)), nn.Dropout(0.5), nn.Dense(2))
    members = cast(ab.Members.create(lambda key: net.init(x, key), keys(5)), dtype)

    def outputs(members):
        return ab.map(
            lambda m, k: m.apply(x.astype(dtype), k, True)[0], members, keys(5), **options
        )

    assert_lowers(platform, outputs, members)


def test_packs(platform, dtype):
    x = normal(0, 2, 3).astype(dtype)
    nets = [nn.Serial(nn.Dense(n), nn.Relu(), nn.LayerNorm(), nn.Dense(2)) for n in (3, 5, 8)]
    members = cast(ab.Members([net.init(x) for net in nets]), dtype)
    assert ab.explain(lambda members: members(x), members)[0].programs == 1
    assert_lowers(platform, lambda members: members(x), members)


def test_routing(platform, dtype):
    experts, x = cast((ab.Members.from_stacked(normal(0, 4, 3, 3)), normal(1, 9, 3)), dtype)
    assert_lowers(platform, lambda e: ab.route(e, np.arange(9) % 4, x, fn=jnp.dot), experts)


@pytest.mark.slow
@pytest.mark.parametrize("widths", [(4, 4), (3, 5)])
def test_the_step_of_a_fit(platform, dtype, widths):
    x, texts = normal(0, 10, 3).astype(dtype), []
    nets = [nn.Serial(nn.Dense(n), nn.Dropout(0.1), nn.Dense(1)).init(x, n) for n in widths]

    def loss(model, x, key):
        return (model.apply(x, key, training=True)[0] ** 2).mean()

    def lower_instead(program, arrays=None):
        traced = program._run.trace(program._closed_over, *program._types)
        texts.append(traced.lower(lowering_platforms=(platform,)).as_text())
        if "stablehlo.dot_general" in texts[-1]:
            raise InterruptedError  # or the call would compile the step for the CPU

    # Compiler options are not part of the text, so they are checked where they are made.
    with (
        mock.patch.object(BlockCall, "compile", lower_instead),
        mock.patch.object(_block_map, "_cpu_options", return_value=()) as cpu_options,
        pytest.raises(InterruptedError),
    ):
        ab.fit(cast(nets, dtype), loss, optax.adam(0.1), x, epochs=1, batch_size=4)
    assert len({text for text in texts if "stablehlo.dot_general" in text}) == 1
    assert not any(CPU_MARK in text for text in texts) and not cpu_options.called


@pytest.mark.parametrize(("tokens", "masked"), [(5, False), (5, True), (6, True)])
def test_attention_in_a_map(platform, dtype, tokens, masked):
    x = normal(0, 2, tokens, 16).astype(dtype)
    inputs = (x, MASK[:, :tokens]) if masked else x
    layer = nn.Attention(16, 2, causal=True, masked=masked, num_kv_heads=1)
    members = cast(ab.Members.create(lambda key: layer.init(inputs, key), keys(3)), dtype)
    assert_lowers(platform, lambda members: members(inputs), members)
    suits = platform == "cuda" and dtype == jnp.bfloat16 and not (masked and tokens % 2)
    assert ("cudnn$fmha" in text_for(platform, lambda m: m(inputs), members)) == suits


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama3"])
def test_adapters_of_one_backbone(platform, dtype, name):
    inputs = np.zeros((2, 6), np.int32), MASK
    base = cast(tiny(name), dtype)
    adapters = [nn.add_lora(base, 2, lambda path: path.endswith("query"), rng=i) for i in range(3)]
    members = ab.Members(adapters, shared=lambda path: "lora" not in path)
    plan = ab.explain(lambda members: members(inputs), members)[-1]
    assert plan.reason == "predicted fastest: one step"
    assert_lowers(platform, lambda members: members(inputs), members)
    assert "dot_general" in text_for(platform, lambda m: nn.mix_lora(m, [2, 0], inputs), members)


def test_cudnn_is_left_alone_on_an_old_card_or_where_it_is_missing():
    x = normal(0, 2, 6, 16).astype(jnp.bfloat16)
    model = cast(nn.Attention(16, 2).init(x), jnp.bfloat16)
    for capability in (7.5, 8.0):
        with pretending(**GPU, capability=capability):
            assert "cudnn" not in text_for("cuda", functools.partial(model), x)


@pytest.mark.parametrize(("members", "tokens"), [(2**16, 2), (2, 1)])
def test_nor_is_it_given_shapes_that_it_fails_on(members, tokens):
    x = jax.ShapeDtypeStruct((members, 1, tokens, 16), jnp.bfloat16)
    model = cast(nn.Attention(16, 2).init(normal(0, 1, 2, 16)), jnp.bfloat16)
    with pretending(**CARDS["cuda"]), WITH_CUDNN:
        assert "cudnn" not in text_for("cuda", jax.vmap(model), x)


def test_the_cudnn_primitive_means_what_our_own_form_does():
    x, context = cast((normal(0, 3, 2, 4, 16), normal(1, 2, 6, 16)), jnp.float16)
    model = cast(nn.Attention(16, 2, cross=True, masked=True).init((x[0], context, MASK)), x.dtype)

    def results(mapper):
        def attended(x):
            return mapper(lambda x: model((x, context, MASK)), x)

        gradient = jax.grad(lambda x: attended(x).astype(float).sum())
        return jax.jit(lambda x: (attended(x), jax.jvp(attended, (x,), (x,)), gradient(x)))(x)

    with pretending(**CARDS["cuda"]), WITH_CUDNN:
        assert "abreast_attention" in str(jax.make_jaxpr(model)((x[0], context, MASK)))
        ours = results(ab.map)
    assert_close(ours, results(loop), 5e-3)
