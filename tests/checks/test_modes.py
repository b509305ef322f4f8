"""Dropout and batch norm train while members train, and rest while they are scored."""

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
from tests.checks.linear import HELD_OUT, SGD, STILL, V, X, Y, error
from tests.helpers import assert_close
from tests.training.problems import fit

KEY = jax.random.key(0)
BODY = nn.Serial(nn.Dense(4), nn.BatchNorm(), nn.Dropout(0.5), name="body")
MODEL = nn.Serial(BODY, nn.Dense(1, name="head")).init(X)
DROPS = nn.Serial(nn.Dropout(0.5), nn.Dense(1)).init(X)
SCORING = {"epochs": 1, "validation": HELD_OUT}


def squared(outputs, batch):
    return jnp.mean((outputs[:, 0] - batch[1]) ** 2)


def switched(model, batch, key, training=True):
    outputs, model = model.apply(batch[0], key, training=training)
    return squared(outputs, batch), model


def inferring(model, batch, key):
    return squared(model(batch[0]), batch)


def always_on(model, batch, key):
    return switched(model, batch, key)


@pytest.mark.parametrize(
    "loss",
    [
        switched,
        functools.partial(switched, training=True),
        lambda model, batch, key, training: switched(model, batch, key, training),
        lambda model, batch, key, *, training=False: switched(model, batch, key, training),
    ],
)
def test_a_parameter_named_training_is_true_to_train_and_false_to_score(loss):
    run = fit([MODEL], loss, SGD, (X, Y), **SCORING)
    assert_close(run.members, fit([MODEL], always_on, SGD, (X, Y), epochs=1).members)
    assert_close(run.scores[0], inferring(run.members[0], HELD_OUT, None))


def test_a_search_scores_in_inference_mode():
    def loss(model, batch, key, training, *, scale):
        return scale * switched(model, batch, key, training)[0]

    found = ab.search(
        lambda key: DROPS, loss, STILL, (X, Y), [{"scale": 2}], progress=False, **SCORING
    )
    assert_close(found.scores[0], 2 * inferring(DROPS, HELD_OUT, None))


def in_linen(layer):
    net = linen.Sequential([layer, linen.Dense(1)])

    def loss(variables, batch, key):
        outputs, new = net.apply(variables, batch[0], rngs={"dropout": key}, mutable="batch_stats")
        return squared(outputs, batch), {**variables, **new}

    return net.init(KEY, X), loss


def in_haiku():
    net = hk.transform(lambda x: hk.Linear(1)(hk.dropout(hk.next_rng_key(), 0.5, x)))
    return net.init(KEY, X), lambda w, batch, key: squared(net.apply(w, key, batch[0]), batch)


@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (lambda: (DROPS, always_on), "Dropout"),
        (lambda: (DROPS, lambda m, b, key, training=True: always_on(m, b, key)), "Dropout"),
        (lambda: in_linen(linen.Dropout(0.5, deterministic=False)), "Dropout"),
        (lambda: in_linen(linen.BatchNorm(use_running_average=False)), "BatchNorm"),
        (in_haiku, "Dropout"),
    ],
)
def test_any_other_loss_that_scores_in_training_mode_is_refused(make, layer):
    member, loss = make()
    for given in {}, {"validation_loss": loss}:
        with pytest.raises(ValueError, match=f"runs {layer} in training mode.*`training=True`"):
            fit([member], loss, STILL, (X, Y), **SCORING, **given)


def test_noise_and_a_validation_loss_of_its_own_may_score():
    def denoising(model, batch, key):
        return jnp.mean(jax.random.bernoulli(key, 1.0, (12,)) * (batch[0] @ model - batch[1]) ** 2)

    assert_close(
        fit([np.zeros(3)], denoising, STILL, (X, Y), **SCORING).scores[0], error(0, HELD_OUT)
    )
    with_dropout = functools.partial(switched, training=True)
    run = fit([DROPS], switched, STILL, (X, Y), validation_loss=with_dropout, **SCORING)
    assert not np.isclose(run.scores[0], inferring(DROPS, HELD_OUT, None))


def nnx_net():
    rngs = nnx.Rngs(0)
    layers = nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Linear(3, 1, rngs=rngs)
    return nnx.Sequential(*layers)


def test_an_nnx_member_is_scored_in_inference_mode_and_comes_back_training():
    def predict(pair, batch):
        return pair[0](batch[0])[:, 0]

    def loss(pair, batch, key):
        return squared(pair[0](batch[0]), batch)

    scoring = {"predict": predict, "metrics": {"error": error}, "monitor": "validation"}
    run = fit([(nnx_net(),)], loss, SGD, (X, Y), **SCORING, **scoring)
    (net,) = run.members[0]
    assert not net.layers[0].deterministic
    net.eval()
    expected = error(net(V)[:, 0], HELD_OUT)
    assert_close((run.scores[0], run.metrics["error"][0]), (expected, expected))


