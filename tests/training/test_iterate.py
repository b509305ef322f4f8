"""`iterate` against a Python loop over members and steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast as ab
from tests.helpers import assert_close, keys, normal

RATES = [0.1, 0.2, 0.3, 0.4]
STATES = [
    {"x": normal(i, width), "key": jax.random.key(10 + i), "count": np.int32(i), "gain": gain}
    for i, (width, gain) in enumerate(zip([3, 2, 3, 3], np.float32([1, 2, 3, 4]), strict=True))
]
ALIKE = [STATES[i] for i in (0, 2, 3, 0)]


def wander(state, key, *, rate):
    kept, used = jax.random.split(state["key"])
    noise = jax.random.uniform(key) + state["gain"] * jax.random.uniform(used)
    x = (1 - rate) * state["x"] + noise
    report = {"size": (x**2).mean(), "count": state["count"], "is_high": noise > 1}
    return {**state, "x": x, "key": kept, "count": state["count"] + 1}, report


compiled_wander = jax.jit(wander)


def iterate(*args, **kwargs):
    return ab.iterate(*args, **{"progress": False, **kwargs})


def wandering(states=STATES, **kwargs):
    return iterate(wander, states, **{"hyper": {"rate": RATES}, "rng": 5, **kwargs})


def alone(state, member, ends, rate=None, start=0):
    """The last state, and the means of each report over the steps up to each of `ends`."""
    key, reports = jax.random.fold_in(jax.random.key(5), member), []
    for t in range(start, ends[-1]):
        state, report = compiled_wander(
            state, jax.random.fold_in(key, t), rate=rate or RATES[member]
        )
        reports.append(report)
    cuts = [end - start for end in ends[:-1]]
    columns = {name: np.array([report[name] for report in reports], float) for name in reports[0]}
    return state, {n: np.array([x.mean() for x in np.split(c, cuts)]) for n, c in columns.items()}


def column(run, member):
    return {name: rows[:, member] for name, rows in run.history.items()}


def assert_equals_the_loop(run, states, ends):
    assert run.steps.tolist() == ends
    for i, state in enumerate(states):
        assert_close((run.members[i], column(run, i)), alone(state, i, ends))


@pytest.fixture(scope="module")
def run():
    return wandering(steps=7, report_every=3, monitor="size", mode="max")


@pytest.mark.slow
def test_equals_a_loop_over_two_kinds_with_a_short_last_report(run):
    assert_equals_the_loop(run, STATES, [3, 6, 7])
    assert list(run.history) == ["size", "count", "is_high"]
    assert jax.tree.map(lambda x: x.dtype, run.members[1]) == {
        name: x.dtype for name, x in STATES[1].items()
    }
    assert (run.failed, run.stopped) == ([], [])


def test_monitor_ranks_by_the_last_report(run):
    sizes = np.array([alone(state, i, [6, 7])[1]["size"][1] for i, state in enumerate(STATES)])
    assert_close((run.scores, run.metrics["count"]), (sizes, np.arange(6, 10)))
    assert run.ranking == np.argsort(-sizes).tolist()
    assert_close(run.best()[0], run.members[int(sizes.argmax())])
    header, first, *_ = (line.split() for line in str(run).splitlines())
    assert header == ["member", "rate", "size", "count", "is_high", "steps", "status"]
    assert (first[0], first[-1]) == (str(sizes.argmax()), "7")
    frame = run.to_frame()
    assert frame["step"].tolist() == [3, 6, 7] * 4
    assert_close(frame["size"].to_numpy(), run.history["size"].T.ravel())
    with pytest.raises(ValueError, match="no optimizer of its own"):
        run.optimizer_state(0)


def test_resume_goes_on_from_each_members_own_step(run):
    assert_equals_the_loop(run.resume(2), STATES, [3, 6, 7, 10, 13])
    later = run.resume(1, only=[0, 1]).resume(1)
    assert_close((later.members[0], column(later, 0)), alone(STATES[0], 0, [3, 6, 7, 10, 13]))
    state, history = alone(STATES[2], 2, [3, 6, 7, 10])
    history = {name: np.insert(values, 3, np.nan) for name, values in history.items()}
    assert_close((later.members[2], column(later, 2)), (state, history))
    assert_equals_the_loop(run, STATES, [3, 6, 7])


@settings(max_examples=6)
@given(st.integers(0, 450), st.none() | st.integers(1, 500))
def test_each_report_is_the_mean_of_its_steps(steps, report_every):
    def count(state, key):
        return state + 1, {"loss": state}

    run = iterate(count, [np.int32(0), np.int32(7)], steps=steps, report_every=report_every)
    every = report_every or max(1, steps // 100)
    parts = [range(steps)[start : start + every] for start in range(0, steps, every)]
    assert run.steps.tolist() == [part.stop for part in parts]
    assert_close(run.history["loss"], np.add.outer([np.mean(part) for part in parts], [0, 7]))
    assert (list(run.members), run.monitor) == ([steps, steps + 7], "loss")


def test_one_key_a_member_and_nothing_to_report():
    def draw(state, key):
        return jax.random.key_data(key), {}

    own = keys(2, seed=3)
    run = iterate(draw, [np.zeros(2, np.uint32)] * 2, steps=4, rng=own)
    for state, key in zip(run.members, own, strict=True):
        assert state.tolist() == jax.random.key_data(jax.random.fold_in(key, 3)).tolist()
    assert run.history == {} and "member" in str(run)
    with pytest.raises(ValueError, match="Nothing ranks these members"):
        run.best()


def test_a_failed_member_keeps_its_last_good_state():
    def fall(state, key):
        height = state["height"] - 1
        new = {**state, "height": height, "log": jnp.log(height.astype(float))}
        return {**new, "record": jnp.where(height == 7, 0, state["record"])}, {"loss": height}

    start = {"log": np.float32(0), "record": np.float32(-np.inf)}
    states = [{**start, "height": np.int32(height)} for height in (9, 4, 20, 1)]
    with pytest.warns(RuntimeWarning) as caught:
        run = iterate(fall, states, steps=6, report_every=2)
    assert [str(warning.message).partition(".")[0] for warning in caught] == [
        "Members [3] stopped being finite in steps 0 to 1",
        "Members [1] stopped being finite in steps 2 to 3",
    ]
    assert run.failed == [1, 3] and run.ranking[:2] == [0, 2]
    expected = [(3, 0), (1, -np.inf), (14, -np.inf), (1, -np.inf)]
    assert_close(
        list(run.members), [{"height": h, "log": np.log(h), "record": r} for h, r in expected]
    )
    assert_close(run.history["loss"][:, 1], np.array([2.5, np.nan, np.nan]))


def test_a_callback_sees_stops_and_replaces_members():
    seen = []

    def meddle(epoch):
        seen.append((epoch.number, epoch.members, epoch.history["size"].shape))
        if epoch.number == 0:
            epoch.stop(1)
            epoch.replace(0, source=2, hyper={"rate": 0.9})
            epoch.replace(3, ALIKE[1])
        if epoch.number == 1:
            epoch.stop()

    run = wandering(ALIKE, steps=8, report_every=2, callback=meddle)
    assert [(number, shape) for number, _, shape in seen] == [(0, (1, 4)), (1, (2, 4))]
    halfway = [alone(state, i, [2])[0] for i, state in enumerate(ALIKE)]
    assert_close(list(seen[0][1]), halfway)
    expected = [
        alone(halfway[2], 0, [4], rate=0.9, start=2)[0],
        halfway[1],
        alone(ALIKE[2], 2, [4])[0],
        alone(ALIKE[1], 3, [4], start=2)[0],
    ]
    assert_close((list(run.members), run.hyper["rate"]), (expected, np.array([0.9, *RATES[1:]])))
    assert run.stopped == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_checkpoint_resumes_on_a_mesh_and_refuses_another_step(tmp_path):
    wandering(ALIKE, steps=3, report_every=2, checkpoint=tmp_path)
    mesh, seen = jax.sharding.Mesh(jax.devices("cpu")[:3], "members"), []
    more = {"steps": 7, "report_every": 2, "checkpoint": tmp_path}
    run = wandering(ALIKE, **more, mesh=mesh, callback=lambda epoch: seen.append(epoch.number))
    assert seen == [2, 3]
    assert_equals_the_loop(run, ALIKE, [2, 3, 5, 7])
    assert_equals_the_loop(run.resume(1), ALIKE, [2, 3, 5, 7, 9])

    def faster(state, key, *, rate):
        return wander(state, key, rate=2 * rate)

    with pytest.raises(ValueError, match="differ: `step`"):
        iterate(faster, ALIKE, hyper={"rate": RATES}, rng=5, **more)


def test_a_shared_array_is_read_and_may_not_change():
    items = [{"x": np.float32(i), "table": normal(0, 3)} for i in range(2)]
    states = ab.Members(items, shared=lambda path: "table" in path)
    run = iterate(lambda s, key: ({**s, "x": s["x"] + s["table"].sum()}, {}), states, steps=2)
    assert_close(run.members[1], {**items[1], "x": 1 + 2 * items[1]["table"].sum()})
    with pytest.raises(ValueError, match=r"`step` changes \['table'\], which is shared"):
        iterate(lambda s, key: ({**s, "table": s["table"] + 1}, {}), states, steps=2)


def changing(name, change):
    return {"step": lambda state, key: ({**state, name: change(state[name])}, {})}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": 3}, "`step` must be a function"),
        ({"states": []}, "`states` is empty"),
        ({"steps": -1}, "`steps` must be at least 0"),
        ({"report_every": 0}, "`report_every` must be at least 1"),
        ({"step": lambda s, key: s}, r"`step` must return \(state, .*member 0"),
        ({"step": lambda s, key: (s, {"x": s["x"]})}, r"member 0 'x' is float32\[3\]"),
        ({"step": lambda s, key: (s, {"key": key})}, "real scalars.*member 0 'key'"),
        ({"step": lambda s, key: (s, {str(len(s["x"])): 0})}, r"\['2'\] for member 1"),
        ({"step": lambda s, key: ({"x": s["x"]}, {})}, r"member 0 it has nothing at \['count'\]"),
        (changing("x", lambda x: jnp.resize(x, 3)), r"\['x'\] of member 1 from float32\[2\]"),
        (changing("count", lambda n: n / 2), r"\['count'\] of member 0 from int32"),
        (changing("x", lambda x: x * 1j), r"\['x'\] of member 0 from float32\[3\] into complex"),
        (changing("count", jax.random.key), r"\['count'\] of member 0 from int32"),
        ({"states": [np.False_], "step": lambda s, key: (s + 1, {})}, "member 0 from bool"),
        ({"states": [{"n": 0}], **changing("n", lambda n: n + 1)}, r"\['n'\].*jnp.asarray"),
        ({"hyper": {"speed": RATES}}, r"Nothing takes hyper\['speed'\]"),
        ({"step": wander, "hyper": {"rate": [1.0]}}, r"hyper\['rate'\] has 1 values.*4 members"),
        ({"step": lambda s, key, n: (s, {"n": int(n)}), "hyper": {"n": RATES}}, "are traced"),
        ({"monitor": "reward"}, r"`monitor` is 'reward'.*\['size'\]"),
        ({"mode": "max"}, "needs `monitor`"),
        ({"callback": "print"}, "`callback` must be a function"),
        ({"checkpoint_every": 2}, "needs `checkpoint`"),
        ({"rng": keys(3)}, "one key for each of the 4 members"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"step": lambda state, key: (state, {"size": 0}), "states": STATES, "steps": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        iterate(**{**arguments, **changes})


def test_a_state_is_not_narrowed_behind_the_steps_back():
    with pytest.raises(ValueError, match=r"member 0 from int8\[\] into int32\[\]"):
        ab.iterate(lambda count, key: (count + jnp.int32(300), {}), [np.int8(0)], steps=1)
