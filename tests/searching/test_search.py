"""`search` against a loop of plain optax, and against arithmetic."""

import collections
import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import KFold, ParameterSampler, TimeSeriesSplit

import abreast as ab
from abreast.searching._halving import SuccessiveHalving
from abreast.searching.configs._configs import checked_configs
from tests.hardware import only_on_a_cpu
from tests.helpers import assert_close, compilations, devices
from tests.searching.problem import (
    BY_ERROR,
    CONFIGS,
    DATA,
    X,
    Y,
    error,
    found,
    line,
    loss,
    make,
    predict,
    search,
)
from tests.training.loops import alone

slow = pytest.mark.slow


@functools.cache
def by_a_loop(config, fold, seed):
    """The trained member of `found()`."""
    entries, rows, index = CONFIGS[config], found().folds[fold][0], 2 * fold + seed
    key = jax.random.fold_in(jax.random.key(0), index)
    member = make(key, width=entries["width"], activation=entries["activation"])
    rest = {"activation": member.pop("activation")}
    size = entries.get("batch_size", len(rows))
    trained = alone(member, index, *functions_of(config), 2, size, rows)[0][-1]
    return trained | rest


@functools.cache
def functions_of(config):
    entries = CONFIGS[config]

    def own_loss(member, batch, key):
        return loss(member | entries, batch, key, noise=entries["noise"])

    return own_loss, optax.adam(entries["learning_rate"])


@slow
@pytest.mark.parametrize("config", range(3))
def test_members_scores_and_held_out_outputs_are_those_of_a_loop(config):
    outputs, scores = np.zeros(23), np.zeros((2, 2))
    for fold, seed in np.ndindex(2, 2):
        member, rows = by_a_loop(config, fold, seed), found().folds[fold][1]
        assert_close(found().run.members[4 * config + 2 * fold + seed], member, 1e-4)
        assert_close(found().members_of(config)[2 * fold + seed], member, 1e-4)
        outputs[rows] += predict(member, (X[rows],)) / 2
        scores[fold, seed] = error(predict(member, (X[rows],)), (None, Y[rows]))
    assert_close(found().out_of_fold(config), outputs, 1e-4)
    assert_close(found().out_of_fold(CONFIGS[config]), outputs, 1e-4)
    assert_close(found().scores[config], scores.mean(), 1e-4)
    assert_close(found().spreads[config], scores.mean(1).std(), 1e-4)


@slow
def test_all_that_differs_runs_as_one_program_and_folds_cover_the_examples():
    assert found().run.plan.programs == 1 and found().configs == CONFIGS
    assert found().ranking == np.argsort(found().scores).tolist()
    (a, b), (c, d) = found().folds
    assert sorted([*b, *d]) == list(range(23)) and (list(a), list(c)) == (list(d), list(b))


@slow
def test_a_configs_result_does_not_depend_on_the_others():
    lone = search(CONFIGS[1:2], epochs=2, folds=2, seeds=2, pack=False, **BY_ERROR)
    assert_close(lone.scores, found().scores[1:2], 1e-4)


@slow
def test_seeds_and_folds_and_other_optimizers_cost_no_traces():
    def calls(rates, **options):
        counts = collections.Counter()

        def counted(fn):
            return functools.wraps(fn)(lambda *a, **k: counts.update([fn.__name__]) or fn(*a, **k))

        configs = [{"width": w, "learning_rate": rate} for w in (2, 3) for rate in rates]
        pairs = [(np.roll(np.arange(23), i)[:20], np.roll(np.arange(23), i)[20:]) for i in range(5)]
        options["folds"] = pairs[: options["folds"]]
        search(configs, counted(make), counted(loss), epochs=1, **options)
        return counts

    assert calls([0.1], folds=1) == calls([0.1, 0.2, 0.3], folds=5, seeds=3)


@slow
def test_patience_gives_each_members_best_outputs():
    options = {"predict": lambda member, batch: member["w"] + batch, "patience": 2}
    result = line([1, 1], [0.5, 2.5], epochs=4, **options)
    assert_close([result.out_of_fold(i) for i in range(2)], [np.full(4, 1 / 16), np.full(4, -1.5)])
    assert_close(result.scores, np.array([1 / 16, 1.5]) ** 2 / 2)


STARTS, RATES = [1, 2, 3, 4, 5, 6, 7, 8, 9], [0.01, 0.1, 0.2, 0.01, 0.01, 0.01, 0.01, 0.01, 0.5]


