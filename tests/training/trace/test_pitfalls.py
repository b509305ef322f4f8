"""Fits that could easily run, and give something other than what was meant."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.model_selection import KFold

import abreast as ab
from tests.helpers import assert_close, keys
from tests.training.problems import DATA, fit, loss, network, walk

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X, Y = map(np.asarray, DATA)
ITEMS = [network(i) for i in range(2)]
SGD = optax.sgd(0.1)


def in_epoch(number, action):
    return lambda epoch: action(epoch) if epoch.number == number else None


@pytest.mark.slow
def test_a_whole_number_in_hyper_may_be_replaced_by_a_fraction(tmp_path):
    def run(epochs):
        return fit(
            [{"w": np.float32(0)}, {"w": np.zeros(1, np.float32)}],
            lambda member, batch, key: -member["w"].sum(),
            optax.inject_hyperparams(optax.sgd, static_args=("momentum", "nesterov")),
            np.zeros(1),
            epochs=epochs,
            hyper={"learning_rate": [1, 2]},
            callback=in_epoch(0, lambda epoch: epoch.replace(0, hyper={"learning_rate": 0.5})),
            checkpoint=tmp_path,
        )

    for result in (run(2).resume(1), run(3)):
        assert result.hyper["learning_rate"].tolist() == [0.5, 2]
        assert [member["w"].sum() for member in result.members] == [2, 6]


@pytest.mark.parametrize("patience", [None, 5])
def test_a_member_put_in_after_the_last_epoch_has_no_score(patience):
    newcomer = {"w": jnp.full((), 50.0), "goal": jnp.array(0)}  # weakly typed, unlike the rest
    replace = in_epoch(1, lambda epoch: epoch.replace(0, newcomer))
    run = walk([2, 3], epochs=2, patience=patience, callback=replace)
    assert_close((run.members[0], run.scores), (newcomer, np.array([np.nan, 1])))
    assert run.ranking == [1, 0]


def test_new_hyper_alone_keeps_the_best_weights():
    replace = in_epoch(1, lambda epoch: epoch.replace(0, hyper={"step": 50}))
    run = walk([2, 3], epochs=5, patience=2, callback=replace)
    assert_close(run.history["validation"][:, 0], np.array([1, 0, 50, 100, np.nan]))
    assert (run.members[0]["w"], run.scores[0]) == (2, 0)


def test_a_weakly_typed_member_may_be_replaced_by_one_from_the_run():
    items = [{"w": jnp.full((), value)} for value in (1.0, 5.0)]
    replace = in_epoch(0, lambda epoch: epoch.replace(0, epoch.members[1]))
    run = fit(items, lambda member, *_: -member["w"], optax.sgd(1), X, epochs=2, callback=replace)
    assert [member["w"] for member in run.members] == [7, 7]


def test_a_stream_keeps_64_bits():
    batches = [np.full(2, 1 + 1e-12 * i) for i in range(4)]
    with jax.enable_x64():
        arguments = {"epochs": 1, "validation": batches}
        run = fit(
            [np.float64(0)], lambda w, x, key: -w * x.mean(), optax.sgd(1), batches, **arguments
        )
        assert_close((run.members[0], run.scores[0]), (4 + 6e-12, -4 - 12e-12), 1e-15)


@pytest.mark.slow
def test_folds_of_unequal_size_equal_separate_fits():
    rows, held_out = zip(*KFold(4).split(X), strict=True)
    own, arguments = keys(4), {"epochs": 2, "batch_size": 9}
    folds = {"rows": rows, "validation": DATA, "validation_rows": held_out}
    run = fit(ITEMS * 2, loss, SGD, DATA, rng=own, **folds, **arguments)
    for i in range(4):
        data, (x, y) = ((X[part], Y[part]) for part in (rows[i], held_out[i]))
        alone = fit([ITEMS[i % 2]], loss, SGD, data, rng=[own[i]], **arguments).members[0]
        error = np.tanh(x @ np.asarray(alone["w"])) @ np.asarray(alone["v"]) - y
        assert_close((run.members[i], run.scores[i]), (alone, np.mean(error**2)))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body, self.head = nnx.Linear(3, 2, rngs=rngs), nnx.Linear(2, 1, rngs=rngs)


def net_loss(net, batch, key):
    return (net.head(net.body(batch)) ** 2).mean()


def head_only(labels):
    return optax.partition({"train": SGD, "hold": optax.set_to_zero()}, labels)


def test_labels_by_path_apply_to_an_nnx_member_as_to_its_state():
    def label(path, _):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        return "train" if name in ("head/bias/value", "head/kernel/value") else "hold"

    net = Net()
    run = fit([net], net_loss, head_only(lambda w: jax.tree.map_with_path(label, w)), X, epochs=1)
    before, after = nnx.state(net), nnx.state(run.members[0])
    gradient = nnx.grad(net_loss)(net, X, None)
    assert_close(after["body"], before["body"], tolerance=0)
    assert_close(after["head"], jax.tree.map(lambda w, g: w - 0.1 * g, before, gradient)["head"])


def test_a_tree_of_labels_works_or_is_refused_with_the_fix():
    run = fit(ITEMS, loss, head_only({"w": "hold", "v": "train"}), DATA, epochs=1)
    step = 0.1 * jax.grad(loss)(ITEMS[1], DATA, None)["v"]
    assert_close(run.members[1], {**ITEMS[1], "v": ITEMS[1]["v"] - step})
    labels = jax.tree.map(lambda _: "train", Net())
    with pytest.raises(ValueError, match="give a function that makes one"):
        fit([Net()], net_loss, head_only(labels), X, epochs=1)


def objective(member):
    return loss(member, DATA, None)


@pytest.mark.parametrize("is_opaque", [False, True])
def test_sharpness_aware_minimization_trains_as_alone(is_opaque):
    sam = optax.contrib.sam(SGD, optax.sgd(0.01), opaque_mode=is_opaque)
    extra = {"grad_fn": lambda member, _: jax.grad(objective)(member)} if is_opaque else {}

    @jax.jit
    def step(member, state):
        updates, state = sam.update(jax.grad(objective)(member), state, member, **extra)
        return optax.apply_updates(member, updates), state

    expected, _ = step(*step(*step(ITEMS[1], sam.init(ITEMS[1]))))
    assert_close(fit(ITEMS, loss, sam, DATA, epochs=3).members[1], expected)


def test_an_isolated_line_search_is_as_alone():
    def first_update(optimizer, weights, value, grad):
        extra = {"value": value, "grad": grad, "value_fn": objective}
        return optimizer.update(grad, optimizer.init(weights), weights, **extra)[0]

    first_update, lbfgs = (
        jax.jit(first_update, static_argnums=0),
        optax.lbfgs(memory_size=2, linesearch=optax.scale_by_backtracking_linesearch(5)),
    )
    values, grads = zip(*map(jax.jit(jax.value_and_grad(objective)), ITEMS), strict=True)
    found = first_update(ab.isolate(lbfgs), ab.Members(ITEMS), np.array(values), ab.Members(grads))
    assert_close(found[1], first_update(lbfgs, ITEMS[1], values[1], grads[1]))


def test_lookahead_is_refused_with_the_reason():
    with pytest.raises(TypeError, match=r"optax\.lookahead.*Use ab\.iterate"):
        fit(ITEMS, loss, optax.lookahead(SGD, 2, 0.5), DATA, epochs=1)


@pytest.mark.slow
def test_a_healthy_fit_runs_under_strict_settings():
    arguments, hyper = {"batch_size": 10, "patience": 1}, {"learning_rate": [0.0, 0.1]}
    with strictness():
        run = fit(ITEMS, loss, optax.sgd, DATA, epochs=3, hyper=hyper, validation=DATA, **arguments)
    assert 0 in run.stopped and not run.failed
    assert_close(run.scores, np.array([objective(member) for member in run.members]))


def test_a_healthy_iteration_runs_under_strict_settings():
    def step(state, key):
        return {"n": state["n"] + 1, "x": state["x"] / 2}, {**state, "is_odd": state["n"] % 2 == 1}

    with strictness():
        states = [{"n": np.int8(0), "x": np.float16(8)}] * 2
        run = ab.iterate(step, states, steps=3, report_every=2, progress=False)
    expected = {"n": [0.5, 2], "x": [6, 2], "is_odd": [0.5, 0]}
    assert {name: rows[:, 1].tolist() for name, rows in run.history.items()} == expected


@contextlib.contextmanager
def strictness():
    with (
        jax.debug_nans(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        yield


def fit_a_line(data, loss=lambda m, batch, key: ((m["w"] - batch[0]) ** 2).mean(), **given):
    members = [{"w": np.float32(0)}]
    return ab.fit(members, loss, optax.sgd(0.1), data, epochs=3, progress=False, **given)


def test_a_newcomers_mistakes_are_told_the_fix(tmp_path):
    def search(make, config):
        ab.search(
            make, lambda m, x, key: 0.0, optax.sgd(1), np.ones(4), [config], epochs=1, folds=2
        )

    data = (np.ones(2),)
    for mistake, message in [
        (lambda: fit_a_line(data, lambda m, batch: 0.0), r"loss\(member, batch, key\)"),
        (lambda: fit_a_line(data, lambda m, batch, key: (0.0, m, {})), "give `has_aux=True`"),
        (lambda: search(lambda width: {}, {"width": 1}), r"make\(key, width"),
        (lambda: search(lambda key: {}, {"epochs": 1}), "one for them all"),
        (lambda: ab.save(tmp_path / "f", fit_a_line(data)), "Save its `members`"),
    ]:
        with pytest.raises(TypeError, match=message):
            mistake()
    with pytest.warns(RuntimeWarning, match="none is left. Look for"):
        fit_a_line((np.full(2, 1e30),))
