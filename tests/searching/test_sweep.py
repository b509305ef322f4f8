"""`sweep`, and `evaluate`, against Python loops."""

import collections
import functools
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import abreast as ab
from tests.fuzz.packs import poisoned
from tests.helpers import assert_close

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu}
CONFIGS = [
    {"width": 3, "activation": "tanh", "rate": 0.1, "noise": 0.5},
    {"width": 3, "activation": "tanh", "rate": 0.03, "noise": 0.2},
    {"width": 5, "activation": "relu", "rate": 0.2, "noise": 0.1},
]


def make(key, *, width):
    w = jax.random.normal(key, (2, width))
    return {"w": w, "moments": optax.adam(0).init(w)}


def error(w, key, activation, noise):
    x = 1 + noise * jax.random.normal(key, (4, 2))
    return jnp.mean((ACTIVATIONS[activation](x @ w) - 0.5) ** 2)


def step(state, key, *, activation, rate, noise):
    value, gradient = jax.value_and_grad(error)(state["w"], key, activation, noise)
    updates, moments = optax.adam(rate, b2=1 - noise / 1000).update(gradient, state["moments"])
    rarely = jnp.where(moments[0].count % 4 == 0, value, jnp.nan)
    return {"w": state["w"] + updates, "moments": moments}, {"loss": value, "rarely": rarely}


def evaluate(state, key, *, activation, noise):
    return {"test_loss": error(state["w"], key, activation, 2 * noise)}


def sweep(configs=CONFIGS, make=make, step=step, **options):
    with poisoned():
        return ab.sweep(make, step, configs, **{"progress": False, "steps": 7} | options)


@functools.cache
def found():
    return sweep(seeds=2, report_every=3, evaluate=evaluate, monitor="test_loss", rng=4)


def line(speeds, **options):
    """Each member counts its steps, and its score is that times its speed, plus a little noise."""

    def advance(state, key, *, speed, silent=0):
        count = state["count"] + 1
        x = state["x"] + speed
        return {"x": x, "count": count}, {"return": jnp.where(count > silent, x, jnp.nan)}

    def start(key):
        return {"x": jax.random.uniform(key) / 100, "count": jnp.int32(0)}

    configs = [each if isinstance(each, dict) else {"speed": each} for each in speeds]
    return sweep(configs, start, advance, **{"monitor": "return", "steps": 9, "seeds": 2} | options)


@pytest.mark.parametrize("index", range(3))
def test_states_reports_and_scores_are_those_of_a_loop(index):
    entries, scores = dict(CONFIGS[index]), []
    width, own = (
        entries.pop("width"),
        jax.jit(functools.partial(lambda s, k: step(s, k, **entries))),
    )
    for seed in range(2):
        key = jax.random.fold_in(jax.random.key(4), seed)
        state, reports, rows = make(key, width=width), [], []
        for time in range(7):
            state, report = own(state, jax.random.fold_in(key, time))
            reports.append(report)
            if time in (2, 5, 6):
                test_key = jax.random.fold_in(key, 2**32 - 2 - time)
                row = evaluate(
                    state, test_key, activation=entries["activation"], noise=entries["noise"]
                )
                for name in "loss", "rarely":
                    values = [each[name] for each in reports if not np.isnan(each[name])]
                    row[name] = np.mean(values) if values else np.nan
                rows, reports = [*rows, row], []
        assert_close(found().members_of(index)[seed], state, 1e-5)
        for name, history in found().run.history.items():
            assert_close(history[:, 2 * index + seed], np.array([row[name] for row in rows]), 1e-5)
        scores.append(rows[-1]["test_loss"])
    assert_close(found().scores[index], np.mean(scores), 1e-5)
    assert_close(found().spreads[index], np.std(scores), 1e-5)


def test_the_result_is_by_config_and_says_what_a_sweep_lacks():
    result = pickle.loads(pickle.dumps(found()))
    assert result.ranking == np.argsort(result.scores).tolist() and result.run.plan.kinds == 2
    assert result.table().split("\n")[0].split() == [
        *("config", "width", "activation", "rate", "noise"),
        *("test_loss", "spread", "loss", "rarely", "steps", "status"),
    ]
    assert result.to_frame()["steps"].tolist() == [7] * 3 and len(result.plot().axes) == 4
    for method in result.ensemble, functools.partial(result.out_of_fold, 0):
        with pytest.raises(ValueError, match="a sweep has no examples"):
            method()