def assert_halved(result):
    """The last would win, had it gone on; the first leads at both cuts."""
    epochs = [9, 3, 3, 1, 1, 1, 1, 1, 1]
    ends = np.array(STARTS) * (1 - np.array(RATES)) ** epochs
    assert result.to_frame().epochs.tolist() == epochs
    assert_close(result.scores, ends**2 / 2)
    assert_close(np.array([member["w"] for member in result.run.members])[::2], ends)
    assert (result.ranking, result.halved) == ([0, 1, 2, 3, 8, 4, 5, 6, 7], list(range(1, 9)))


@slow
def test_halving_keeps_the_best_third_twice():
    assert_halved(line(STARTS, RATES, epochs=9, halving=3))


@slow
def test_a_checkpoint_resumes_between_cuts_and_knows_its_search(tmp_path):
    seen, options = [], {"epochs": 9, "halving": 3, "checkpoint": tmp_path}

    def callback(epoch):
        seen.append(epoch.number)
        if len(seen) == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        line(STARTS, RATES, callback=callback, **options)
    assert_halved(line(STARTS, RATES, callback=callback, **options))
    assert seen == [0, 1, 2, *range(2, 9)]
    with pytest.raises(ValueError, match="`halving`"):
        line(STARTS, RATES, **options | {"epochs": 18})
    with pytest.raises(ValueError, match="`configs`"):
        line(STARTS, [*RATES[:-1], 0.4], **options)
    with pytest.raises(ValueError, match="`configs`"):
        line(STARTS, [*RATES[:-1], 0.50004], **options)


@given(st.integers(1, 12), st.integers(1, 20), st.integers(2, 4), st.booleans(), st.integers(0, 99))
def test_standings_are_those_of_sorted_lists(configs, epochs, halving, keeps_best, seed):
    values = np.random.default_rng(seed).random((epochs, configs, 2))
    rungs = sorted({math.ceil(epochs / halving**power) for power in (1, 2)} - {epochs})
    going, ranking, history = list(range(configs)), [], values.copy()
    finals = np.zeros(configs)
    for rung in [*rungs, epochs]:
        scores = (values[:rung].max(0) if keeps_best else values[rung - 1]).mean(1)
        order = sorted(going, key=lambda config: -scores[config])
        kept = math.ceil(len(order) / halving) if rung < epochs else 0
        going, ranking = order[:kept], order[kept:] + ranking
        history[rung:, order[kept:]], finals[order] = np.nan, scores[order]
    run = types.SimpleNamespace(history={"loss": history.reshape(epochs, -1)}, failed=[])
    run.monitor, run.mode, lengths = "loss", "max", np.zeros(history[0].size)
    _, cuts = SuccessiveHalving(configs, epochs, halving, keeps_best).standings(run, lengths)
    assert np.lexsort([-finals, cuts]).tolist() == ranking


@slow
def test_a_config_that_diverges_ranks_last_and_the_others_go_on():
    options = {
        "predict": lambda member, batch: member["w"] ** 3 + batch,
        "metrics": {"error": mean_squared_error},  # which refuses infinity
        "monitor": "error",
    }
    with pytest.warns(RuntimeWarning, match=r"of configs \[0\], stopped being finite") as caught:
        result = line([1, 2, 1, 1], [1e30, 0.5, 0.5, 2e4], epochs=3, **options)
    assert {warning.filename for warning in caught} >= {search.__code__.co_filename}
    assert (result.failed, result.ranking) == ([0, 3], [2, 1, 0, 3])
    assert_close(result.scores, np.array([np.nan, 4.0**-6, 8.0**-6, np.nan]))
    assert result.table().splitlines()[-1].endswith("failed")
    assert {config["learning_rate"] for config in result.ensemble().configs} == {0.5}


@slow
def test_a_failed_config_does_not_make_each_epoch_read_the_history(monkeypatch):
    monkeypatch.delattr(ab.Epoch, "history")
    with pytest.warns(RuntimeWarning, match="stopped being finite"):
        assert line([1, 1], [0.5, 1e30], epochs=4).failed == [1]


@slow
def test_one_failed_fold_stops_its_config():
    x = np.vstack([X[:1] * 1e30, X[:1] * -1e30, X[2:]])
    folds = [(range(10), range(20, 23)), (range(10, 20), range(20, 23))]
    configs = [{"width": 2, "activation": name} for name in ("relu", "tanh")]
    with pytest.warns(RuntimeWarning, match="stopped being finite"):
        result = search(configs, optimizer=optax.adam(0.1), data=(x, Y), epochs=3, folds=folds)
    assert (result.failed, result.run.failed, result.run.stopped) == ([0], [0], [1])


