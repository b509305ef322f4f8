"""What the estimators learn, and how they predict."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import TimeSeriesSplit

from abreast.tabular import TabularClassifier, TabularRegressor, _model, _recipe
from abreast.tabular._network import _orthogonalized
from tests.helpers import assert_close
from tests.tabular.tables import QUICK, classifier, labels, regressor, table, target

pytestmark = pytest.mark.slow
NEW = table(300, seed=1)


def test_a_regressor_learns_from_every_type_of_column_and_knows_its_error():
    model = regressor()
    means, deviations = model.predict(NEW, return_std=True)
    error = np.sqrt(np.mean((means - target(NEW)) ** 2))
    assert error < 0.3 * target(NEW).std()  # leaving out any one column would give 0.45
    # A held-out row gets the networks of one fold, and a new row those of both.
    assert error < model.held_out_error_ < deviations.min() and deviations.mean() < 2.5 * error
    board = model.leaderboard_
    assert board.rmse.is_monotonic_increasing and board.weight.sum() == pytest.approx(1)
    assert sorted(board.index) == [0, 1]


def test_a_classifier_gives_the_labels_that_it_was_given():
    model, chances = classifier(), classifier().predict_proba(NEW)
    assert model.classes_.tolist() == ["high", "low", "mid"]
    assert (model.predict(NEW) == model.classes_[chances.argmax(1)]).all()
    assert model.score(NEW, labels(NEW)) > 0.75  # the commonest label has 0.4


def in_numpy(weights, scores, scaled, codes):
    """One network, for one row."""
    offsets = (scores * weights["frequencies"] + weights["phases"] + 0.5) % 1 - 0.5
    waves = 8 * offsets * (1 - 2 * abs(offsets)) * weights["wave_gains"]
    pairs = zip(codes, weights["embedding_gains"], strict=True)
    embedded = [weights["embeddings"][code] * gain * (code > 0) for code, gain in pairs]
    gains = weights["number_gains"]
    hidden = np.hstack([1, scores * gains, scaled * gains, waves.ravel(), *embedded])
    for i, bias in enumerate(weights["biases"]):
        hidden = np.maximum(hidden @ weights[f"matrix_{i}"] + bias, 0)
    return hidden @ weights["head"] + weights["head_bias"]


def test_probabilities_are_those_of_a_loop_over_the_networks():
    model = classifier()._model
    networks, expected = model.trained.networks, np.zeros((3, 3))
    for row, inputs in enumerate(zip(*model.encoder.transform(NEW[:3]), strict=True)):
        for i, share in enumerate(model.trained.shares):
            odds = np.exp(in_numpy({name: x[i] for name, x in networks.items()}, *inputs))
            expected[row] += share * odds / odds.sum()
    assert_close(classifier().predict_proba(NEW[:3]), expected, 1e-4)


def test_columns_are_matched_by_name_and_new_categories_are_taken():
    model, shuffled = regressor(), NEW[NEW.columns[::-1]].assign(extra="ignored")
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(NEW))
    assert np.isfinite(model.predict(NEW.assign(city="Pune", grade=9, size=np.nan))).all()
    with pytest.raises(ValueError, match=r"lacks the columns \['city'\]"):
        model.predict(NEW.drop(columns="city"))
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(model.predict(NEW.to_numpy()), model.predict(NEW))


def test_one_program_serves_any_number_of_rows_in_any_chunks(monkeypatch):
    whole = regressor().predict(NEW)
    monkeypatch.setattr(_model, "_CHUNK_CELLS", 1)
    with jax.no_tracing():
        for rows in 1, 65, 300:
            assert_close(regressor().predict(NEW[:rows]), whole[:rows], 1e-6)


def test_a_seed_repeats_a_fit_and_progress_shows_only_when_asked(capsys):
    expected = regressor().predict(NEW)
    assert capsys.readouterr().err == ""
    again = TabularRegressor(**QUICK, verbose=True).fit(table(), target(table()))
    assert "epoch" in capsys.readouterr().err
    np.testing.assert_array_equal(again.predict(NEW), expected)


def test_weights_shift_the_mean_and_a_row_with_none_changes_nothing():
    x, y = np.zeros((300, 1)), np.tile([0.0, 1.0, 1e6], 100)
    model = TabularRegressor(**QUICK).fit(x, y, sample_weight=np.tile([1, 4, 0], 100))
    assert model.predict(x[:1]).item() == pytest.approx(0.8, abs=0.03)


def test_a_skewed_target_keeps_its_mean_with_folds_in_time():
    draw = np.random.default_rng(0)
    x = draw.normal(size=(600, 1))
    y = np.exp(x[:, 0]) * draw.exponential(size=600)
    model = TabularRegressor(**QUICK | {"cv": TimeSeriesSplit(2)})
    model.fit(x, y, sample_weight=np.repeat([5, 1, 1], 200))  # the first third is never held out
    best = mean_poisson_deviance(y[200:], np.exp(x[200:, 0]))
    assert best < model.held_out_error_ < 1.4 * best  # no model beats the true mean
    means, deviations = model.predict([[-1.0], [1.0]], return_std=True)
    assert means == pytest.approx(np.exp([-1, 1]), rel=0.3)  # a fit of log(y) would give 0.56 of it
    assert deviations[0] < deviations[1] and "poisson_deviance" in model.leaderboard_


def test_thirty_rows_with_a_class_of_one():
    x = pd.DataFrame({"kind": ["a", "b"] * 15})
    y = [*["no", "yes"] * 14, "no", "maybe"]
    model = TabularClassifier(n_configs=1, max_steps=40, random_state=0).fit(x, y)
    assert model.predict(x[:2]).tolist() == ["no", "yes"] and model.predict_proba(x).min() > 0


def test_a_time_limit_gives_the_best_so_far(monkeypatch):
    ticks = itertools.count()
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 100.0 * next(ticks))})
    monkeypatch.setattr(_recipe, "time", clock)
    monkeypatch.setattr("abreast.tabular._estimator.time", clock)
    model = TabularRegressor(**QUICK, time_limit=2050).fit(table(), target(table()))
    assert next(ticks) == 21  # one at the start, and one after each epoch that fitted
    assert model.leaderboard_.steps.max() <= 20 and model.score(NEW, target(NEW)) > 0.3


@pytest.mark.parametrize("shape", [(20, 8), (8, 20)])
def test_muons_step_keeps_the_directions_and_levels_their_sizes(shape):
    gradient = np.random.default_rng(0).normal(size=shape) * np.geomspace(0.1, 1, shape[1])
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    sizes = left.T @ np.asarray(_orthogonalized(gradient, None)) @ right.T / (0.2 * 20**0.5)
    assert np.abs(sizes - np.diag(sizes.diagonal())).max() < 1e-3
    assert np.abs(sizes.diagonal() - 1).max() < 0.3