@pytest.mark.slow
def test_floats_cost_no_traces_and_widths_share_a_program():
    def traced(rates):
        calls = collections.Counter()

        def counted(fn):
            return functools.wraps(fn)(lambda *a, **k: calls.update([fn]) or fn(*a, **k))

        configs = [CONFIGS[0] | {"width": w, "rate": rate} for w in (2, 3) for rate in rates]
        options = {"evaluate": counted(evaluate), "monitor": "loss", "seeds": len(rates)}
        plan = sweep(configs, counted(make), counted(step), **options).run.plan
        return calls, plan.kinds, plan.programs

    few, many = traced([0.1, 0.2]), traced([0.1, 0.2, 0.3, 0.4])
    assert few == many and many[1:] == (2, 1)


def test_an_entry_may_be_reported():
    def report(state, key, *, rate):
        return state, {"loss": 2 * rate}

    result = sweep(
        [{"rate": 0.5}, {"rate": 0.25}], lambda key: jnp.ones(()), report, monitor="loss"
    )
    assert result.scores.tolist() == [1, 0.5] and result.run.plan.kinds == 1


def test_a_curve_is_the_mean_over_seeds_and_its_band_their_deviation(tmp_path):
    figure = found().plot_curves(tmp_path / "curves.png", name="loss")
    (axes,), history = figure.axes, found().run.history["loss"].reshape(3, 3, 2)
    for curve, band, config in zip(axes.lines, axes.collections, found().ranking, strict=True):
        mean, deviation = history[:, config].mean(1), history[:, config].std(1)
        assert_close(curve.get_xydata(), np.column_stack([[3, 6, 7], mean]))
        heights = np.unique(band.get_paths()[0].vertices[:, 1])
        assert_close(heights, np.unique([mean - deviation, mean + deviation]))
    assert "width=5, activation=relu" in str([t.get_text() for t in figure.legends[0].texts])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert len(found().plot_curves(k=1).axes[0].lines) == 1
    with pytest.raises(ValueError, match=r"holds \['loss', 'rarely', 'test_loss'\]"):
        found().plot_curves(name="los")


@pytest.mark.slow
@settings(max_examples=5)
@given(st.permutations(range(1, 10)))
def test_halving_keeps_the_best_third_twice(speeds):
    result = line(list(map(float, speeds)), steps=18, report_every=2, halving=3)
    assert result.ranking == np.argsort(speeds)[::-1].tolist()
    steps = [18 if speed == 9 else 6 if speed > 6 else 2 for speed in speeds]
    assert result.to_frame()["steps"].tolist() == steps
    np.testing.assert_allclose(result.scores, (np.array(steps) - 0.5) * speeds, atol=0.011)
    lengths = [np.isfinite(each.get_ydata()).sum() for each in result.plot_curves().axes[0].lines]
    assert lengths == [9, 3, 3, *[1] * 6]


def test_a_config_with_nothing_to_report_yet_is_not_cut():
    result = line([1.0, 2.0, {"speed": 3.0, "silent": 2}, 0.5], halving=3)
    assert result.ranking[0] == 2 and result.to_frame()["steps"].tolist() == [3, 3, 9, 1]


def test_a_diverging_seed_harms_no_other_config():
    with pytest.warns(RuntimeWarning, match=r"of configs \[1\], stopped being finite"):
        result = line([1.0, 2e38, 2.0])
    assert result.failed == [1] and result.ranking == [2, 0, 1]
    assert_close(result.scores[::2], line([1.0, 2.0]).scores, 0)
    assert np.isfinite(result.members_of(1)[0]["x"]) and "failed" in result.table()
    result.plot_curves()


