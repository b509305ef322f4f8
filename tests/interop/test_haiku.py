import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import abreast as ab
from abreast.interop import haiku as many
from tests.helpers import assert_close, equations, normal

KEY, X = jax.random.key(0), normal(0, 4, 5, 3)


class Block(hk.Module):
    def __call__(self, x, rate=0.3):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(3)(x), is_training=True)
        return hk.dropout(hk.next_rng_key(), rate, x)


def loop(modules, xs, **kwargs):
    return jnp.stack([module(x, **kwargs) for module, x in zip(modules, xs, strict=True)])


class Core(hk.RNNCore):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def __call__(self, x, state):
        return self.run(x), state

    def initial_state(self, batch_size):
        return ()


CONTEXTS = {
    "alone": lambda run, x: run(x),
    "scan": lambda run, x: hk.scan(lambda c, _: (run(c), 0), x, None, length=3)[0],
    "dynamic_unroll": lambda run, x: hk.dynamic_unroll(Core(run), jnp.stack([x, -x]), ())[0],
    "vmap": lambda run, x: hk.vmap(run, split_rng=not hk.running_init())(jnp.stack([x, -x])),
}


@pytest.mark.slow
@pytest.mark.parametrize("context", ["alone", "dynamic_unroll", "vmap"])  # the second is a scan
def test_map_equals_the_loop_in_parameters_state_draws_and_gradients(context):
    def evaluate(mapper):
        def forward(x):
            make = Block if context != "vmap" else lambda: hk.nets.MLP([2, 3])
            modules = [make(), hk.Linear(3), make(), make()]
            y = CONTEXTS[context](lambda x: mapper(modules, x), x)
            return jnp.sin(y).sum() + jax.random.normal(hk.next_rng_key())

        init, apply = hk.transform_with_state(forward)
        params, state = init(KEY, X)
        return params, jax.jit(jax.value_and_grad(apply, has_aux=True))(params, state, KEY, X)

    with jax.checking_leaks():
        ours = evaluate(many.map)
    assert_close(ours, evaluate(loop), 1e-4)


def test_like_modules_run_as_one_product():
    net = hk.transform(lambda x: many.map([hk.Linear(64) for _ in range(8)], x))
    x = jnp.ones((8, 10, 128))
    params = net.init(KEY, x)
    assert net.apply(params, None, x).shape == (8, 10, 64) and "linear_7" in params
    eqns = equations(lambda params: net.apply(params, None, x), params)
    assert sum(eqn.primitive.name == "dot_general" for eqn in eqns) == 1


@pytest.mark.slow
def test_map_explains_what_it_cannot_do():
    def forward(x):
        block = Block()
        return many.map([lambda x: block(x), lambda x: block(x)], x, in_axes=None)

    net = hk.transform_with_state(forward)
    with pytest.raises(ValueError, match="which module 0 changes"):
        net.apply(*net.init(KEY, X), KEY, X)
    with pytest.raises(ValueError, match=r"args\[0\] is float32\[4, 5, 3\], but needs 2 slices"):
        hk.transform(lambda: many.map([hk.Linear(1), hk.Linear(1)], X)).init(KEY)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["alone", "scan"])
def test_ensemble_equals_the_loop_after_conversion(context):
    def net(build):
        def forward(x, rate):
            run, head = build(), hk.Linear(1)
            return head(CONTEXTS[context](lambda x: run(x, rate=rate), x))

        return hk.transform_with_state(forward)

    def separate():
        modules = [Block() for _ in range(4)]
        return lambda x, rate: loop(modules, x, rate=rate)

    ours, theirs = net(lambda: many.ensemble(Block, 4)), net(separate)
    names = ["block", "block_1", "block_2", "block_3"]
    stacked = ours.init(KEY, X, 0.0)
    assert len(np.unique(stacked[0]["ensemble/members/block/linear"]["w"][:, 0, 0])) == 4
    apart = tuple(many.unstack_params(tree, names) for tree in stacked)
    assert jax.tree.map(jnp.shape, apart) == jax.tree.map(jnp.shape, theirs.init(KEY, X, 0.0))
    assert not any(
        values[name].any() for values in apart[1].values() for name in ("counter", "hidden")
    )
    assert_close(tuple(many.stack_params(tree, names) for tree in apart), stacked)
    y, state = ours.apply(*stacked, KEY, X, 0.0)
    assert_close((y, many.unstack_params(state, names)), theirs.apply(*apart, KEY, X, 0.0), 1e-4)


