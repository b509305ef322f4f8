import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abreast as ab
from abreast.training.data import shuffled
from tests.helpers import assert_close, compilations, keys, normal
from tests.training.loops import train_alone
from tests.training.problems import DATA, fit, loss, network, noisy_loss


def clipped_adam(learning_rate):
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learning_rate))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "chunk"), [("auto", None), ("vmap", 2), ("scan", 3), ("loop", None)]
)
def test_equals_a_loop_of_plain_optax(strategy, chunk):
    items = [network(i, width) for i, width in enumerate([4, 2, 4, 4])]
    rates, rows = [0.01, 0.02, 0.05, 0.1], np.random.default_rng(0).integers(0, 23, (4, 9))
    run = fit(
        items,
        loss,
        clipped_adam,
        DATA,
        epochs=3,
        hyper={"learning_rate": rates},
        rows=rows,
        strategy=strategy,
        chunk=chunk,
    )
    for i, item in enumerate(items):
        batch = jax.tree.map(lambda x, i=i: x[rows[i]], DATA)
        expected = train_alone(item, clipped_adam(rates[i]), [batch] * 3)
        assert_close((run.members[i], run.history["loss"][:, i]), expected, 1e-4)


@pytest.mark.slow
def test_shuffled_batches_cover_each_epoch_and_train_as_plain_optax_does():
    def recording(member, batch, key):
        *batch, ids = batch
        seen = jax.lax.dynamic_update_slice(member["seen"], ids, (member["count"],))
        return loss(member, batch, key), {
            **member,
            "seen": seen,
            "count": member["count"] + len(ids),
        }

    items = [{**network(0), "seen": jnp.zeros(46, int), "count": jnp.array(0)}] * 2
    run = fit(items, recording, optax.adam(0.1), (*DATA, np.arange(23)), epochs=2, batch_size=10)
    orders = np.array([member["seen"] for member in run.members]).reshape(4, 23)
    assert (np.sort(orders) == np.arange(23)).all()
    assert len({tuple(order) for order in orders}) == 4

    rows = [part for order in orders[:2] for part in np.split(order, [10, 20])]
    batches = [(DATA[0][part], DATA[1][part]) for part in rows]
    expected, losses = train_alone(network(0), optax.adam(0.1), batches)
    assert_close(run.members[0]["w"], expected["w"], 1e-4)
    assert_close(run.history["loss"][:, 0], losses.reshape(2, 3) @ np.array([10, 10, 3]) / 23)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2, 3, 10, 16])
def test_the_shuffle_is_uniform(size):
    draws = 20_000
    orders = np.asarray(jax.vmap(lambda key: shuffled(key, jnp.arange(size), size))(keys(draws)))
    assert (np.sort(orders) == np.arange(size)).all()
    pairs = np.unique(orders[:, :2], axis=0, return_counts=True)[1]
    assert len(pairs) == max(1, size * (size - 1))
    expected = draws / len(pairs)
    assert np.abs(pairs - expected).max() < 5 * np.sqrt(expected)


@pytest.mark.slow
def test_a_member_ends_where_it_would_alone_with_its_key():
    items, settings = [network(i) for i in range(3)], {"epochs": 2, "batch_size": 5}
    together = fit(items, noisy_loss, optax.adam(0.1), DATA, rng=7, **settings)
    key = jax.random.fold_in(jax.random.key(7), 2)
    alone = fit(items[2:], noisy_loss, optax.adam(0.1), DATA, rng=key[None], **settings)
    assert_close(together.members[2], alone.members[0])
    raw = fit(items, noisy_loss, optax.adam(0.1), DATA, rng=jax.random.PRNGKey(7), **settings)
    assert_close(raw.members, together.members)


def test_one_object_three_times_is_three_members():
    rates = [0.01, 0.02, 0.03]
    run = fit([network(0)] * 3, loss, optax.sgd, DATA, epochs=2, hyper={"learning_rate": rates})
    expected = [train_alone(network(0), optax.sgd(rate), [DATA] * 2)[0] for rate in rates]
    assert_close(list(run.members), expected)


def test_a_failed_member_keeps_its_last_good_weights_and_the_rest_go_on():
    def fragile(member, batch, key):
        poison = jnp.where(member["fuse"] == 0, jnp.nan, 1)
        return loss(member, batch, key) * poison, {**member, "fuse": member["fuse"] - 1}

    items = [{**network(i), "fuse": jnp.array(2 if i == 1 else 99)} for i in range(4)]
    with pytest.warns(RuntimeWarning, match=r"Members \[1\] stopped being finite in epoch 2"):
        run = fit(items, fragile, clipped_adam(0.1), DATA, epochs=4)
    assert run.failed == [1]
    assert np.isnan(run.history["loss"]).sum(0).tolist() == [0, 2, 0, 0]
    for i, steps in enumerate([4, 2, 4, 4]):
        expected, _ = train_alone(network(i), clipped_adam(0.1), [DATA] * steps)
        assert_close(run.members[i]["w"], expected["w"], 1e-4)


