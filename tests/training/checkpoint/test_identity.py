"""A resumed run ends as a fresh one does, or the folder is refused."""

import itertools
import json
import signal
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast as ab
from abreast.training.checkpoint._digests import digest, levelled_summary
from tests.helpers import assert_close
from tests.training.problems import DATA, fit

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
slow = pytest.mark.slow
X, Y = (np.asarray(x[:12]) for x in DATA)
START = np.float32([0.3, -0.2, 0.1])


def error(member, batch, key):
    return jnp.mean((batch[0] @ member["w"] - batch[1]) ** 2)


def line(folder, epochs, **changes):
    """The run, and the epochs that it took."""
    taken = []
    arguments = {"members": [{"w": START}], "loss": error, "optimizer": optax.sgd(0.05)}
    arguments |= {"data": (X, Y), "callback": lambda epoch: taken.append(epoch.number), **changes}
    return fit(**arguments, epochs=epochs, checkpoint=folder), taken


def by_hand(batches, rate=lambda step: 0.05):
    w = START
    for step, (x, y) in enumerate(batches):
        w = w - rate(step) * 2 * x.T @ (x @ w - y) / len(x)
    return {"w": w}


def in_batches(x=X, y=Y):
    return [(x[i : i + 4], y[i : i + 4]) for i in (0, 4, 8)]


def corrected(array):
    return np.concatenate([array[:-1], array[-1:] + 0.001])


def move_elsewhere(folder):
    path = folder / "abreast_run.json"
    manifest = json.loads(path.read_text())
    manifest["run"]["platform"] = "jax 0.1 on tpu"
    for record in itertools.chain.from_iterable(manifest["run"]["functions"].values()):
        record["trace"] = "lowered otherwise"
    path.write_text(json.dumps(manifest))


class Loader:
    """`batches(n)` gives those of pass `n`."""

    def __init__(self, batches, start=0):
        self.batches, self.passes = batches, itertools.count(start)

    def __iter__(self):
        return iter(self.batches(next(self.passes)))


def reshuffled(number, y=Y):
    order = np.random.default_rng(number).permutation(12)
    return in_batches(X[order], y[order])


@settings(max_examples=25)
@given(st.lists(st.integers(1, 4), max_size=3), st.data())
def test_a_digest_follows_each_value_and_not_the_layout(shape, data):
    array = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    alike = array, np.array(array, order="F"), array.astype(">f8"), jnp.asarray(array)
    assert len({digest([each], is_by_value=True) for each in alike}) == 1
    changed, place = array.copy(), data.draw(st.integers(0, array.size - 1))
    changed.flat[place] = np.nextafter(array.flat[place], np.float32(9))
    assert digest([changed], is_by_value=True) != digest([array], is_by_value=True)


def test_mapped_data_is_not_copied_whole(tmp_path):
    table = np.memmap(tmp_path / "table", np.int32, "w+", shape=(2000, 2000))
    tracemalloc.start()
    levelled_summary([table, table.T])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 2


@slow
@pytest.mark.parametrize("is_moved", [False, True])
def test_data_is_exact_but_weights_may_be_rounded(tmp_path, is_moved):
    def loss(member, table, key):
        return error(member, (table[:, :3], table[:, 3]), key)

    def call(epochs, y=Y, w=START):
        table = np.column_stack([X, y, np.full(12, 1.7e9)])
        member = {"w": w, "time": np.float32([1.7e9])}
        return line(tmp_path, epochs, loss=loss, data=table, members=[member])

    call(1)
    if is_moved:
        move_elsewhere(tmp_path)
    with pytest.raises(ValueError, match="differ: `data`"):
        call(2, y=corrected(Y))
    with pytest.raises(ValueError, match="differ: the initial weights"):
        call(2, w=START * 1.1)
    run, taken = call(2, w=np.nextafter(START, 9, dtype=np.float32))
    assert taken == [1]
    assert_close(run.members[0]["w"], by_hand([(X, Y)] * 2)["w"])


@slow
@pytest.mark.parametrize(
    ("stream", "saved", "options"),
    [
        (lambda y: in_batches(y=y), 1, {}),
        (lambda y: Loader(lambda _: in_batches(y=y)), 1, {}),
        (lambda y: Loader(lambda _: in_batches(y=y[::-1])), 2, {}),
        (lambda y: Loader(lambda number: reshuffled(number, y)), 2, {}),
        (
            lambda y: Loader(lambda _: itertools.cycle(in_batches(y=y[::-1]))),
            1,
            {"steps_per_epoch": 2},
        ),
    ],
    ids=["list", "last batch", "first batch", "reshuffled", "endless"],
)
def test_a_stream_with_one_other_target_is_refused(tmp_path, stream, saved, options):
    line(tmp_path, saved, data=stream(Y), **options)
    with pytest.raises(ValueError, match="differ: `data`"):
        line(tmp_path, saved + 1, data=stream(corrected(Y)), **options)
    assert line(tmp_path, saved + 1, data=stream(Y), **options)[1] == [saved]


@slow
@pytest.mark.parametrize("batches", [reshuffled, lambda number: reshuffled(number)[:2]])
def test_a_loader_may_reshuffle_and_drop_examples(tmp_path, batches):
    for start, stop in (0, 2), (2, 4):
        run, taken = line(tmp_path / "exact", stop, data=Loader(batches, start))
    assert taken == [2, 3]
    assert_close(run.members[0], by_hand(batch for n in range(4) for batch in batches(n)))
    for epoch in range(2):
        assert line(tmp_path / "any", epoch + 1, data=Loader(batches, 9 * epoch))[1] == [epoch]


