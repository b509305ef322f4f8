"""Scoring members after an epoch, against NumPy and scikit-learn."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from tests.helpers import assert_close, normal
from tests.training.problems import BATCHES, DATA, Batches, fit, loss, network

X, Y = map(np.asarray, DATA)
ITEMS = [network(i, width) for i, width in enumerate([4, 2, 4])]
ALIKE = [network(i) for i in range(3)]
SGD = optax.sgd(0.1)
METRICS = {
    "r2": lambda outputs, data: r2_score(data[1], outputs["y"]),
    "auc": lambda outputs, data: roc_auc_score(data[1] > 0, outputs["y"]),
}


def predict(member, batch):
    return {"y": jnp.tanh(batch[0] @ member["w"]) @ member["v"]}


def outputs_of(member, x):
    return np.tanh(x @ np.asarray(member["w"])) @ np.asarray(member["v"])


def scored(**changes):
    """A run, and its members after each epoch."""
    seen = []
    arguments = {"members": ITEMS, "loss": loss, "optimizer": SGD, "data": DATA, "epochs": 2}
    arguments |= {"validation": DATA, "predict": predict, "metrics": METRICS}
    if "metrics" in changes:
        arguments["mode"] = "max"
    elif "validation_loss" not in changes:
        arguments["monitor"] = "r2"
    arguments |= changes
    return fit(**arguments, callback=lambda epoch: seen.append(epoch.members)), seen


@pytest.mark.parametrize(
    "changes",
    [
        {"validation_batch_size": 10, "validation_loss": loss, "members": ALIKE},
        {"validation": Batches(), "validation_loss": loss, "members": ALIKE},
        {
            "validation_rows": [np.arange(9), np.arange(22, 8, -1), np.arange(11, 20)],
            "data": (-X, -Y),
        },
    ],
    ids=["batches", "stream", "folds"],
)
def test_metrics_see_a_members_whole_validation_set(changes):
    run, seen = scored(**changes)
    expected = {name: np.zeros((2, 3)) for name in ("validation", "r2", "auc")}
    for epoch, i in np.ndindex(2, 3):
        rows = changes.get("validation_rows", [slice(None)] * 3)[i]
        y, outputs = Y[rows], outputs_of(seen[epoch][i], X[rows])
        expected["validation"][epoch, i] = np.mean((outputs - y) ** 2)
        expected["r2"][epoch, i] = r2_score(y, outputs)
        expected["auc"][epoch, i] = roc_auc_score(y > 0, outputs)
    if "validation_loss" not in changes:
        del expected["validation"]
    assert_close({**run.history, "loss": None}, {**expected, "loss": None})
    assert run.monitor == ("validation" if "validation" in expected else "r2")
    last = {name: rows[-1] for name, rows in expected.items()}
    assert_close({run.monitor: run.scores, **run.metrics}, last)


def test_the_highest_metric_stops_ranks_and_is_shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")  # the bar is cut to the terminal's width
    # Each member walks up by its step, and is best nearest to 3.
    run = fit(
        [{"w": np.float32(0)}] * 3,
        lambda member, batch, key: -member["w"],
        optax.sgd,
        np.zeros(1),
        epochs=5,
        hyper={"learning_rate": [0.25, 1.25, 3.0]},
        validation=np.full(2, 3.0),
        predict=lambda member, batch: member["w"] - batch,
        metrics={"near": lambda gap, _: 0 - abs(gap).mean(), "gap": lambda gap, _: gap[0]},
        monitor="near",
        mode="max",
        patience=2,
        progress=True,
    )
    assert [member["w"] for member in run.members] == [1.25, 2.5, 3]
    assert (run.scores.tolist(), run.metrics["gap"].tolist()) == ([-1.75, -0.5, 0],) * 2
    assert (run.ranking, run.stopped, run.best()[0]["w"]) == ([2, 1, 0], [1, 2], 3)
    assert [line.split() for line in run.table(2).splitlines()[:3]] == [
        ["member", "learning_rate", "near", "gap", "epochs", "status"],
        ["2", "3", "0", "0", "3", "stopped"],
        ["1", "1.25", "-0.5", "-0.5", "4", "stopped"],
    ]
    assert "median_near=-1.75" in capsys.readouterr().err
    panels = {axes.get_ylabel(): axes for axes in run.plot().axes}
    assert list(panels) == ["loss", "near", "gap"]
    assert_close(panels["gap"].lines[1].get_ydata(), np.array([-1.75, -0.5, 0.75, 2, np.nan]))


@pytest.mark.slow
def test_a_set_that_does_not_fit_is_cut_in_silence():
    x = np.asarray(normal(2, 3000, 3))
    arguments = {"epochs": 1, "validation": (x, x[:, 0]), "memory": 200_000}
    items = [network(i, width=128) for i in range(2)]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        run = fit(items, loss, SGD, DATA, **arguments)
    expected = [np.mean((outputs_of(member, x) - x[:, 0]) ** 2) for member in run.members]
    assert_close(run.scores, np.array(expected))


def test_predictions_are_cut_to_fit_in_silence():
    x = np.asarray(normal(2, 3000, 3))
    items, metrics = [network(i, width=128) for i in range(2)], {"r2": METRICS["r2"]}
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        run, _ = scored(members=items, validation=(x, x[:, 0]), metrics=metrics, memory=200_000)
    expected = [r2_score(x[:, 0], outputs_of(member, x)) for member in run.members]
    assert_close(run.scores, np.array(expected), 1e-4)


def test_metrics_are_not_given_a_failed_members_outputs():
    def fragile(member, batch, key, *, poison):
        return poison * loss(member, batch, key)

    with pytest.warns(RuntimeWarning, match=r"Members \[0\] stopped"):
        run, _ = scored(
            members=ITEMS[::2],
            loss=fragile,
            hyper={"poison": [np.nan, 1]},
            monitor="r2",
            mode="max",
        )
    assert np.isnan(run.history["r2"]).tolist() == [[True, False]] * 2
    assert run.ranking[-1] == 0


def sorting(outputs, data):
    return data[1].sort()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": {"each": lambda out, _: out["y"]}}, r"metrics\['each'\].*member 0.*\[23\]"),
        ({"metrics": {"word": lambda *_: "good"}}, r"metrics\['word'\] must return one real"),
        ({"metrics": {"sorting": sorting}}, "read-only"),
        ({"metrics": {"loss": sorting}}, "cannot have an entry 'loss'"),
        ({"metrics": [sorting]}, "`metrics` must be a dict of functions"),
        ({"metrics": None}, "`predict` and `metrics` go together"),
        ({"predict": None}, "`predict` and `metrics` go together"),
        ({"predict": lambda member, batch: member["v"]}, "one output an example.*member 0"),
        ({"validation": None}, "`metrics` needs `validation`"),
        ({"validation": iter(BATCHES), "epochs": 1}, "`validation` is a one-shot"),
        ({"validation": BATCHES, "validation_batch_size": 2}, "leave out `validation_batch_size`"),
        ({"validation_batch_size": 0}, "`validation_batch_size` must be at least 1"),
        ({"monitor": "f1"}, r"`monitor` is 'f1'.*\['loss', 'r2', 'auc'\]"),
        ({"monitor": "r2", "mode": "highest"}, "`mode` must be"),
        ({"mode": "max", "validation_loss": loss}, "needs `monitor`"),
        ({"monitor": None}, r"\['r2', 'auc'\] could rank.*`monitor='r2'`"),
        ({"metrics": {"fit": METRICS["r2"]}, "mode": None}, 'Give mode="max"'),
    ],
)
def test_bad_input_raises_before_training(changes, message):
    def noting(member, batch, key):
        jax.debug.callback(lambda: steps.append(1))
        return loss(member, batch, key)

    steps = []
    with pytest.raises((ValueError, TypeError), match=message):
        scored(members=ITEMS[:1], loss=noting, **changes)
    jax.effects_barrier()
    assert not steps
