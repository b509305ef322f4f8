"""Members cut into blocks, which threads take in turn, behave as they do one by one."""

import dataclasses
import os
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import proclimits
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import abreast as ab
from abreast.mapping.plan import _blocks
from tests.hardware import only_on_a_cpu
from tests.helpers import assert_close, compilations
from tests.training.loops import train_alone
from tests.training.problems import BATCHES, DATA, fit, loss, network

pytestmark = only_on_a_cpu("only a CPU uses threads")
ITEMS = [network(i) for i in range(7)]


def use_cores(patch, count):
    patch.setattr(os, "sched_getaffinity", lambda _: set(range(count)), raising=False)
    patch.setattr(proclimits, "get_cpu_limit", lambda: None)


@pytest.fixture(autouse=True, scope="module")
def three_cores_and_blocks_of_three():
    """Seven members then make three blocks, the last with two rows of padding."""
    with pytest.MonkeyPatch.context() as patch:
        use_cores(patch, 3)
        patch.setattr(_blocks, "_block_size", lambda members, _: min(members, 3))
        yield


@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_cores(monkeypatch):
    results = []
    for cores in (1, 2, 5):
        use_cores(monkeypatch, cores)
        run = fit(ITEMS, loss, optax.sgd(0.1, 0.9), DATA, epochs=3, batch_size=8)
        assert "blocks of 3" in run.plan.reason
        results.append((run.members, run.history, run.optimizer_state(6)))
    for result in results[1:]:
        assert_close(result, results[0], tolerance=0)


def test_threads_keep_64_bits():
    def shrink(state, key):
        return state * (1 - 1e-12), {"loss": state}

    with jax.enable_x64():
        run = ab.iterate(shrink, list(np.arange(1.0, 8)), steps=2, progress=False)
    resumed = run.resume(1)  # outside the block
    with jax.enable_x64():
        expected = np.outer((1 - 1e-12) ** np.arange(4), np.arange(1.0, 8))
        assert_close(resumed.history["loss"], expected[:3], 1e-15)
        assert_close(np.array(list(resumed.members)), expected[3], 1e-15)


def test_the_reader_of_a_stream_keeps_the_callers_settings():
    seen = []

    def batches():
        for _ in range(3):
            seen.append((threading.current_thread(), jax.default_matmul_precision.value))
            yield BATCHES[0]

    with jax.default_matmul_precision("float32"):
        run = fit(ITEMS, loss, optax.sgd(0.1), batches(), epochs=1)
    assert seen[-1][0] is not threading.current_thread()
    assert [precision for _, precision in seen] == ["float32"] * 3
    assert_close(run.members[6], train_alone(ITEMS[6], optax.sgd(0.1), BATCHES[:1] * 3)[0])


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["callback", "stream"])
def test_an_error_leaves_no_thread_behind(error, place):
    def fail(here):
        during.update(threading.enumerate())
        if here == place:
            raise error("on purpose")

    def batches():
        yield from BATCHES[:1] * 6
        fail("stream")

    during, before = set(), set(threading.enumerate())
    with pytest.raises(error, match="on purpose"):
        fit(ITEMS, loss, optax.sgd(0.1), batches(), epochs=1, callback=lambda _: fail("callback"))
    lanes = [thread for thread in during - before if thread.name.startswith("abreast")]
    assert lanes and not any(thread.is_alive() for thread in lanes)
    for thread in set(threading.enumerate()) - before:
        if not thread.name.startswith(("Dummy", "tqdm")) and "tqdm" not in type(thread).__module__:
            thread.join(10)  # a reader is told to end, but not waited for
            assert not thread.is_alive()


@pytest.mark.parametrize("count", [3, 7])
def test_arrays_that_the_caller_holds_are_never_used_up_or_changed(count):
    members, data, held = ab.Members(ITEMS[:count]), jax.tree.map(np.array, DATA), []
    optimizer, newcomer = optax.sgd(0.1, 0.9), jax.tree.map(np.array, network(9))

    def hold(value):
        held.append((value, jax.tree.map(np.array, value)))

    def callback(epoch):
        hold(epoch.members)
        if epoch.number == 1:
            epoch.replace(0, newcomer)

    hold((members, data, newcomer))
    run = fit(members, loss, optimizer, data, epochs=3, callback=callback)
    hold((run.members, run.history, run.optimizer_state(0)))
    first, second = run.resume(2), run.resume(2)
    assert_close(first.members[0], train_alone(network(9), optimizer, [DATA] * 3)[0], 1e-4)
    assert_close((first.members, first.history), (second.members, second.history), tolerance=0)
    for value, copy in held:
        assert_close(value, copy, tolerance=0)


