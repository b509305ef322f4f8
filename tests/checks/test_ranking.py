"""What ranks members, and in which direction."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abreast as ab
from abreast.checks import mode_of
from tests.checks.linear import HELD_OUT, STILL, V, W, X, Y, error, mse, predict
from tests.helpers import assert_close
from tests.training.problems import fit

ERRORS = (
    "rmse MAE val_loss loss/val mean_squared_error error_rate logLoss cross-entropy reward_loss"
)
GAINS = "accuracy roc_auc R2 r2_score top-5-accuracy accuracy@1 episode_return meanReward f1_macro"
UNCLEAR = "score gain neg_mean_squared_error -loss 1-accuracy steps_to_reward return_std errand"


@pytest.mark.parametrize(("names", "mode"), [(ERRORS, "min"), (GAINS, "max")])
def test_a_plain_name_gives_the_direction(names, mode):
    assert {mode_of(name, None) for name in names.split()} == {mode}


@pytest.mark.parametrize("name", UNCLEAR.split())
def test_any_other_name_needs_a_mode(name):
    with pytest.raises(ValueError, match='Give mode="max"'):
        mode_of(name, None)
    assert mode_of(name, "max") == "max"


def test_the_only_metric_ranks_and_not_the_training_loss():
    members = [{"w": W}, {"w": W + 0.25}, {"w": -W}]
    held_out = V, V @ (W + 0.25)
    scoring = {"validation": held_out, "predict": predict}
    by_error = fit(members, mse, STILL, (X, Y), epochs=1, metrics={"error": error}, **scoring)
    expected = np.array([error(V @ member["w"], held_out) for member in members])
    assert_close((by_error.scores, by_error.metrics["error"]), (expected, expected))
    assert by_error.table().split()[:3] == ["member", "error", "epochs"]
    gain = {"r2": lambda outputs, data: 1 - error(outputs, data) / data[1].var()}
    by_gain = fit(members, mse, STILL, (X, Y), epochs=1, metrics=gain, **scoring)
    assert by_error.ranking == by_gain.ranking == [1, 0, 2]


def test_a_validation_loss_ranks_beside_metrics():
    scoring = {"validation": HELD_OUT, "predict": predict, "metrics": {"a": error, "b": error}}
    for asked in {"validation_loss": mse}, {"monitor": "validation"}:
        run = fit([{"w": W}], mse, STILL, (X, Y), epochs=1, **scoring, **asked)
        assert run.monitor == "validation"
        assert_close(run.scores[0], error(V @ W, HELD_OUT))


def test_iterate_ranks_the_highest_return_first():
    def step(state, key):
        return state, {"return": state, "height": state}

    given = {"steps": 1, "progress": False}
    assert ab.iterate(step, list(jnp.arange(3.0)), monitor="return", **given).ranking == [2, 1, 0]
    with pytest.raises(ValueError, match="'height' ranks"):
        ab.iterate(step, list(jnp.arange(3.0)), monitor="height", **given)


def walking(held_out, checkpoint=None, epochs=6, **options):
    """The one weight is 1, 2, 3... after each epoch, and is the output for every example."""

    def distance(member, batch, key):
        return jnp.mean(jnp.abs(member["w"] - batch))

    scoring = {"validation_loss": distance}
    if options.pop("by_metric"):
        scoring = {"metrics": {"mae": lambda outputs, data: np.abs(outputs - data).mean()}}
    return ab.search(
        lambda key: {"w": jnp.zeros(())},
        lambda member, batch, key: -member["w"],
        optax.sgd(1.0),
        held_out,
        [{}],
        epochs=epochs,
        patience=6,
        predict=lambda member, batch: member["w"] + 0 * batch,
        checkpoint=checkpoint,
        progress=False,
        **scoring,
        **options,
    )


@pytest.mark.parametrize("by_metric", [True, False])
@pytest.mark.parametrize("has_folds", [True, False])
def test_each_held_out_example_gets_the_epoch_that_others_chose(by_metric, has_folds):
    targets = np.float32([2, 5, 1, 4]) if has_folds else np.float32([2, 5])
    split = {"folds": [([2], [0, 1]), ([0], [2, 3])]} if has_folds else {"validation": targets}
    found = walking(targets, by_metric=by_metric, **split)
    assert found.out_of_fold(0).tolist() == [5, 2, 4, 1][: len(targets)]


@pytest.mark.slow
def test_cross_fitted_outputs_outlast_a_resume(tmp_path):
    targets = np.float32([2, 5])
    walking(targets, tmp_path, epochs=3, by_metric=True, validation=targets)
    found = walking(targets, tmp_path, by_metric=True, validation=targets)
    assert found.out_of_fold(0).tolist() == [5, 2]


def test_a_stream_has_no_halves_and_gives_its_last_epoch():
    targets = np.float32([2, 3])
    found = walking(targets, by_metric=True, validation=[targets])
    assert (found.out_of_fold(0).tolist(), found.run.members[0]["w"]) == ([6, 6], 2)
