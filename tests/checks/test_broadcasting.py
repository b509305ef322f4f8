"""Outputs of shape (n, 1) against targets of shape (n,)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import mean_squared_error

from tests.checks.linear import HELD_OUT, SGD, STILL, V, W, X, Y, after_one_step, mse
from tests.helpers import assert_close
from tests.training.problems import fit

COLUMN = {"w": W[:, None] / 2}
MISTAKES = {
    "squares": lambda out, y: jnp.mean((out - y) ** 2),
    "targets in a column": lambda out, y: jnp.abs(y.reshape(-1, 1) - out[:, 0]).mean(),
    "an added axis": lambda out, y: jnp.mean((out[:, 0][:, None] - y) ** 2),
    "logits": lambda out, y: optax.sigmoid_binary_cross_entropy(out, y > 0).mean(),
    "huber": lambda out, y: optax.huber_loss(out, y).sum(1).mean(),
    "sample weights": lambda out, y: jnp.mean(jnp.abs(y) * out**2),
    "a mask": lambda out, y: jnp.where(y > 0, out**2, 0).sum(),
    "bootstrapped": lambda out, y: jnp.mean((out - jax.lax.stop_gradient(y + out[:, 0])) ** 2),
    "jitted": jax.jit(lambda out, y: jnp.mean((out - y) ** 2)),
}
RIGHT = {
    "columns": lambda out, y: jnp.mean((out - y[:, None]) ** 2),
    "all pairs": lambda out, y: jnp.abs(out - y[None, :]).mean(),
    "all pairs by vmap": lambda out, y: jax.vmap(lambda o: jnp.abs(o - y))(out[:, 0]).mean(),
    "energy": lambda out, y: jnp.abs(out - y).mean() - jnp.abs(out - out[:, 0]).mean() / 2,
    "ranking": lambda out, y: jnp.mean((y[:, None] > y) * jax.nn.relu(1 - out + out[:, 0])),
    "contrastive": lambda out, y: -jnp.diag(jax.nn.log_softmax(-((out - y) ** 2))).mean(),
    "nearest": lambda out, y: jnp.abs(out - y).min(1).mean(),
    "distances": lambda out, y: jnp.mean(out**2 + y**2 - 2 * out @ y[None]),
    "as wide as the batch": lambda out, y: jnp.mean(
        (jnp.tanh(out * jnp.arange(12)).sum(1) - y) ** 2
    ),
}


def loss_of(compare):
    return lambda member, batch, key: compare(batch[0] @ member["w"], batch[1])


@pytest.mark.parametrize("name", MISTAKES)
def test_a_loss_that_compares_each_example_with_all_is_refused(name):
    with pytest.raises(ValueError, match=r"`loss` combines shapes \(12, 1\) and \(12,\)"):
        fit([COLUMN], loss_of(MISTAKES[name]), SGD, (X, Y), epochs=1)


def test_a_validation_loss_is_checked_too():
    scoring = {"validation": HELD_OUT, "validation_loss": loss_of(MISTAKES["squares"])}
    with pytest.raises(ValueError, match="`validation_loss` combines shapes"):
        fit([COLUMN], loss_of(RIGHT["columns"]), SGD, (X, Y), epochs=1, **scoring)


@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_that_means_its_matrix_trains_as_in_a_loop(name):
    run = fit([COLUMN], loss_of(RIGHT[name]), SGD, (X, Y), epochs=1)
    assert_close(run.members[0], after_one_step(loss_of(RIGHT[name]), COLUMN, (X, Y)))


def scored(metric, targets, is_column):
    def predict(member, batch):
        return (batch[0] @ member["w"]).reshape(-1, *[1] * is_column)

    scoring = {"validation": (V, targets), "predict": predict, "metrics": {"error": metric}}
    return fit([{"w": 0 * W}], mse, STILL, (X, Y), epochs=1, **scoring).scores[0]


@pytest.mark.parametrize(
    ("metric", "targets", "is_column"),
    [
        (lambda out, data: np.mean((out - data[1]) ** 2), Y, True),
        (lambda out, data: jnp.abs(out - data[1]).mean(), Y[:, None], False),
        (lambda out, data: np.mean((out > 0) != data[1]), Y > 0, True),
        (lambda out, data: -np.mean(data[1] * np.log(out)), 1.0 * (Y > 0), True),
    ],
)
def test_a_metric_that_compares_each_example_with_all_is_refused(metric, targets, is_column):
    with pytest.raises(ValueError, match=r"metrics\['error'\] combines outputs of shape \(n,"):
        scored(metric, targets, is_column)


@pytest.mark.parametrize(
    "metric",
    [
        lambda out, data: np.mean((out[:, 0] - data[1]) ** 2),
        lambda out, data: np.mean((out.mean(-1) - data[1]) ** 2),
        lambda out, data: mean_squared_error(data[1], out),
        lambda out, data: np.mean(out) + np.mean(data[1] ** 2),
    ],
)
def test_a_metric_that_takes_a_column_runs(metric):
    assert_close(scored(metric, Y, True), np.mean(Y**2))