def test_an_update_that_is_not_finite_is_refused():
    with pytest.warns(RuntimeWarning):
        run = fit([{"w": jnp.zeros(())}], lambda m, *_: m["w"] ** 0.5, optax.sgd(1), DATA, epochs=2)
    assert (run.failed, run.members[0]["w"]) == ([0], 0)


def test_frozen_shared_and_state_leaves_escape_weight_decay():
    def counting(member, batch, key):
        member["steps"] += 1  # in place, and floating
        return loss(member, batch, key) * member["scale"]

    items = [{**network(0), "steps": jnp.zeros(()), "scale": jnp.ones(())}] * 2
    members = ab.Members(items, shared=lambda path: "scale" in path)
    optimizer = optax.adamw(0.1, weight_decay=0.5)
    trainable = {"['w']", "['steps']"}.__contains__
    run = fit(members, counting, optimizer, DATA, epochs=3, trainable=trainable)
    assert_close({**run.members[1], "w": 0}, {**items[0], "steps": 3.0, "w": 0})
    assert not np.allclose(run.members[1]["w"], items[0]["w"])


def test_a_leaf_that_could_be_state_or_a_weight_must_be_declared():
    def centering(member, batch, key):
        return loss(member, batch, key) + member["mean"], {**member, "mean": member["mean"] + 1}

    items = [{**network(0), "mean": jnp.zeros(())}]
    with pytest.raises(ValueError, match=r"\['mean'\] of member 0.*`trainable`"):
        fit(items, centering, optax.sgd(0.1), DATA, epochs=2)
    run = fit(items, jax.jit(centering), optax.sgd(0.1), DATA, epochs=2, trainable="['w']".__eq__)
    assert run.members[0]["mean"] == 2


def test_equinox_convnets_equal_plain_optax():
    nets, images = [eqx.nn.Conv2d(2, 3, 3, key=key) for key in keys(2)], normal(0, 4, 2, 5, 5)

    def energy(net, batch, key):
        return (jax.vmap(net)(batch) ** 2).mean()

    run = fit(nets, energy, optax.sgd(0.1), images, epochs=1)
    for net, trained in zip(nets, run.members, strict=True):
        gradient = jax.grad(energy)(net, images, None)
        assert_close(trained, jax.tree.map(lambda w, g: w - 0.1 * g, net, gradient))


@pytest.mark.slow
def test_later_epochs_do_not_compile():
    def count(epochs, width):
        items = [{"w": jnp.full((3, width), 0.1), "v": jnp.ones(width, jnp.bfloat16)}] * 2
        with compilations() as seen:
            fit(items, loss, optax.adam(0.1), DATA, epochs=epochs, batch_size=8)
        return sum("abreast_map" in str(entry) for entry in seen)

    assert count(1, width=6) == count(3, width=7) > 0


def test_the_progress_bar_is_optional(capsys):
    for progress in (True, False):
        fit([network(0)], loss, optax.sgd(0.1), DATA, epochs=2, progress=progress)
        assert ("2/2" in capsys.readouterr().err) == progress


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"members": []}, "`members` is empty"),
        ({"optimizer": optax.sgd, "hyper": {"learning_rate": [1.0]}}, "has 1 values.*2 members"),
        ({"data": (DATA[0], DATA[1][1:])}, r"data\[1\] has 22 examples"),
        ({"rows": [[0], [23]]}, r"rows\[1, 0\] is 23"),
        ({"rows": [[0]]}, r"shape \(2, m\)"),
        ({"rows": [[0], []]}, r"rows\[1\] is empty.*member 1"),
        ({"rng": keys(3)}, "one key for each of the 2 members"),
        ({"batch_size": 0}, "`batch_size` must be at least 1"),
        ({"epochs": 1.5}, "`epochs` must be a whole number"),
        ({"trainable": lambda path: False}, r"Nothing would train.*\['w'\]"),
        ({"loss": lambda m, batch, key: batch[1]}, "must return a scalar"),
        ({"loss": lambda m, batch, key: (1.0, {"w": m["w"]})}, r"nothing at \['v'\].*metrics"),
        ({"data": (DATA[0], np.array(["cat"] * 23))}, r"data\[1\] is <U3\[23\]"),
        ({"validation": DATA, "validation_loss": lambda m, b, key: b[1]}, "`validation_loss` must"),
        ({"optimizer": lambda x: optax.adam(1, nesterov=x), "hyper": {"x": [0, 1]}}, "are traced"),
        ({"optimizer": lambda x: optax.adam(float(x)), "hyper": {"x": [0, 1]}}, "are traced"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"members": [network(0)] * 2, "loss": loss, "optimizer": optax.sgd(0.1)}
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        fit(**{**arguments, "data": DATA, "epochs": 1, **changes})
