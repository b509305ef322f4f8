"""What may differ between the members of a fit, how long an epoch is, and going on afterwards."""

import functools
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_close
from tests.training.loops import train_alone
from tests.training.problems import BATCHES, DATA, ITEMS, Batches, fit, loss, network, noisy_loss

ADAM = optax.adam(0.1)


def test_hyper_goes_to_each_function_that_asks_for_it():
    def penalized(member, batch, key, *, penalty, learning_rate, scale=1.0):
        return scale * loss(member, batch, key) + penalty * learning_rate * (member["w"] ** 2).sum()

    def shifted(member, batch, key, *, shift):
        return loss(member, batch, key) + shift.sum()

    def optimizer(learning_rate, scale):
        return optax.sgd(learning_rate * scale)

    hyper = {
        "learning_rate": [0.1, 0.05, 0.02],
        "penalty": np.array([0, 1, 2]),
        "scale": [1.0, 2.0, 3.0],  # not for the loss, where it has a default
        "shift": np.arange(6.0).reshape(3, 2),
    }
    scoring = {"validation": DATA, "validation_loss": shifted}
    run = fit(ITEMS, penalized, optimizer, DATA, epochs=2, hyper=hyper, **scoring)
    for i, (rate, penalty, scale, shift) in enumerate(zip(*hyper.values(), strict=True)):
        own, member = functools.partial(penalized, penalty=penalty, learning_rate=rate), ITEMS[i]
        for _ in range(2):
            updates = jax.tree.map(
                lambda g, by=rate * scale: -by * g, jax.grad(own)(member, DATA, 0)
            )
            member = optax.apply_updates(member, updates)
        expected = member, loss(member, DATA, None) + shift.sum()
        assert_close((run.members[i], run.scores[i]), expected)
    assert run.to_frame()["shift"][2].tolist() == [2, 3]


def recording(member, batch, key):
    """Notes each step's examples, on a row of its own."""
    *batch, ids = batch
    seen = member["seen"].at[member["count"], : len(ids)].set(ids)
    return loss(member, batch, key), {**member, "seen": seen, "count": member["count"] + 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "steps_per_epoch"), [([(7, 3), (4, 9), (7, 3)], None), ([(7, 3), (7, 3)], 4)]
)
@settings(max_examples=3)
@given(seed=st.integers(0, 99))
def test_each_member_passes_over_its_own_rows_in_its_own_batches(sizes, steps_per_epoch, seed):
    """`sizes` has each member's count of rows and its batch size."""
    generator, blank = np.random.default_rng(seed), np.full((10, 9), -1, np.int32)
    rows = [generator.permutation(23)[:count] for count, _ in sizes]
    run = fit(
        [{**network(i), "seen": blank, "count": np.int32(0)} for i in range(len(sizes))],
        recording,
        ADAM,
        (*DATA, np.arange(23)),
        epochs=1,
        rng=seed,
        rows=rows,
        batch_size=[size for _, size in sizes],
        steps_per_epoch=steps_per_epoch,
    ).resume(1)
    x, y = map(np.asarray, DATA)
    for i, (count, size) in enumerate(sizes):
        member, one_pass = run.members[i], np.diff([*range(0, count, size), count])
        lengths = np.resize(one_pass, 2 * (steps_per_epoch or len(one_pass)))
        steps = [row[row >= 0] for row in np.asarray(member["seen"])[: int(member["count"])]]
        assert list(map(len, steps)) == lengths.tolist()
        order = np.concatenate(steps)
        for each in np.split(order, range(count, len(order), count)):
            assert len(set(each)) == len(each) and set(each) <= set(rows[i])
        expected, losses = compiled_alone(network(i), [(x[step], y[step]) for step in steps])
        means = (losses * lengths).reshape(2, -1).sum(1) / lengths.reshape(2, -1).sum(1)
        assert_close((member["w"], run.history["loss"][:, i]), (expected["w"], means), 1e-4)


@jax.jit
def adam_step(member, state, batch):
    value, gradient = jax.value_and_grad(loss)(member, batch, None)
    updates, state = ADAM.update(gradient, state)
    return optax.apply_updates(member, updates), state, value


def compiled_alone(member, batches):
    state, losses = ADAM.init(member), []
    for batch in batches:
        member, state, value = adam_step(member, state, batch)
        losses.append(value)
    return member, np.array(losses)