def test_ensemble_is_flat_and_draws_for_each_member():
    def net(n):
        def make():
            return lambda x: hk.dropout(hk.next_rng_key(), 0.5, x)

        return hk.transform(lambda: many.ensemble(make, n, in_axes=None)(jnp.ones(64)))

    assert len(np.unique(net(3).apply({}, KEY), axis=0)) == 3
    assert len(equations(net(16).apply, {}, KEY)) == len(equations(net(64).apply, {}, KEY))


def test_fast_eval_shape_runs_no_initializer_and_touches_nothing():
    def refuse(shape, dtype):
        raise AssertionError

    outside = hk.transform(lambda x: hk.Linear(7, w_init=refuse)(x))
    assert many.fast_eval_shape(outside.init, KEY, X)["linear"]["w"].shape == (3, 7)
    init = jax.jit(hk.transform(lambda x: hk.Linear(7)(x)).init)
    many.fast_eval_shape(init, KEY, X)
    assert init(KEY, X)["linear"]["w"].any()

    def forward(peek):
        block = Block()
        if peek:
            assert many.fast_eval_shape(block, X).shape == X.shape
        return block(X)

    net = hk.transform_with_state(forward)
    arrays = net.init(KEY, False)
    assert_close(net.init(KEY, True), arrays)
    assert_close(net.apply(*arrays, KEY, True), net.apply(*arrays, KEY, False))
    assert ab.interop.haiku is many


def test_a_layer_inside_a_plain_map_is_shared_as_under_jax_vmap():
    def results(vmap):
        def forward(x):
            x = vmap(vmap(lambda row: hk.nets.MLP([2, 3])(row)))(x)
            return many.ensemble(lambda: vmap(hk.Linear(2)), 4)(hk.Linear(3)(x))

        net = hk.transform(forward)
        params = jax.jit(net.init)(KEY, X)
        return params, net.apply(params, KEY, X)

    assert_close(results(ab.vmap), results(jax.vmap))


def test_members_points_to_the_adapter():
    net = hk.transform(lambda x: ab.Members([hk.Linear(2), hk.Linear(2)])(x))
    with pytest.raises(TypeError, match=r"items\[0\].*abreast\.interop\.haiku"):
        net.init(KEY, X)


@pytest.mark.parametrize(
    ("options", "arrange"),
    [
        ({"out_axes": -1, "chunk": 3}, lambda y: jnp.moveaxis(y, 0, -1)),
        ({"out_axes": "mean", "memory": "1MiB"}, lambda y: y.mean(0)),
    ],
)
@pytest.mark.parametrize(
    "run",
    [
        lambda x, **options: many.map([hk.Sequential([hk.Linear(2)]) for _ in x], x, **options),
        lambda x, **options: many.ensemble(lambda: hk.Linear(2), 4, **options)(x),
    ],
)
def test_options_are_those_of_a_map(run, options, arrange):
    def forward(x):
        at_init.append(run(x, **options))
        return at_init[-1]

    at_init, plain, net = [], hk.transform(run), hk.transform(forward)
    params = net.init(KEY, X)
    expected = arrange(plain.apply(params, KEY, X))
    assert_close((at_init[0], net.apply(params, KEY, X)), (expected, expected))
    plan = ab.explain(net.apply, params, KEY, X)[-1]
    assert plan.chunk == 3 if "chunk" in options else "budget" in plan.reason


def test_a_module_that_takes_a_memory_gets_it():
    net = hk.transform(lambda x: many.map([lambda x, memory: x + memory for _ in x], x, memory=2))
    assert_close(net.apply({}, None, X), X + 2)


def test_an_ensemble_of_cores_unrolls_as_each_core_does():
    class Learned(hk.GRU):
        def initial_state(self, batch_size):
            start = hk.get_parameter("start", (2,), init=hk.initializers.RandomNormal())
            return jnp.tile(start, (batch_size, 1))

    def unrolled(make):
        def forward(xs):
            core = make()
            return hk.dynamic_unroll(core, xs, core.initial_state(5))[0]

        return hk.transform(forward)

    together = unrolled(lambda: many.ensemble(lambda: Learned(2), 3, in_axes=(None, 0)))
    params = together.init(KEY, X)
    alone = [{"learned": p} for p in ab.unstack(params["ensemble/members/learned"])]
    expected = [unrolled(lambda: Learned(2)).apply(p, None, X) for p in alone]
    assert_close(together.apply(params, None, X), jnp.stack(expected, 1))