def test_equinox_modules_are_scored_in_inference_mode_inside_members_too():
    class Pair(eqx.Module):
        nets: ab.Members

    def loss(pair, batch, key):
        outputs = jax.vmap(lambda x: pair.nets(x, key=key).mean(0))(batch[0])
        return squared(outputs, batch)

    linear = eqx.nn.Linear(3, 1, key=KEY)
    net = eqx.nn.Sequential([eqx.nn.Dropout(0.5), linear])
    run = fit([Pair(ab.Members([net, net]))], loss, STILL, (X, Y), **SCORING)
    assert_close(run.scores[0], squared(jax.vmap(linear)(V), HELD_OUT))


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (DROPS, inferring),
        (DROPS, jax.jit(inferring)),
        (MODEL, lambda model, batch, key: squared(model.apply(batch[0], key)[0], batch)),
        (DROPS, lambda model, *rest: inferring(jax.tree.map(jnp.bfloat16, model), *rest)),
    ],
)
def test_a_layer_that_never_trains_is_refused_every_time(model, loss):
    for _ in range(2):
        with pytest.raises(ValueError, match=r"runs \w+ at '.*' of member 0 in inference mode"):
            fit([model], loss, SGD, (X, Y), epochs=1)


def is_head(path):
    return "head" in path


def behind_a_stop(model, batch, key):
    weights = {p: w if is_head(p) else jax.lax.stop_gradient(w) for p, w in model.weights.items()}
    return inferring(model.replace(weights=weights), batch, key)


def labels(weights):
    return jax.tree.map_with_path(lambda path, _: is_head(jax.tree_util.keystr(path)), weights)


@pytest.mark.parametrize(
    "given",
    [
        {"trainable": is_head},
        {"members": ab.Members([MODEL], shared=lambda path: not is_head(path))},
        {"loss": behind_a_stop},
        {"optimizer": optax.partition({True: SGD, False: optax.set_to_zero()}, labels)},
    ],
)
def test_a_frozen_part_may_stay_in_inference_mode(given):
    arguments = {"members": [MODEL], "loss": inferring, "optimizer": SGD, **given}
    run = fit(data=(X, Y), epochs=1, **arguments)
    gradient = jax.grad(behind_a_stop)(MODEL, (X, Y), None)
    expected = jax.tree.map(lambda w, g: w - 0.1 * g, MODEL.weights, gradient.weights)
    assert_close(run.members[0], MODEL.replace(weights=expected))


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (MODEL, functools.partial(switched, training=False)),
        (nn.Serial(nn.Dropout(0.0), nn.Dense(1)).init(X), inferring),
        (nn.Dense(1).init(X), lambda m, b, key: inferring(m, (b[0], DROPS(b[0])[:, 0]), key)),
    ],
    ids=["said", "no rate", "a teacher"],
)
def test_inference_mode_that_is_meant_runs(model, loss):
    run = fit([model], loss, SGD, (X, Y), epochs=1)
    assert_close(run.history["loss"][0, 0], jax.tree.leaves(loss(model, (X, Y), None))[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: (MODEL, always_on),
        lambda: (nn.Serial(nn.Repeat(nn.BatchNorm(), 2), nn.Dense(1)).init(X), always_on),
        lambda: in_linen(linen.BatchNorm(use_running_average=False)),
    ],
)
def test_statistics_that_are_not_given_back_are_refused(make):
    member, loss = make()
    with pytest.raises(ValueError, match=r"new value for .*mean.*Return \(loss, member\)"):
        fit([member], lambda *given: loss(*given)[0], SGD, (X, Y), epochs=1)


def test_a_frozen_batch_norm_may_keep_its_statistics():
    run = fit(
        [MODEL], lambda *given: always_on(*given)[0], SGD, (X, Y), epochs=1, trainable=is_head
    )
    assert_close(run.members[0].state, MODEL.state)


@pytest.mark.parametrize("is_linen", [False, True])
def test_a_last_batch_of_one_example_leaves_the_statistics(is_linen):
    member, loss = nn.Serial(nn.BatchNorm(momentum=0.0), nn.Dense(1)).init(X), always_on
    if is_linen:
        member, loss = in_linen(linen.BatchNorm(use_running_average=False, momentum=0.0))
    run = fit([member], loss, STILL, (X, Y), epochs=1, batch_size=11)
    (variance,) = (x for p, x in jax.tree.leaves_with_path(run.members[0]) if "var" in str(p))
    assert any(np.allclose(variance, np.delete(X, i, 0).var(0), 1e-4) for i in range(12))