@slow
@pytest.mark.parametrize("argument", ["data", "validation"])
def test_a_loader_that_dies_with_the_signal_does_not_stop_the_save(tmp_path, argument):
    def dying(number):
        yield from in_batches()[:2]
        if number == 1:
            signal.raise_signal(signal.SIGTERM)
            dead.append(number)
            signal.raise_signal(signal.SIGCHLD)
            dead.clear()
            raise RuntimeError("a worker has exited")
        yield in_batches()[2]

    def on_child(*_):
        if dead:  # other children end too, such as a GPU's compiler
            raise RuntimeError("a worker was killed")

    dead, previous = [], signal.signal(signal.SIGCHLD, on_child)
    try:
        with pytest.raises(SystemExit):
            line(tmp_path, 3, checkpoint_every=9, **{argument: Loader(dying)})
        assert signal.getsignal(signal.SIGCHLD) is on_child
    finally:
        signal.signal(signal.SIGCHLD, previous)
    run, taken = line(tmp_path, 3, **{argument: Loader(dying, 2)})
    assert taken == [1, 2]
    assert_close(run.members[0], by_hand(3 * (in_batches() if argument == "data" else [(X, Y)])))
    assert_close(run.history, line(None, 3, **{argument: in_batches()})[0].history)


@slow
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_schedule_may_differ_only_after_the_saved_steps(tmp_path, is_moved):
    def call(epochs, drop):
        optimizer = optax.sgd(optax.piecewise_constant_schedule(0.001, {drop: 0.1}))
        return line(tmp_path, epochs, optimizer=optimizer, data=in_batches(), steps_per_epoch=150)

    call(2, drop=300)
    if is_moved:
        move_elsewhere(tmp_path)
    with pytest.raises(ValueError, match="`optimizer`, within the 300 steps"):
        call(3, drop=299)
    run, taken = call(3, drop=400)
    assert taken == [2]
    assert_close(run.members[0], by_hand(in_batches() * 150, lambda t: 1e-3 if t < 400 else 1e-4))
    with pytest.raises(ValueError, match="`optimizer`, within the 450 steps"):
        call(4, drop=300)


@slow
def test_an_optimizer_that_needs_true_shapes_is_followed_too(tmp_path):
    def call(epochs, limit):
        mixing = optax.stateless(lambda updates, _: {"w": np.eye(3) @ updates["w"]})
        optimizer = optax.chain(mixing, optax.clip(limit), optax.sgd(0.05))
        return line(tmp_path, epochs, optimizer=optimizer)

    call(1, 50)
    with pytest.raises(ValueError, match="`optimizer`"):
        call(2, 60)
    assert call(2, 50)[1] == [1]


@slow
def test_a_loss_may_be_reworded_but_not_changed_out_of_sight(tmp_path):
    def huber(delta, mean=jnp.mean):
        return lambda member, batch, key: mean(
            optax.huber_loss(batch[0] @ member["w"], batch[1], delta=delta)
        )

    line(tmp_path, 1, loss=huber(50))
    for loss in huber(60), huber(50, lambda x: jnp.minimum(x, 99).mean()):
        with pytest.raises(ValueError, match="numbers or branches in `loss`"):
            line(tmp_path, 2, loss=loss)
    assert line(tmp_path, 2, loss=huber(50, lambda x: (2 * x).sum() / 2 / len(x)))[1] == [1]


@slow
def test_a_step_may_differ_only_after_the_saved_steps(tmp_path):
    def call(steps, turn):
        def step(state, key):
            time, place = state
            place += jnp.where(time < turn, 1, -1) * (1 + 0 * jax.random.normal(key))
            return (time + 1, place), {"place": place}

        states = [(np.int32(0), np.float32(0))]
        return ab.iterate(step, states, steps=steps, checkpoint=tmp_path, progress=False)

    call(4, turn=4)
    with pytest.raises(ValueError, match="numbers or branches in `step`"):
        call(6, turn=3)
    assert call(6, turn=5).history["place"][:, 0].tolist() == [1, 2, 3, 4, 5, 4]


@slow
def test_a_step_that_amplifies_rounding_resumes_elsewhere(tmp_path):
    def call(start, rate=3.9):
        def step(x, key):
            return jax.lax.fori_loop(0, 99, lambda _, x: rate * x * (1 - x), x), {}

        ab.iterate(step, [np.float32(start)], steps=1, checkpoint=tmp_path, progress=False)

    call(0.3)
    move_elsewhere(tmp_path)
    with pytest.raises(ValueError, match="`step`"):
        call(0.3, rate=3.8)
    call(0.3000001)


@slow
def test_a_metric_is_measured_again_on_the_saved_weights(tmp_path):
    def call(epochs, limit):
        def large(outputs, data):
            return np.mean(np.abs(outputs) > limit)

        metrics = {"large": large, "noisy": lambda *_: next(draws)}
        scoring = {"predict": lambda member, batch: batch[0] @ member["w"], "metrics": metrics}
        scoring |= {"validation": (X, Y), "monitor": "large", "mode": "max"}
        return line(tmp_path, epochs, members=[{"w": 0 * START}], **scoring)

    draws = itertools.count()
    call(3, 0.1)
    with pytest.raises(ValueError, match=r"differ: metrics\['large'\]\."):
        call(4, 5)  # before any training, both give 0
    assert call(4, 0.1)[1] == [3]