@slow
def test_folds_that_leave_examples_out_or_hold_them_out_twice():
    folds = [*TimeSeriesSplit(2, test_size=5).split(X), (np.arange(9), np.arange(20, 23))]
    result = search(CONFIGS[:1], epochs=1, folds=iter(folds), **BY_ERROR)
    each = [predict(member, DATA) for member in result.run.members]
    expected = [np.full(13, np.nan), each[0][13:18], each[1][18:20], (each[1] + each[2])[20:] / 2]
    assert_close(result.out_of_fold(0), np.concatenate(expected))


@slow
def test_a_search_that_ranks_by_the_held_out_loss_blends_by_a_metric():
    options = {
        "predict": lambda m, batch: m["w"] + 0 * batch,
        "metrics": dict.fromkeys(["top", "reward"], lambda y, _: y.mean()),
        "monitor": "validation",
    }
    result = line([2, 6, 4], epochs=1, validation=np.full(3, 3, np.float32), **options)
    assert (result.run.monitor, result.ranking, result.folds) == ("validation", [1, 2, 0], None)
    assert_close(result.out_of_fold(2), np.full(3, 2))
    with pytest.raises(ValueError, match=r"Give `monitor`, one of \['top', 'reward'\]"):
        result.ensemble()
    with pytest.raises(ValueError, match="does not say which way"):
        result.ensemble(monitor="top")
    assert result.ensemble(monitor="top", mode="min").score == 1
    assert result.ensemble(monitor="reward").score == 3


@slow
def test_configs_may_have_other_optimizers_and_losses_that_carry_other_state():
    def counting(member, batch, key, *, counts):
        return member["w"] ** 2 / 2, member | {"n": member["n"] + 1} if counts else member

    result = search(
        [{"method": optax.sgd, "counts": True}, {"method": optax.adam, "counts": False}],
        lambda key: {"w": np.float32(2), "n": np.int32(5)},
        counting,
        lambda method: method(0.5),
        epochs=1,
        folds=2,
    )
    assert_close(list(result.run.members[::2]), [{"w": 1, "n": 6}, {"w": 1.5, "n": 5}])


@slow
def test_on_a_mesh_with_dataframes():
    mesh = jax.sharding.Mesh(devices(2), ["members"])
    data = pd.DataFrame(X), pd.Series(Y)
    result = search(
        pd.DataFrame(CONFIGS), data=data, epochs=2, folds=2, seeds=2, mesh=mesh, **BY_ERROR
    )
    assert_close(result.scores, found().scores, 1e-4)
    assert_close(result.out_of_fold(1), found().out_of_fold(1), 1e-4)


@slow
@only_on_a_cpu("an accelerator compiles for each number of members")
def test_a_later_round_compiles_no_program():
    def one_round(widths, seed):
        configs = [{"width": w, "learning_rate": w / 99, "noise": w / 77} for w in widths]
        with compilations() as seen:
            options = {"epochs": 1, "folds": 3, "batch_size": 6, "progress": False, **BY_ERROR}
            ab.search(make, loss, optax.adam, DATA, configs, rng=seed, **options)
        return [details for details in seen if "abreast_map" in details["fun_name"]]

    assert one_round([10, 14, 11], 0) and not one_round([13, 9, 15, 10], 1)