# Members walk up with momentum, are scored by the distance to a goal, and fail beyond a cliff.
CLIFF, EPOCHS = 12, 9


@dataclasses.dataclass
class Walker:
    """The oracle, in plain Python."""

    goal: int
    step: float = 1.0
    w: float = 0.0
    speed: float = 0.0
    best: tuple[float, float] | None = None  # a score, and where it stood
    waited: int = 0
    status: str = ""

    def walk(self, patience):
        if not self.status and self.w > CLIFF:
            self.status = "failed"
        if self.status:
            return np.nan
        self.speed = 1 + self.speed / 2
        self.w += self.step * self.speed
        score, self.waited = abs(self.w - self.goal), self.waited + 1
        if self.best is None or score < self.best[0]:
            self.best, self.waited = (score, self.w), 0
        if self.waited >= patience:
            self.status = "stopped"
        return score


def after_event(walkers, action, index, other):
    old = walkers[index]
    if action == "stop":
        return dataclasses.replace(old, status=old.status or "stopped")
    if action == "member":
        return Walker(other, old.step)
    if action == "hyper":
        speed = 0 if old.status == "failed" else old.speed
        return dataclasses.replace(old, step=other / 2, speed=speed, waited=0, status="")
    if walkers[other].status == "failed" or other == index:
        return old
    return dataclasses.replace(walkers[other], best=None, waited=0, status="")


def walker(goal):
    return {"w": np.float32(0), "goal": np.int32(goal)}


def send_event(epoch, action, index, other):
    if action == "stop":
        epoch.stop([index])
    elif action == "member":
        epoch.replace(index, walker(other))
    elif action == "hyper":
        epoch.replace(index, hyper={"step": other / 2})
    else:
        epoch.replace(index, source=other)


def climb(member, batch, key):
    return jnp.where(member["w"] > CLIFF, jnp.nan, -member["w"])


def distance(member, batch, key):
    return abs(member["w"] - member["goal"].astype(float))


INDICES = st.integers(0, 6)
ACTIONS = st.sampled_from(["stop", "member", "hyper", "source"])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 20), min_size=7, max_size=7),
    st.integers(1, 3),
    st.lists(st.tuples(st.integers(0, EPOCHS - 1), ACTIONS, INDICES, INDICES), max_size=8),
)
@example(
    [1, 20, 1, 1, 9, 1, 20],
    1,
    [(2, "source", 0, 6), (3, "member", 2, 5), (4, "stop", 4, 0), (7, "hyper", 3, 1)],
)
def test_patience_failing_stopping_and_replacing_equal_a_loop_and_compile_nothing(
    goals, patience, events
):
    walkers, scores, sent = [Walker(goal) for goal in goals], np.full((EPOCHS, 7), np.nan), []
    for number in range(EPOCHS):
        scores[number] = [each.walk(patience) for each in walkers]
        for when, action, index, other in events:
            if when == number:
                new = after_event(walkers, action, index, other)
                sent += [(when, action, index, other)] * (new is not walkers[index])
                walkers[index] = new
        if all(each.status for each in walkers):
            break

    def callback(epoch):
        compiled.append(len(seen))
        for when, *event in sent:
            if when == epoch.number:
                send_event(epoch, *event)

    compiled = []
    with compilations() as seen, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Members .* stopped being finite")
        run = fit(
            [walker(goal) for goal in goals],
            climb,
            lambda step: optax.sgd(step, momentum=0.5),
            np.zeros(1),
            epochs=EPOCHS,
            hyper={"step": [1.0] * 7},
            validation=np.zeros(1),
            validation_loss=distance,
            patience=patience,
            callback=callback,
        )
        assert len(seen) == compiled[0]
    assert "blocks of 3" in run.plan.reason
    assert_close(run.history["validation"], scores)
    best = [each.best or (np.nan, each.w) for each in walkers]
    assert_close(run.scores, np.array(best)[:, 0])
    expected = [{"w": w, "goal": each.goal} for each, (_, w) in zip(walkers, best, strict=True)]
    assert_close(list(run.members), expected)
    assert run.hyper["step"].tolist() == [each.step for each in walkers]
    for status in ("failed", "stopped"):
        assert getattr(run, status) == [i for i, w in enumerate(walkers) if w.status == status]
