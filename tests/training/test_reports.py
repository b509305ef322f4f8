"""A run's table, figure and DataFrame."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast as ab
from tests.training.problems import walk


def iterate(step, members=2, **options):
    return ab.iterate(step, [np.float32(0)] * members, progress=False, **options)


def test_a_plot_draws_names_as_text_and_powers_of_ten_as_formulas(tmp_path):
    def step(state, key, **hyper):
        return state + 1, {"usd_$_to_$": state, "loss": 10**state}

    run = iterate(step, steps=4, hyper={"_$_a_$": [0.99999, 0.999999]})
    first, second = run.plot(tmp_path / "run.png").axes
    assert first.get_ylabel() == "usd_$_to_$"
    assert not first.yaxis.label.get_parse_math()
    assert all(label.get_parse_math() for label in second.get_yticklabels())
    legend = [text.get_text() for text in second.get_legend().get_texts()]
    assert legend == ["_$_a_$=0.99999", "_$_a_$=1"]


def test_a_table_has_a_line_for_each_member_and_tells_values_apart():
    run = iterate(lambda x, key, **_: (x, {"a\nb": x}), steps=1, hyper={"g": [0.99999, 0.999999]})
    heading, *lines = (line.split() for line in run.table().splitlines())
    assert heading == ["member", "g", "a\\nb", "steps", "status"]
    assert [line[1] for line in lines] == ["0.99999", "1"]


@settings(max_examples=10)
@given(st.lists(st.sampled_from([np.nan, np.nan, 1.0, 4.0]), min_size=16, max_size=16))
def test_a_nan_is_nothing_to_report(values):
    def step(state, key):
        return (state[0] + 1, state[1]), {"return": state[1][state[0]]}

    returns = np.float32(values).reshape(2, 8)
    states = [(np.int32(0), each) for each in returns]
    run = ab.iterate(step, states, steps=8, report_every=3, monitor="return", progress=False)
    for member, each in enumerate(returns):
        parts = [part[~np.isnan(part)] for part in np.split(each, [3, 6])]
        means = [part.mean() if part.size else np.nan for part in parts]
        last = [np.nan, *(mean for mean in means if not np.isnan(mean))][-1]
        np.testing.assert_allclose(run.history["return"][:, member], means, 1e-6)
        np.testing.assert_allclose(run.scores[member], last, 1e-6)
    assert [line.split()[2] for line in run.table().splitlines()[1:]] == ["8", "8"]


def test_a_new_member_does_not_inherit_a_score():
    def step(time, key):
        return time + 1, {"return": jnp.where(time == 0, 7, jnp.nan), "time": time}

    def replace(epoch):
        if epoch.number == 0:
            epoch.replace(1, np.float32(5))

    run = iterate(step, steps=3, monitor="return", callback=replace)
    np.testing.assert_equal((run.scores, run.metrics["time"]), ([7, np.nan], [0, 6]))


def test_a_state_with_a_ref_is_refused():
    with pytest.raises(TypeError, match=r"states\[0\]\['n'\] is a Ref"):
        ab.iterate(lambda state, key: (state, {}), [{"n": jax.new_ref(jnp.zeros(()))}], steps=1)


def test_each_row_of_a_frame_has_the_hyper_that_it_ran_with(tmp_path):
    def change(epoch):
        if epoch.number == 0:
            epoch.replace(1, hyper={"rate": 9})
            epoch.replace(1, hyper={"rate": 2.5})
        if epoch.number == 2:
            epoch.replace(0, source=1)

    def step(state, key, *, rate):
        return state, {"used": rate}

    for steps in (2, 3):
        given = {"hyper": {"rate": [1, 2]}, "callback": change, "checkpoint": tmp_path}
        run = iterate(step, steps=steps, **given)
    frame = pickle.loads(pickle.dumps(run.resume(1))).to_frame()
    assert frame["rate"].tolist() == frame["used"].tolist() == [1, 1, 1, 2.5, 2, 2.5, 2.5, 2.5]


def test_a_history_leaves_out_unused_rows_only_if_there_are_millions():
    for epochs, rows in (9, 9), (10**9, 4):
        run = walk([1, 2] * 32, epochs=epochs, patience=2)
        assert run.history["validation"].shape == (rows, 64)
        assert run.history["validation"][:4, 1].tolist() == [1, 0, 1, 2]


def test_a_history_grows_as_a_long_run_needs(monkeypatch):
    monkeypatch.setattr("abreast.training.run._history._SPARE_ENTRIES", 4)
    run = iterate(lambda x, key: (x + 1, {"x": x}), steps=19, report_every=2)
    assert run.history["x"][:, 0].tolist() == [*np.arange(0.5, 18, 2), 18]
