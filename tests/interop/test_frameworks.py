"""Each framework's members end where that framework's own training loop ends."""

import subprocess
import sys

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import abreast as ab
from tests.helpers import assert_close, keys, loop, normal

X, RATES, EPOCHS = normal(0, 16, 3), [0.01, 0.03, 0.1, 0.3], 3


def optimizer(learning_rate):
    decay = optax.add_decayed_weights(0.1)
    return optax.chain(optax.clip_by_global_norm(0.5), decay, optax.sgd(learning_rate, 0.9))


def error(y):
    return jnp.mean((y - X[:, :2]) ** 2)


class NnxNet(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.first, self.again = nnx.Linear(3, 3, rngs=rngs), nnx.Linear(3, 3, rngs=rngs)
        self.again.kernel = self.first.kernel
        self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return self.again(self.dropout(self.norm(self.first(x))))[..., :2]


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Dense(4)(x))
        return linen.Dense(2)(linen.Dropout(0.2, deterministic=False)(x))


class EquinoxNet(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self, key):
        self.linear, self.norm = eqx.nn.Linear(3, 2, key=key), eqx.nn.BatchNorm(2, "i", mode="ema")

    def __call__(self, x, state, key):
        x, state = self.norm(self.linear(x), state)
        return eqx.nn.Dropout(0.2)(x, key=key), state


@hk.transform_with_state
def haiku_net(x):
    x = hk.BatchNorm(True, True, 0.9)(hk.Linear(2)(x), is_training=True)
    return hk.dropout(hk.next_rng_key(), 0.2, x)


def linen_loss(variables, x, key):
    y, changed = LinenNet().apply(variables, x, rngs=key, mutable="batch_stats")
    return error(y), {**variables, **changed}


def equinox_loss(member, x, key):
    net, state = member
    mapped = jax.vmap(net, (0, None, 0), (0, None), axis_name="i")
    y, state = mapped(x, state, jax.random.split(key, len(x)))
    return error(y), (net, state)


def haiku_loss(member, x, key):
    y, state = haiku_net.apply(*member, key, x)
    return error(y), (member[0], state)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "loss", "weights"),
    [
        (lambda key: LinenNet().init(key, X), linen_loss, "params"),
        (eqx.nn.make_with_state(EquinoxNet), equinox_loss, 0),
        (lambda key: haiku_net.init(key, X), haiku_loss, 0),
    ],
    ids=["linen", "equinox", "haiku"],
)
def test_functional_frameworks(make, loss, weights):
    def with_weights(member, new):
        return {**member, weights: new} if isinstance(member, dict) else (new, member[1])

    members, hyper = ab.Members.create(make, keys(4)), {"learning_rate": RATES}
    run = ab.fit(
        members, loss, optimizer, X, epochs=EPOCHS, rng=keys(4), hyper=hyper, progress=False
    )
    gradient_of = eqx.filter_jit(
        eqx.filter_grad(lambda w, member, key: loss(with_weights(member, w), X, key), has_aux=True)
    )
    for trained, key, rate in zip(run.members, keys(4), RATES, strict=True):
        member, alone = make(key), optimizer(rate)
        state = alone.init(eqx.filter(member[weights], eqx.is_array))
        for epoch in range(EPOCHS):
            step_key = jax.random.fold_in(jax.random.fold_in(key, epoch), 0)
            gradient, member = gradient_of(member[weights], member, step_key)
            updates, state = alone.update(
                gradient, state, eqx.filter(member[weights], eqx.is_array)
            )
            member = with_weights(member, eqx.apply_updates(member[weights], updates))
        assert_close(trained, member, 1e-4)


@pytest.mark.slow
def test_nnx_trains_as_with_its_own_optimizer(tmp_path):
    members, hyper = ab.Members.create(NnxNet, keys(4)), {"learning_rate": RATES}
    run = ab.fit(
        members,
        lambda m, x, _: error(m(x)),
        optimizer,
        X,
        epochs=EPOCHS,
        hyper=hyper,
        progress=False,
    )
    ab.save(tmp_path / "f", run.members)
    for trained, key, rate in zip(ab.load(tmp_path / "f", members), keys(4), RATES, strict=True):
        net = NnxNet(key)
        alone = nnx.Optimizer(net, optimizer(rate), wrt=nnx.Param)
        for _ in range(EPOCHS):
            alone.update(net, nnx.grad(lambda net: error(net(X)))(net))
        assert isinstance(trained, NnxNet) and trained.again.kernel is trained.first.kernel
        assert_close(nnx.state(trained), nnx.state(net), 1e-4)


def test_nnx_state_comes_back_from_a_map_or_the_map_refuses():
    nets = [NnxNet(key) for key in keys(3)]
    members = ab.Members(nets)
    assert repr(members) == "Members(3 of 1 kind)"
    with pytest.raises(ValueError, match=r"changed members\.norm.* in place"):
        members(X)
    y, after = jax.jit(lambda members: ab.map(lambda net: (net(X), net), members, chunk=2))(members)
    assert_close(y, loop(lambda net: net(X), nets))
    assert_close([nnx.state(net) for net in after], [nnx.state(net) for net in nets])


def test_an_nnx_validation_loss_may_switch_modes():
    def make(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def loss(net, x, key):
        return (net(x) ** 2).mean()

    def score(net, x, key):
        net.eval()
        return loss(net, x, key)

    x, settings = normal(0, 8, 3), {"epochs": 2, "validation_loss": score, "progress": False}
    run = ab.fit([make(0), make(1)], loss, optax.sgd(0.1), x, validation=x, **settings)
    assert not run.members[0].layers[1].deterministic
    assert_close(run.scores, loop(lambda net: score(net, x, None), run.members))


def test_nnx_in_route_partition_and_stack():
    nets = [NnxNet(key) for key in keys(3)]
    for net in nets:
        net.eval()
    index = np.arange(16) % 3
    assert_close(ab.route(nets, index, X), loop(lambda i, x: nets[i](x), index, X))
    assert_close(ab.vmap(lambda net: net(X))(ab.stack(nets)), loop(lambda net: net(X), nets))
    weights, rest = ab.partition(nets[0])
    gradient = jax.grad(lambda weights: error(ab.combine(weights, rest)(X)))(weights)
    expected = nnx.grad(lambda net: error(net(X)))(nets[0])
    assert_close(jax.tree.leaves(gradient), jax.tree.leaves(expected))
    with pytest.raises(ValueError, match="share a variable"):
        ab.Members([[nets[0].first, nets[0].again]])


@pytest.mark.slow
def test_importing_abreast_imports_no_framework_and_a_missing_one_names_its_extra():
    script = """
import sys, abreast
assert not {"haiku", "flax", "equinox", "orbax", "matplotlib", "sklearn"} & set(sys.modules)
sys.modules["haiku"] = None
abreast.interop.haiku
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "abreast[haiku]" in done.stderr