@slow
@slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"configs": [CONFIGS[0], {"width": 2, "learning_rate": "1e-3"}]}, "raised for config 1"),
        ({"predict": predict, "metrics": {"mse": mean_squared_error}}, r"metrics\['mse'\]\(out"),
    ],
)
def test_an_error_in_the_users_code_says_whose_it_is(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        search(epochs=1, folds=2, **changes)


@slow
def test_entries_may_be_arrays_and_a_function_may_ask_for_the_batch_size():
    def scaled(member, batch, key, batch_size=1):
        return jnp.sum(member["w"] ** 2) * batch_size

    configs = [
        {"start": np.zeros(2)},
        {"start": np.ones(2), "batch_size": 3},
        {"start": np.ones(2)},
    ]
    functions = lambda key, start: {"w": start}, scaled, optax.sgd(0.0)
    result = search(configs, *functions, epochs=1, validation=DATA, batch_size=5)
    assert result.scores.tolist() == [0, 6, 10]
    assert result.members_of({"start": np.ones(2), "batch_size": 5})[0]["w"].tolist() == [1, 1]


@slow
def test_the_ranking_follows_the_scores_after_a_callback_replaces_a_member():
    def callback(epoch):
        if epoch.number == 0:
            epoch.replace(0, {"w": np.float32(64)})

    assert line([1, 2], epochs=2, patience=9, callback=callback).ranking == [1, 0]


@slow
def test_under_strict_promotion():
    def results():
        result = search(
            optimizer=lambda learning_rate: optax.sgd(0.01), epochs=1, folds=2, **BY_ERROR
        )
        return result.scores, result.ensemble().spread(DATA)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        strict = results()
    assert_close(strict, results())


def test_a_validation_stream_that_cannot_be_read_again_is_refused_before_training():
    with pytest.raises(ValueError, match="one-shot iterator"):
        search(epochs=1, validation=iter([DATA]), predict=predict)


def test_validation_with_columns_in_another_order_is_matched_by_name():
    frame, given = pd.DataFrame(X, columns=list("abc")), {"configs": CONFIGS[:1], "epochs": 1}
    by_name = search(data=(frame, Y), validation=(frame[list("cba")], Y), **given)
    assert_close(by_name.scores, search(validation=DATA, **given).scores)


def test_entries_are_plain_python_values():
    expected = [{"depth": 2, "rate": 1.0, "name": "a"}, {"rate": 0.0, "flag": True, "slope": 2.0}]
    frame = pd.DataFrame(expected)
    sampled = ParameterSampler({"n": np.arange(3, 4), "sizes": [(np.int8(1), 2)]}, 1)
    configs = checked_configs(frame, {"slope": 0.5}) + checked_configs(sampled, {})
    assert repr(configs) == repr([*expected, {"sizes": (1, 2), "n": 3}])


def test_kwargs_get_the_entries_that_nothing_names():
    def refusing(key, **entries):
        raise KeyError(entries)

    with pytest.raises(KeyError, match=r"'tanh'}\nThis was raised for config 0") as caught:
        search(make=refusing, epochs=1, folds=2)
    assert caught.value.args == ({"width": 4, "activation": "tanh"},)


GOOD, ROWS = {"width": 2, "learning_rate": 0.1}, np.arange(23)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"configs": []}, "`configs` is empty"),
        ({"configs": {"width": [2, 3]}}, "list of dicts.*ParameterGrid"),
        ({"configs": [GOOD, 3]}, "Config 1 must be a dict"),
        ({"configs": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns named 'a'"),
        ({"configs": [GOOD, GOOD | {"nois": 1}]}, "'nois' of config 1.*nearest.*'noise'"),
        ({"configs": [GOOD | {"batchsize": 1}]}, "nearest.*'batch_size'"),
        ({"configs": [GOOD | {"key": 1}]}, "Nothing takes the entry 'key'"),
        ({"configs": [GOOD, {"learning_rate": 1}]}, "`make` needs 'width', which config 1 lacks"),
        ({"configs": [{"width": 1}]}, "`optimizer` needs 'learning_rate', which config 0"),
        ({"configs": [GOOD | {"batch_size": 2.5}]}, r"configs\[0\]\['batch_size'\]"),
        ({"optimizer": optax.adam(0.1)}, "entry 'learning_rate'.*pass optax.adam, not"),
        ({"optimizer": lambda learning_rate: None}, "for config 0 it gives"),
        ({"predict": lambda member, batch, width=1: 0}, "`predict` has a parameter 'width'"),
        ({"make": None}, "`make` must be a function"),
        ({"loss": lambda member, batch: 0}, r"`loss` must be a function of \(member, batch, key"),
        ({"folds": None}, "either `folds` or `validation`"),
        ({"validation": DATA}, "not both"),
        ({"folds": 1}, "`folds` must be at least 2"),
        ({"folds": 24}, "only 23 examples"),
        ({"folds": KFold(2)}, r"splitter\.split"),
        ({"folds": iter([])}, "`folds` is empty"),
        ({"folds": [ROWS]}, "Fold 0 of `folds` must be a pair"),
        ({"folds": [([0], [1]), ([0], [23])]}, "Fold 1.*held-out index 23.*0 to 22"),
        ({"folds": [([-1], [1])]}, "Fold 0.*training index -1"),
        ({"folds": [(ROWS < 9, ROWS >= 9)]}, "flatnonzero"),
        ({"folds": [([0], [])]}, "no held-out examples"),
        ({"folds": [(ROWS[:9], ROWS[8:])]}, "both trains on example 8"),
        ({"data": [DATA, DATA]}, "cannot be cut into `folds`"),
        ({"halving": 1}, "`halving` must be at least 2"),
        ({"seeds": 0}, "`seeds` must be at least 1"),
        ({"epochs": 0}, "`epochs` must be at least 1"),
    ],
)
def test_bad_input_raises_before_any_member_is_made(changes, message):
    def unreached(key, *, width):
        pytest.fail("a member was made")

    given = {"configs": [GOOD], "make": unreached, "epochs": 1, "folds": 2}
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        search(**given | changes)