class Endless:
    def __iter__(self):
        return itertools.cycle(BATCHES)


@pytest.mark.parametrize("make", [Batches, Endless, lambda: itertools.cycle(BATCHES)])
def test_a_stream_goes_on_from_where_it_was(make):
    def expect(run, steps):
        member, losses = compiled_alone(ITEMS[1], (BATCHES * 3)[:steps])
        sizes = np.resize([10, 10, 3], steps).reshape(-1, 2)
        means = (losses.reshape(-1, 2) * sizes).sum(1) / sizes.sum(1)
        assert_close((run.members[1], run.history["loss"][:, 1]), (member, means), 1e-4)

    run = fit(ITEMS, loss, ADAM, make(), epochs=2, steps_per_epoch=2)
    expect(run, 4)
    expect(run.resume(2), 8)
    if isinstance(make(), itertools.cycle):
        with pytest.raises(ValueError, match="one-shot iterator that is past batch 4"):
            run.resume(1)
        return
    ahead = run.resume(1, only=0)
    assert_close(ahead.resume(1, only=[1, 2]).members, run.resume(1).members)
    with pytest.raises(ValueError, match="different places in the stream"):
        ahead.resume(1)


def sweep(epochs):
    items, hyper = [network(i) for i in range(4)], {"learning_rate": [0.01, 0.03, 0.1, 0.05]}
    return fit(items, noisy_loss, optax.adam, DATA, epochs=epochs, hyper=hyper, validation=DATA)


@pytest.fixture(scope="module")
def short():
    return sweep(2)


@pytest.mark.slow
def test_resume_is_as_if_never_paused(short):
    whole = sweep(5)
    for run in (short.resume(3), short.resume(1).resume(0).resume(2)):
        assert_close((run.members, run.history), (whole.members, whole.history), tolerance=0)
        assert_close(run.optimizer_state(1), whole.optimizer_state(1), tolerance=0)

    some = short.resume(3, only=np.array([False, True, True, False]))
    for i, expected in enumerate([short, whole, whole, short]):
        assert_close(
            (some.members[i], some.scores[i], some.optimizer_state(i)),
            (expected.members[i], expected.scores[i], expected.optimizer_state(i)),
            tolerance=0,
        )
    assert some.stopped == [] and np.isnan(some.history["loss"][2:, 0]).all()
    level = some.resume(3, only={0, 3})
    assert_close((level.members, level.scores), (whole.members, whole.scores), tolerance=0)
    assert [line.split()[-1] for line in str(level).splitlines()[1:]] == ["5"] * 4


def test_resume_with_patience_goes_on_from_the_latest_weights_and_keeps_the_best():
    run = fit(
        [{"w": np.float32(0), "goal": np.int32(goal)} for goal in (1, 9, 3, 2)],
        lambda member, batch, key: -member["w"],
        optax.sgd(1),
        np.zeros(1),
        epochs=2,
        validation=np.zeros(1),
        validation_loss=lambda m, *_: jnp.where(
            m["w"] == 4 * m["goal"], -1, abs(m["w"] - m["goal"])
        ),
        patience=3,
    )
    assert [member["w"] for member in run.members] == [1, 2, 2, 2]
    assert [member["w"] for member in run.resume(2, only=[0, 2]).members] == [4, 2, 3, 2]
    later = run.resume(4, only=1).resume(4)
    assert [member["w"] for member in later.members] == [4, 9, 3, 2]
    assert (later.stopped, later.scores.tolist()) == ([2, 3], [-1, 0, 0, 0])
    with pytest.warns(RuntimeWarning, match="Nothing is left to resume"):
        assert_close(later.resume(1, only=2).members, later.members)


def test_stopped_members_keep_their_scores_and_optimizer_state():
    def stop(epoch):
        epoch.stop([[], np.array([True, False, False]), 2, None][epoch.number])

    run = fit(ITEMS, loss, ADAM, DATA, epochs=9, validation=DATA, callback=stop)
    assert run.stopped == [0, 1, 2]
    for i, steps in enumerate([2, 4, 3]):
        member, state = ITEMS[i], ADAM.init(ITEMS[i])
        for _ in range(steps):
            member, state, _ = adam_step(member, state, DATA)
        assert_close(
            (run.members[i], run.optimizer_state(i), run.scores[i]),
            (member, state, loss(member, DATA, None)),
            1e-4,
        )
        assert np.isfinite(run.history["loss"][:, i]).sum() == steps