def never(epoch):
    raise AssertionError("it trained")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"monitor": None}, ValueError, r"needs `monitor`.*\['loss', 'rarely', 'test_loss'\]"),
        ({"monitor": "los"}, ValueError, r"'los'.*\['loss', 'rarely', 'test_loss'\]"),
        ({"monitor": "rarely"}, ValueError, 'Give mode="max"'),
        ({"configs": [CONFIGS[0] | {"batch_size": 4}]}, TypeError, "Nothing takes the entry"),
        ({"configs": [CONFIGS[0] | {"steps": 4}]}, TypeError, "Give `sweep` one for them all"),
        ({"evaluate": lambda state, key: {"loss": 0}}, ValueError, "both report 'loss'"),
        ({"evaluate": lambda state, key: (state, {})}, TypeError, "`evaluate` must return"),
        ({"evaluate": lambda state: {}}, TypeError, r"function of \(state, key\)"),
        ({"steps": 0}, ValueError, "`steps`"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(options, error, message):
    with pytest.raises(error, match=message):
        sweep(**{"monitor": "loss", "evaluate": evaluate, "callback": never} | options)


@pytest.mark.slow
def test_a_checkpoint_sees_an_edit_that_changes_only_some_configs(tmp_path):
    def run(gain, steps):
        def grow(state, key, *, a):
            return state + gain(a) * state, {"loss": state}

        options = {"steps": steps, "report_every": 1, "monitor": "loss", "checkpoint": tmp_path}
        return sweep([{"a": a} for a in (0.0, 0.5, 0.1)], lambda key: jnp.ones(()), grow, **options)

    run(lambda a: a, 2)
    for edit in lambda a: 5 * a, lambda a: jnp.minimum(a, 0.3):
        with pytest.raises(ValueError, match="`step`"):
            run(edit, 4)
    assert_close(run(lambda a: a, 4).scores, np.array([1, 1.5**3, 1.1**3]))


def test_evaluate_takes_hyper_and_changes_nothing_in_iterate(tmp_path):
    def count(state, key, *, rate):
        return state + rate, {}

    def run(steps, evaluate=lambda state, key, *, scale: {"return": scale * state}):
        settings = {"hyper": {"rate": [1.0, 2.0], "scale": [10, 100]}, "checkpoint": tmp_path}
        settings |= {"report_every": 2, "evaluate": evaluate, "monitor": "return"}
        return ab.iterate(count, [np.float32(0)] * 2, steps=steps, progress=False, **settings)

    assert run(2).history["return"].tolist() == [[20, 400]]
    longer = run(5)
    assert longer.history["return"].tolist() == [[20, 400], [40, 800], [50, 1000]]
    assert list(longer.members) == [5, 10]
    with pytest.raises(ValueError, match="`evaluate`"):
        run(6, lambda state, key, *, scale: {"return": scale * jnp.minimum(state, 3)})


KILLED = """
import os, signal, sys
from tests.searching.test_sweep import halved
halved(sys.argv[1], lambda epoch: epoch.number == 2 and os.kill(os.getpid(), signal.SIGKILL))
"""


def halved(folder, callback):
    configs = [CONFIGS[i % 3] | {"rate": 0.02 * (i + 1)} for i in range(9)]
    options = {"steps": 18, "report_every": 2, "seeds": 2, "halving": 3, "monitor": "test_loss"}
    return sweep(configs, evaluate=evaluate, checkpoint=folder, callback=callback, **options)


@pytest.mark.extended
def test_a_killed_sweep_resumes_with_the_same_cuts(tmp_path):
    command = [sys.executable, "-c", f"import conftest\n{KILLED}", tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    reports = []
    resumed, whole = halved(tmp_path, lambda e: reports.append(e.number)), halved(None, None)
    assert reports[0] in (1, 2) and len(whole.halved) == 8
    assert resumed.table() == whole.table() and resumed.ranking == whole.ranking
    assert_close(resumed.run.history, whole.run.history, 0)
    assert_close(list(resumed.run.members), list(whole.run.members), 0)


def test_an_environment_of_gymnax_runs_as_it_is():
    gymnax = pytest.importorskip("gymnax", reason="it needs a JAX below 0.12")
    env, params = gymnax.make("CartPole-v1")

    def start(key):
        observation, world = env.reset(key, params)
        return {"observation": observation, "world": world, "total": jnp.zeros(())}

    def act(state, key, *, gain):
        action = (state["observation"][2] + gain * state["observation"][3] > 0).astype(int)
        observation, world, reward, *ends, _ = env.step(key, state["world"], action, params)
        total, done = state["total"] + reward, jnp.array(ends).any()
        state = {"observation": observation, "world": world, "total": jnp.where(done, 0, total)}
        return state, {"return": jnp.where(done, total, jnp.nan)}

    configs, steps = [{"gain": gain} for gain in (-1.0, 0.5)], 500
    result = sweep(configs, start, act, steps=steps, report_every=steps, seeds=2, monitor="return")
    assert result.ranking == [1, 0] and result.scores[1] == 500
    key, returns = jax.random.fold_in(jax.random.key(0), 1), []
    state, alone = start(key), jax.jit(functools.partial(act, gain=-1.0))
    for time in range(steps):
        state, report = alone(state, jax.random.fold_in(key, time))
        returns.append(report["return"])
    assert_close(result.run.scores[1], np.nanmean(returns), 1e-5)
