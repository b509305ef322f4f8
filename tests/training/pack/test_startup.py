"""What one more kind costs before training, and which kinds are worth packing."""

import functools

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import abreast as ab
from abreast import nn
from abreast.nn.layers._normalization import drop
from abreast.programs.passes import drawing_on_host
from abreast.searching.configs import create_members
from abreast.training.trace import Optimizer
from tests.fuzz.packs import poisoned
from tests.hardware import only_on_a_cpu
from tests.helpers import assert_close, compilations
from tests.training.loops import alone
from tests.training.problems import ADAM, DATA, fit, loss, network

X, KEYS = np.ones((1, 3), np.float32), jax.random.split(jax.random.key(1), 3)
STOP = {"callback": lambda epoch: epoch.stop()}


def plain(key, width):
    w, v = jax.random.split(key)
    drawn = jax.random.normal(w, (3, width)) / width, jax.random.uniform(v, (2 * width,))
    return {"w": drawn[0].T, "v": drawn[1].reshape(2, width), "key": v, "width": width}


MAKERS = {
    "plain": plain,
    "nnx": lambda key, width: nnx.Linear(3, width, use_bias=False, rngs=nnx.Rngs(key)),
    "linen": lambda key, width: linen.Dense(width, use_bias=False).init(key, X),
    "equinox": lambda key, width: eqx.nn.Linear(3, width, key=key),
    "haiku": lambda key, width: hk.transform(lambda x: hk.Linear(width, False)(x)).init(key, X),
}


def arrays_of(members):
    leaves = jax.tree.leaves(members)
    return [jax.random.key_data(x) if str(x.dtype).startswith("key") else x for x in leaves]


@pytest.mark.parametrize("name", MAKERS)
def test_the_members_of_a_new_width_compile_nothing_and_are_those_of_jax(name):
    def create(width, wrap=drawing_on_host):
        return ab.Members.create(wrap(lambda key: MAKERS[name](key, width)), KEYS)

    create(4)
    with compilations() as seen:
        members = create(37)
    assert not seen
    assert_close(arrays_of(members), arrays_of(create(37, lambda make: make)), 1e-6)


@pytest.mark.parametrize("make", [plain, lambda key, width: nn.Dense(width).init(X, key)])
def test_more_widths_in_a_search_compile_no_more_draws(make):
    def create(widths):
        create_members([functools.partial(make, width=width) for width in widths], KEYS, None)

    create([4, 5])
    with compilations() as seen:
        create([4, 41, 42])
    assert not seen


def test_what_the_host_cannot_draw_is_left_to_jax():
    def make(key):
        order, half = jax.random.permutation(key, 5), jax.random.normal(key, (4,), jnp.bfloat16)
        total = jax.new_ref(jnp.zeros(()))
        total[...] = jax.random.normal(key)
        return total[...], order, half, jax.nn.initializers.orthogonal()(key, (3, 3)), jnp.zeros(2)

    for keys in KEYS, jax.random.split(jax.random.key(0, impl="rbg"), 2):
        members = ab.Members.create(drawing_on_host(make), keys)
        assert_close(list(members), list(map(make, keys)), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "traces"),
    [
        (optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.05)), 2),
        # These branch on a size: one in optax's code, and one where no symbol would show it.
        (optax.adafactor(0.05, min_dim_size_to_factor=3), 5),
        (
            optax.adamw(
                0.05, mask=lambda w: jax.tree.map(lambda x: 6 in x.shape, w), weight_decay=9
            ),
            4,
        ),
    ],
)
def test_optaxs_own_code_is_traced_once_for_all_sizes(optimizer, traces, monkeypatch):
    calls, step = [], Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda *args: calls.append(1) or step(*args))
    nets = [network(seed, width) for seed, width in enumerate([2, 4, 6, 7])]
    with poisoned():
        run = fit(nets, loss, optimizer, DATA, epochs=2)
    assert len(calls) <= traces
    for index, net in enumerate(nets):
        assert_close(run.members[index], alone(net, index, loss, optimizer, 2)[0][-1], 1e-4)


@pytest.mark.slow
@only_on_a_cpu("padding this small is free on an accelerator")
def test_a_reshape_across_padding_is_priced():
    tokens = np.zeros((512, 32), np.int32)

    def programs(joining):
        nets = [nn.Serial(nn.Embedding(9, n), joining, nn.Dense(10)) for n in (28, 30, 32)]
        members = [net.init(tokens[:1]) for net in nets]
        run = fit(members, lambda m, x, key: m(x).mean(), ADAM, tokens, epochs=500, **STOP)
        return run.plan.programs

    assert (programs(nn.Relu()), programs(nn.Flatten())) == (1, 3)


@pytest.mark.slow
@only_on_a_cpu("padding this small is free on an accelerator")
def test_size_classes_follow_the_epochs_that_halving_leaves():
    def programs(halving):
        configs = [{"width": width} for width in (5, 6, 7, 8, 3000)]
        settings = {"epochs": 2000, "validation": DATA, "halving": halving, "progress": False}
        found = ab.search(
            lambda key, width: network(0, width), loss, ADAM, DATA, configs, **settings, **STOP
        )
        return found.run.plan.programs

    assert (programs(None), programs(50)) == (2, 1)


@pytest.mark.parametrize("rate", [1e-9, 0.1, 0.5, 0.999])
def test_dropout_keeps_what_bernoulli_draws(rate):
    x, key = jnp.ones((300, 40)), jax.random.key(3)
    expected = jnp.where(jax.random.bernoulli(key, 1 - rate, (300, 1)), x / (1 - rate), 0)
    assert_close(drop(key, rate, x, (300, 1)), expected, 0)