def test_the_frame_has_a_row_for_each_member_and_epoch(short):
    frame = short.to_frame()
    assert list(frame) == ["member", "epoch", "learning_rate", "loss", "validation"]
    table = frame.pivot(index="epoch", columns="member")
    assert_close({name: table[name].to_numpy() for name in short.history}, short.history)
    assert_close(table["learning_rate"].to_numpy(), np.array([[0.01, 0.03, 0.1, 0.05]] * 2))


def test_a_pickled_run_has_its_results_but_cannot_go_on(short):
    copy = pickle.loads(pickle.dumps(short))
    assert_close((copy.members, copy.history), (short.members, short.history), tolerance=0)
    assert (str(copy), copy.plan) == (str(short), short.plan)
    with pytest.raises(ValueError, match="`resume` needs the very Run"):
        copy.resume(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.resume(-1), "`epochs` must be at least 0"),
        (lambda run: run.resume(1, only=[4]), "`only` 4 is out of range for 4 members"),
        (lambda run: run.resume(1, only=[True]), "`only` must be indices.*mask of 4"),
        (lambda run: run.optimizer_state(4), "`index` 4 is out of range"),
    ],
)
def test_bad_input_to_a_run(short, call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(short)


FRAME = pd.DataFrame(
    {"a": np.asarray(DATA[0][:, 0]), "b": np.arange(23) % 2 == 0, "c": np.arange(23) % 3},
    index=np.arange(23)[::-1],
)


def test_pandas_is_taken_by_position():
    settings = pd.DataFrame({"learning_rate": [0.1, 0.2], "momentum": [0, 0.5]}, index=[7, 3])
    data = FRAME.astype({"c": "category"}), pd.Series(np.asarray(DATA[1]), FRAME.index)
    run = fit(
        ITEMS[:2],
        loss,
        optax.sgd,
        data,
        epochs=2,
        hyper=settings,
        batch_size=pd.Series([23, 30], index=[1, 0]),
        validation=[(FRAME.astype({"c": "Int64"}), data[1])],
    )
    arrays = FRAME.to_numpy(np.float32), DATA[1]
    member, _ = train_alone(ITEMS[1], optax.sgd(0.2, 0.5), [arrays] * 2)
    assert_close((run.members[1], run.scores[1]), (member, loss(member, arrays, None)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hyper": {"decay": [0, 1, 2]}}, r"Nothing takes hyper\['decay'\]"),
        ({"hyper": {"x": [0, 1, 2]}, "loss": lambda m, b, k, *, x=0: x}, "with no default"),
        ({"hyper": {"x": [0, 1, 2]}, "loss": lambda m, b, k, *, x: int(x)}, "traced, but `loss`"),
        ({"hyper": pd.DataFrame({"kind": list("abc")})}, "Column 'kind' of hyper"),
        ({"hyper": {"x": [np.ones(2), np.ones(3), np.ones(3)]}}, r"hyper\['x'\].*member 1"),
        ({"data": (FRAME.assign(city="Oslo"), DATA[1])}, r"Column 'city' of data\[0\]"),
        ({"validation": (FRAME, pd.Series(["a"] * 23, name="y"))}, r"'y' of validation\[1\]"),
        ({"batch_size": [2, 3]}, "`batch_size` has 2 values.*3 members"),
        ({"batch_size": [2, 0, 3]}, r"batch_size\[1\]` must be at least 1"),
        ({"batch_size": [2, 2.5, 3]}, r"batch_size\[1\]` must be a whole number"),
        ({"batch_size": [2, [2], 3]}, r"batch_size\[1\]` must be a whole number"),
        ({"steps_per_epoch": 0}, "`steps_per_epoch` must be at least 1"),
        ({"rows": [[0], [True], [1]]}, "`rows` must be integer.*member 1"),
        ({"validation": DATA, "validation_rows": [[0], [1], []]}, r"validation_rows\[2\] is empty"),
        ({"validation_rows": [[0]] * 3}, "`validation_rows` needs `validation`"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"members": ITEMS, "loss": loss, "optimizer": ADAM, "data": DATA, "epochs": 1}
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**{**arguments, **changes}, callback=lambda _: pytest.fail("it trained"))
