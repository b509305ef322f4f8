"""Which arrays train, and what their optimizer is given."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import abreast as ab
from abreast import nn
from tests.checks.linear import HELD_OUT, SGD, W, X, Y, after_one_step, mse
from tests.helpers import assert_close
from tests.training.problems import fit

KEY, LINE = jax.random.key(0), {"w": W / 3}


def moved(member, loss, **given):
    after = fit([member], loss, SGD, X, epochs=2, **given).members[0]
    pairs = zip(jax.tree.leaves_with_path(member), jax.tree.leaves(after), strict=True)
    return {path[-1].key for (path, old), new in pairs if not np.array_equal(old, new)}


def test_only_adapters_train_unless_trainable_says_otherwise():
    def energy(model, x, key):
        return jnp.mean(model(x) ** 2)

    model = nn.add_lora(nn.Dense(2).init(X), 2)
    assert moved(model, energy) == {"lora_a", "lora_b"}
    assert moved(model, energy, trainable=lambda path: "lora" not in path) == {"layer/w", "layer/b"}


class Scaled(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(x) * self.variable("constants", "scale", jnp.ones, ()).value


@pytest.mark.parametrize("apply", [Scaled().apply, jax.jit(Scaled().apply)])
def test_linen_trains_its_params_and_what_else_the_member_holds(apply):
    def energy(variables, x, key):
        return jnp.mean((apply(variables, x) - variables["extra"]["shift"]) ** 2)

    member = {**Scaled().init(KEY, X), "extra": {"shift": jnp.ones(())}}
    assert moved(member, energy) == {"kernel", "bias", "shift"}
    assert moved(member, energy, trainable=lambda path: "bias" not in path) == {"kernel", "shift"}
    assert moved(member, energy, trainable=lambda path: "'constants'" in path) == {"scale"}


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_haiku_state_does_not_train_and_a_second_network_does(wrap):
    first = hk.transform_with_state(
        lambda x: hk.Linear(3)(x * hk.get_state("s", (), init=jnp.ones))
    )
    second = hk.transform(lambda x: x * hk.get_parameter("p", (), init=jnp.ones))

    @wrap
    def energy(member, x, key):
        return jnp.mean(second.apply(member[2], None, first.apply(*member[:2], None, x)[0]) ** 2)

    for _ in range(2):
        assert moved((*first.init(KEY, X), second.init(KEY, X)), energy) == {"w", "b", "p"}


def test_a_shared_weight_cannot_be_asked_to_train():
    def loss(member, batch, key):
        return mse(member, (batch[0], batch[1] - member["b"]), key)

    members = ab.Members([{**LINE, "b": np.float32(0)}], shared=lambda path: "'w'" in path)
    with pytest.raises(ValueError, match=r"selects \['w'\], but it is shared"):
        fit(members, loss, SGD, (X, Y), epochs=1, trainable=lambda path: True)
    run = fit(members, loss, SGD, (X, Y), epochs=1, trainable=lambda path: "'b'" in path)
    assert_close(run.members[0], {**after_one_step(loss, members[0], (X, Y)), **LINE})


@pytest.mark.parametrize("conjugates", [False, True])
def test_complex_weights_descend(conjugates):
    def optimizer(rate):
        own = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))
        sgd = optax.sgd(lambda step: rate * (step > 2))
        return optax.chain(own, sgd) if conjugates else sgd

    def distance(member, batch, key):
        return abs(member["z"] - (1 + 2j)) ** 2

    run = fit(
        [{"z": np.complex64(0)}] * 2, distance, optimizer, X, epochs=5, hyper={"rate": [0, 0.1]}
    )
    assert_close(run.members[1]["z"], (1 + 2j) * (1 - 0.8**2))


def by_hand(optimizer, steps, **extra):
    """The weights and the state after each step."""

    @jax.jit
    def step(weights, state):
        updates, state = optimizer.update(
            jax.grad(mse)(weights, (X, Y), None), state, weights, **extra
        )
        return optax.apply_updates(weights, updates), state

    found = [(LINE, optimizer.init(LINE))]
    for _ in range(steps):
        found.append(step(*found[-1]))
    return found[1:]


@pytest.mark.parametrize("patience", [None, 3])
def test_a_schedule_free_optimizer_is_scored_and_returned_at_its_average(patience):
    plain = optax.contrib.schedule_free_sgd(0.3)
    averages = [optax.contrib.schedule_free_eval_params(s, w) for w, s in by_hand(plain, 5)]
    held_out = X, X @ averages[2]["w"]
    losses = np.array([mse(weights, held_out, None) for weights in averages])
    optimizer = optax.chain(optax.identity(), plain)
    run = fit([LINE], mse, optimizer, (X, Y), epochs=4, validation=held_out, patience=patience)
    assert_close(run.members[0], averages[2 if patience else 3])
    assert_close(run.resume(1).history["validation"][:, 0], losses)


def test_sophia_gets_the_loss():
    sophia = optax.contrib.sophia(0.01)
    expected, _ = by_hand(sophia, 2, obj_fn=lambda weights: mse(weights, (X, Y), None))[-1]
    assert_close(fit([LINE], mse, sophia, (X, Y), epochs=2).members[0], expected)


def summing(start):
    def update(gradient, total, weights):
        total = total + jnp.abs(gradient["w"]) / 10
        return {"w": -0.1 * gradient["w"] / total}, total

    return optax.GradientTransformation(lambda weights: start, update)


def test_a_state_that_starts_as_a_python_number_may_grow():
    run = fit([LINE], mse, summing(0), (X, Y), epochs=3)
    assert_close(run.members[0], by_hand(summing(0), 3)[-1][0])


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.contrib.dpsgd(0.1, 0.5, 0.0, 0), "reads axis 0 of a gradient as examples"),
        (optax.stateless(lambda grads, _: {"w": grads["w"].mean(0)}), "reads axis 0"),
        (summing(jnp.zeros(3, int)), "as an integer.*Start it as a float"),
    ],
)
def test_an_optimizer_that_would_misread_its_input_is_refused(optimizer, message):
    with pytest.raises(TypeError, match=message):
        fit([LINE], mse, optimizer, HELD_OUT, epochs=1)


def test_a_hyperparameter_cannot_be_a_size():
    def loss(member, batch, key, *, draws):
        return jnp.ones(draws).sum() * mse(member, batch, key)

    with pytest.raises(TypeError, match=r"`hyper` are traced.*ab\.search"):
        fit([LINE] * 2, loss, SGD, (X, Y), epochs=1, hyper={"draws": [2, 3]})


def test_a_loss_or_a_step_cannot_draw_from_numpy():
    def noisy(member, batch, key):
        return mse(member, (batch[0], batch[1] + np.random.randn()), key)

    with pytest.raises(ValueError, match=r"`loss` draws from `np\.random`"):
        fit([LINE], noisy, SGD, (X, Y), epochs=1)
    with pytest.raises(ValueError, match=r"`step` draws from `np\.random`"):
        ab.iterate(lambda state, key: (state + np.random.randn(), {}), [W], steps=1)
