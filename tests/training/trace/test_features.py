"""Auxiliary numbers, the count of batches, `drop_last`, 16-bit weights and skipped batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abreast as ab
from tests.helpers import assert_close
from tests.training.loops import train_alone
from tests.training.problems import DATA, fit, loss, network

ITEMS = [network(0, 4), network(1, 2)]
BATCHES = [(DATA[0][rows], DATA[1][rows]) for rows in np.split(np.arange(23), [10, 20])]


def with_aux(member, batch, key):
    return loss(member, batch, key), {"size": len(batch[1]), "target": batch[1].mean()}


@pytest.mark.parametrize("data", [{"data": DATA, "batch_size": 10}, {"data": BATCHES}])
def test_auxiliary_numbers_are_weighted_as_the_loss_is(data):
    settings = {"optimizer": optax.sgd(0.1), "epochs": 2, "validation": DATA, **data}
    run, plain = fit(ITEMS, with_aux, has_aux=True, **settings), fit(ITEMS, loss, **settings)
    assert list(run.history) == ["loss", "size", "target", "validation"]
    assert_close(run.history["size"], np.full((2, 2), (100 + 100 + 9) / 23))
    assert_close(run.history["target"], np.full((2, 2), DATA[1].mean()))
    assert_close((run.members, run.scores), (plain.members, plain.scores))


def test_a_loss_gives_its_member_and_numbers_and_one_of_those_can_stop_it():
    def counting(member, batch, key):
        new = {**member, "count": member["count"] + 1}
        return loss(member, batch, key), new, {"error": abs(member["count"] - 2)}

    members = [{**ITEMS[0], "count": np.int32(0)}]
    settings = {"epochs": 9, "has_aux": True, "monitor": "error", "patience": 2}
    run = fit(members, counting, optax.sgd(0.1), DATA, **settings)
    assert run.history["error"][:5, 0].tolist() == [2, 1, 0, 1, 2]
    assert (run.members[0]["count"], run.stopped) == (3, [0])


@pytest.mark.parametrize(
    ("aux", "message"),
    [(None, "must return"), ({"each": np.ones(2)}, "real scalars"), ({"loss": 1}, "Rename")],
)
def test_bad_auxiliary_numbers_are_refused(aux, message):
    def bad(member, batch, key):
        return loss(member, batch, key) if aux is None else (loss(member, batch, key), aux)

    with pytest.raises((TypeError, ValueError), match=message):
        fit(ITEMS, bad, optax.sgd(0.1), DATA, epochs=1, has_aux=True)


def by_step(member, batch, key, *, step):
    return -step * member["w"]


def test_step_counts_a_members_earlier_batches_across_a_resume(tmp_path):
    def call(epochs):
        settings = {"epochs": epochs, "batch_size": [10, 23], "checkpoint": tmp_path}
        return fit([{"w": np.float32(0)}] * 2, by_step, optax.sgd(1.0), DATA, **settings)

    call(1)
    assert [m["w"] for m in call(2).resume(1).members] == [sum(range(9)), sum(range(3))]


def test_a_hyperparameter_or_an_entry_named_step_comes_first():
    zero, sgd = {"w": np.float32(0)}, optax.sgd(1.0)
    assert fit([zero], by_step, sgd, DATA, epochs=2, hyper={"step": [5.0]}).members[0]["w"] == 10
    settings = {"epochs": 4, "validation": DATA, "progress": False}
    found = ab.search(lambda key: zero, by_step, sgd, DATA, [{"step": 5}, {}], **settings)
    assert [member["w"] for member in found.run.members] == [20, 0 + 1 + 2 + 3]


def test_drop_last_leaves_out_the_short_batch_of_each_pass():
    def counting(member, batch, key):
        return loss(member, batch, key), {**member, "seen": member["seen"] + len(batch[1])}

    members, sgd = [{**item, "seen": np.int32(0)} for item in ITEMS], optax.sgd(0.1)
    run = fit(members, counting, sgd, DATA, epochs=2, batch_size=[10, 7], drop_last=True)
    assert [member["seen"] for member in run.members] == [40, 42]
    streamed = fit(ITEMS, loss, sgd, BATCHES, epochs=2, drop_last=True)
    assert_close(streamed.members[0], train_alone(ITEMS[0], sgd, BATCHES[:2] * 2)[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_small_updates_of_16_bit_weights_add_up(dtype):
    members, adam = [{"w": jnp.ones(3, dtype)}], optax.adam(1e-4)
    run = fit(members, lambda m, x, key: m["w"].sum(), adam, np.zeros(1), epochs=300).resume(300)
    assert run.members[0]["w"].dtype == dtype
    assert (run.members[0]["w"] == jnp.asarray(1 - 600 * 1e-4, dtype)).all()


def test_a_batch_that_the_optimizer_skips_is_left_out():
    optimizer = optax.apply_if_finite(optax.adam(0.1), 1)
    bad = jax.tree.map(lambda x: x * np.nan, BATCHES[0])
    run = fit(ITEMS, loss, optimizer, [BATCHES[0], bad, BATCHES[1]], epochs=1)
    member, losses = train_alone(ITEMS[1], optax.adam(0.1), BATCHES[:2])
    assert run.failed == []
    assert_close((run.members[1], run.history["loss"][0, 1]), (member, losses.mean()))


def test_a_skipped_batch_leaves_the_state_as_it_was():
    def counting(member, batch, key):
        return loss(member, batch, key), {**member, "count": member["count"] + 1}

    members = [{**ITEMS[0], "count": np.int32(0)}]
    batches = [BATCHES[0], jax.tree.map(lambda x: x * np.nan, BATCHES[0])]
    run = fit(members, counting, optax.apply_if_finite(optax.sgd(0.1), 1), batches, epochs=2)
    assert run.members[0]["count"] == 2


def test_a_step_size_keeps_its_default():
    def scaled(member, batch, key, *, step=0.5):
        return -step * member["w"]

    assert fit([{"w": np.float32(0)}], scaled, optax.sgd(1.0), DATA, epochs=4).members[0]["w"] == 2


@pytest.mark.parametrize("source", ["step", "hyper", "config"])
def test_a_term_that_is_no_mean_is_seen_although_it_starts_switched_off(source):
    def worst(member, batch, key, *, step):
        errors = (member["w"] - batch[1]) ** 2
        return errors.mean() + step * errors.max()

    zero, given = {"w": np.float32(0)}, (worst, optax.sgd(0.0), DATA)
    settings = {"epochs": 1, "validation": DATA, "validation_batch_size": 4, "progress": False}
    if source == "config":
        run = ab.search(lambda key: zero, *given, [{"step": 0.0}, {"step": 1.0}], **settings).run
    else:
        hyper = {"step": [0.0, 1.0]} if source == "hyper" else None
        run = fit([zero] * 2, *given, hyper=hyper, **settings)
    assert_close(run.scores[1], (DATA[1] ** 2).mean() + (DATA[1] ** 2).max())
