import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import assert_close
from tests.training.loops import train_alone
from tests.training.problems import BATCHES, DATA, ITEMS, Batches, fit, loss, network, walk


@pytest.mark.parametrize("data", [BATCHES, Batches(), grain.MapDataset.source(BATCHES)], ids=type)
def test_batches_train_as_plain_optax_does(data):
    run = fit(ITEMS, loss, optax.adam(0.1), data, epochs=2, validation=data)
    expected, losses = train_alone(ITEMS[1], optax.adam(0.1), BATCHES * 2)
    assert_close(run.members[1], expected, 1e-4)
    assert_close(run.history["loss"][:, 1], losses.reshape(2, 3) @ np.array([10, 10, 3]) / 23, 1e-4)
    assert_close(run.history["validation"][1, 1], loss(expected, DATA, None), 1e-4)


def test_a_loader_may_refill_its_buffers():
    class Refilling:
        def __iter__(self):
            for batch in batches:
                for buffer, values in zip(buffers, batch, strict=True):
                    buffer[:] = values
                yield buffers

    batches = [jax.tree.map(lambda x, i=i: x[i : i + 4], DATA) for i in range(0, 20, 4)]
    buffers = jax.tree.map(np.zeros_like, batches[0])
    run = fit(ITEMS, loss, optax.adam(0.1), Refilling(), epochs=2, validation=Refilling())
    assert_close(run.members[1], train_alone(ITEMS[1], optax.adam(0.1), batches * 2)[0], 1e-4)


def test_a_stream_is_read_only_a_little_ahead():
    trained, leads = [], []

    def batches():
        for i in range(30):
            leads.append(i - len(trained))
            yield BATCHES[0]

    def noting(member, batch, key):
        jax.debug.callback(lambda: trained.append(1))
        return loss(member, batch, key)

    fit(ITEMS[:1], noting, optax.sgd(0.1), batches(), epochs=1)
    assert len(trained) == 30 and max(leads) <= 5


class Failing:
    def __iter__(self):
        yield BATCHES[0]
        raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("data", "changes", "message"),
    [
        (iter(BATCHES), {}, "one-shot"),
        ([], {}, "no batches"),
        ([DATA[1], DATA[1]], {}, "inputs and targets, or batches"),
        (BATCHES, {"batch_size": 2}, "already in batches"),
        ([BATCHES[0], (DATA[0], DATA[1][1:])], {}, r"data\[1\]\[1\] has 22"),
        (Failing(), {}, "the disk is gone"),
        (DATA, {"patience": 1}, "needs `validation`"),
    ],
)
def test_bad_input(data, changes, message):
    with pytest.raises((ValueError, OSError), match=message):
        fit(ITEMS, loss, optax.sgd(0.1), data, epochs=2, **changes)


def test_each_member_stops_on_its_own_and_keeps_its_best(tmp_path):
    run = walk([2, 99, 1, 5, 1, 1], epochs=10, patience=2)
    assert [member["w"] for member in run.members] == [2, 10, 1, 5, 1, 1]
    assert (~np.isnan(run.history["validation"])).sum(0).tolist() == [4, 10, 3, 7, 3, 3]
    assert run.stopped == [0, 2, 3, 4, 5]
    assert run.ranking[-1] == 1 and [member["goal"] for member in run.best(2)] == [2, 1]
    assert str(run).splitlines()[1].split() == ["0", "1", "0", "4", "stopped"]
    assert len(run.plot(tmp_path / "curves.png").axes) == 2 and (tmp_path / "curves.png").exists()


def test_a_stopped_member_no_longer_moves():
    seen = []
    walk([1, 99, 99], epochs=5, patience=1, callback=lambda e: seen.append(e.members[0]["w"]))
    assert seen == [1, 2, 2, 2, 2]


def test_a_callback_can_revive_a_stopped_member():
    def revive(epoch):
        if epoch.number == 4:
            epoch.replace(0, {"w": jnp.zeros(()), "goal": jnp.array(99)}, hyper={"step": 3.0})

    run = walk([1, 99], epochs=7, patience=1, callback=revive)
    assert [member["w"] for member in run.members] == [6, 7] and run.hyper["step"].tolist() == [
        3,
        1,
    ]


def test_a_replaced_member_brings_its_optimizer_state():
    def replace(epoch):
        if epoch.number == 1:
            assert epoch.history["loss"].shape == (2, 3)
            epoch.replace(0, source=1)
            epoch.replace(2, network(9))
            with pytest.raises(ValueError, match="cannot change a member's kind"):
                epoch.replace(2, network(9, width=2))

    run = fit(ITEMS, loss, optax.adam(0.1), DATA, epochs=4, callback=replace)
    assert_close(run.members[0], train_alone(ITEMS[1], optax.adam(0.1), [DATA] * 4)[0], 1e-4)
    assert_close(run.members[2], train_alone(network(9), optax.adam(0.1), [DATA] * 2)[0], 1e-4)


def test_each_fold_is_scored_on_its_own_rows():
    rows = np.arange(21).reshape(3, 7)
    run = fit(
        ITEMS,
        loss,
        optax.sgd(0.1),
        DATA,
        epochs=1,
        batch_size=5,
        rows=np.roll(rows, 1, axis=0),
        validation=DATA,
        validation_rows=rows,
    )
    assert_close(run.scores[2], loss(run.members[2], (DATA[0][14:21], DATA[1][14:21]), None))
