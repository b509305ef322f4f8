"""Runs of unlike members in one program, against a loop of plain optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abreast as ab
from abreast import nn
from abreast.training.data import shuffled
from tests.fuzz.packs import poisoned
from tests.helpers import assert_close, compilations, devices, normal
from tests.training.loops import alone
from tests.training.problems import ADAM, DATA, fit, loss, network, noisy_loss

WIDTHS = [4, 7, 2, 7]
NETS = [network(seed, width) for seed, width in enumerate(WIDTHS)]
HELD_OUT = normal(5, 9, 3), normal(6, 9)
slow, extended = pytest.mark.slow, pytest.mark.extended


def packed(*args, **kwargs):
    with poisoned():
        run = fit(*args, **kwargs)
    assert run.plan.kinds > run.plan.programs == 1, run.plan.apart
    return run


def assert_like_the_loop(run, nets, *args, tolerance=1e-4, **kwargs):
    for i, net in enumerate(nets):
        members, state, means = alone(net, i, *args, **kwargs)
        actual = run.members[i], run.optimizer_state(i), run.history["loss"][:, i]
        assert_close(actual, (members[-1], state, means), tolerance)


def sorted_loss(member, batch, key):
    """It ranks the examples, so a short batch needs a program of its own."""
    x, y = batch
    return jnp.sort((jnp.tanh(x @ member["w"]) @ member["v"] - y) ** 2)[1:].mean()


@pytest.mark.parametrize(
    ("loss", "batch_size"),
    [
        (noisy_loss, 11),  # the last batch has one example
        pytest.param(sorted_loss, 10, marks=slow),
    ],
)
def test_weights_optimizer_state_and_history_are_each_members_own(loss, batch_size):
    run = packed(NETS, loss, ADAM, DATA, epochs=2, batch_size=batch_size)
    assert_like_the_loop(run, NETS, loss, ADAM, 2, batch_size)


@slow
@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([5, 5, 5, 5], [23, 22, 20, 12]),
        ([4, 8, None, 7], [23, 16, 9, 6]),
        ([None] * 4, [9, 8, 8, 7]),
    ],
)
def test_members_with_other_batch_sizes_and_folds_share_a_program(sizes, counts):
    rows = [np.random.default_rng(count).permutation(23)[:count] for count in counts]
    held_out = [np.arange(9)[start:] for start in (0, 1, 2, 1)]
    run = packed(
        *(NETS, noisy_loss, ADAM, DATA),
        **{"epochs": 2, "batch_size": sizes, "rows": rows},
        **{"validation": HELD_OUT, "validation_loss": loss, "validation_rows": held_out},
    )
    for i, net in enumerate(NETS):
        members, state, means = alone(net, i, noisy_loss, ADAM, 2, sizes[i] or counts[i], rows[i])
        assert_close((run.members[i], run.optimizer_state(i)), (members[-1], state), 1e-4)
        scores = [loss(member, [x[held_out[i]] for x in HELD_OUT], None) for member in members]
        actual = run.history["loss"][:, i], run.history["validation"][:, i]
        assert_close(actual, (means, np.array(scores)), 1e-4)


ACROSS_A_TENSOR = {
    "clipping": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, 0.9)),
    "lamb": optax.lamb(0.05, weight_decay=0.1),
    "adafactor": optax.adafactor(0.05, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.05),
    "adagrad, which does not start at zero": optax.adagrad(0.1),
}


@slow
@pytest.mark.parametrize("name", ACROSS_A_TENSOR)
def test_an_optimizer_sees_only_a_members_own_entries(name):
    nets, optimizer = [network(n, n) for n in (4, 7)], ACROSS_A_TENSOR[name]
    run = packed(nets, loss, optimizer, DATA, epochs=3)
    assert_like_the_loop(run, nets, loss, optimizer, 3)


@slow
def test_an_optimizer_that_acts_by_shape_does_so_in_a_pack():
    optimizer = optax.stateless(lambda grads, _: {n: -g / len(g) for n, g in grads.items()})
    run = packed(NETS, loss, optimizer, DATA, epochs=2)
    assert_like_the_loop(run, NETS, loss, optimizer, 2)


@extended
def test_a_line_search_sees_the_short_batch():
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(4))
    run = packed(NETS, loss, optimizer, DATA, epochs=1, batch_size=9)
    assert_like_the_loop(run, NETS, loss, optimizer, 1, 9, tolerance=1e-3)


@slow
def test_rows_hyperparameters_validation_and_metrics():
    rates, rows = [0.01, 0.02, 0.05, 0.1], np.random.default_rng(0).integers(0, 23, (4, 9))
    run = packed(
        *(NETS, loss, optax.adam, DATA),
        **{"epochs": 2, "batch_size": 5, "rows": rows, "hyper": {"learning_rate": rates}},
        validation=HELD_OUT,
        validation_loss=loss,
        predict=lambda member, batch: jnp.tanh(batch[0] @ member["w"]) @ member["v"],
        metrics={"error": lambda outputs, data: np.mean((outputs - data[1]) ** 2)},
    )
    for i, net in enumerate(NETS):
        members, _, _ = alone(net, i, loss, optax.adam(rates[i]), 2, 5, rows[i])
        scores = np.array([loss(member, HELD_OUT, None) for member in members])
        actual = run.members[i], run.history["validation"][:, i], run.history["error"][:, i]
        assert_close(actual, (members[-1], scores, scores), 1e-4)


@slow
def test_predictions_as_wide_as_the_member_reach_metrics_unpadded():
    with poisoned():
        run = fit(
            *(NETS, loss, ADAM, DATA),
            epochs=1,
            validation=HELD_OUT,
            predict=lambda member, batch: batch[0] @ member["w"],
            metrics={"width": lambda outputs, data: outputs.shape[1]},
            mode="max",
        )
    assert run.history["width"][0].tolist() == WIDTHS


@slow
def test_early_stopping_gives_each_its_best():
    optimizer = optax.sgd(0.3)
    run = packed(NETS, loss, optimizer, DATA, epochs=8, validation=HELD_OUT, patience=1)
    assert run.stopped
    for i, net in enumerate(NETS):
        members, _, _ = alone(net, i, loss, optimizer, 8)
        scores = [loss(member, HELD_OUT, None) for member in members]
        best = next((n for n in range(7) if scores[n + 1] >= scores[n]), 7)
        assert_close(run.members[i], members[best], 1e-4)


@slow
def test_a_member_fails_under_its_own_index_and_harms_no_other():
    with pytest.warns(RuntimeWarning, match=r"Members \[2\] stopped being finite"):
        run = packed(
            NETS, loss, optax.sgd, DATA, epochs=2, hyper={"learning_rate": [0.1, 0.1, np.inf, 0.1]}
        )
    assert run.failed == [2]
    expected = [alone(net, i, loss, optax.sgd(0.1), 2)[0][-1] for i, net in enumerate(NETS)]
    assert_close(list(run.members), [*expected[:2], NETS[2], expected[3]])


@slow
def test_a_callback_replaces_members_and_a_run_resumes():
    def callback(epoch):
        if epoch.number == 0:
            assert [len(member["v"]) for member in epoch.members] == WIDTHS
            epoch.replace(2, network(9, 2))
            epoch.replace(3, source=1)

    with poisoned():
        run = packed(NETS, loss, ADAM, DATA, epochs=2, callback=callback).resume(1)
    starts = [(NETS[0], 3), (NETS[1], 3), (network(9, 2), 2), (NETS[1], 3)]
    assert_close(
        list(run.members), [alone(net, 0, loss, ADAM, n)[0][-1] for net, n in starts], 1e-4
    )


@slow
@pytest.mark.parametrize("packs", [(True, False), pytest.param((False, True), marks=extended)])
def test_a_checkpoint_resumes_however_it_was_packed(packs, tmp_path):
    for epochs, pack in enumerate(packs, 1):
        with poisoned():
            run = fit(NETS, loss, ADAM, DATA, epochs=epochs, checkpoint=tmp_path, pack=pack)
        assert run.plan.programs == (1 if pack else 3)
    assert_like_the_loop(run, NETS, loss, ADAM, 2)


@extended
def test_a_checkpoints_probes_give_the_same_results_packed_or_not(tmp_path):
    def reworded(member, batch, key):
        return (loss(member, batch, key) + 1) - 1

    def changed(member, batch, key):
        return loss(member, batch, key) * (1.1 if len(member["v"]) == 2 else 1)

    packed(NETS, loss, ADAM, DATA, epochs=1, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="`loss`"):
        fit(NETS, changed, ADAM, DATA, epochs=2, checkpoint=tmp_path)
    fit(NETS, reworded, ADAM, DATA, epochs=2, checkpoint=tmp_path, pack=False)


@slow
@pytest.mark.parametrize("shape", [(2,), pytest.param((2, 2), marks=extended)])
def test_on_a_mesh(shape):
    grid = np.reshape(devices(np.prod(shape)), shape)
    mesh = jax.sharding.Mesh(grid, ["members", "examples"][: len(shape)])
    run = packed(NETS[:3], loss, ADAM, DATA, epochs=2, batch_size=10, mesh=mesh)
    assert_like_the_loop(run, NETS[:3], loss, ADAM, 2, 10)


@slow
def test_within_a_budget():
    run = packed(NETS, loss, ADAM, DATA, epochs=2, memory="64KiB")
    assert run.plan.bytes <= 64 << 10
    assert_like_the_loop(run, NETS, loss, ADAM, 2)


@slow
def test_shared_and_frozen_leaves_and_a_stream():
    def scaled_loss(member, batch, key):
        return loss(member, (batch[0] * member["scale"], batch[1]), key)

    scale, batches = normal(0, 3), [tuple(x[rows] for x in DATA) for rows in np.s_[:9, 9:]]
    members = ab.Members([net | {"scale": scale} for net in NETS], lambda path: "scale" in path)
    only_v = {"trainable": lambda path: "'v'" in path}
    run = packed(members, scaled_loss, optax.sgd(0.1), batches, epochs=1, **only_v)
    for member, actual in zip(members, run.members, strict=True):
        for batch in batches:
            member |= {"v": member["v"] - 0.1 * jax.grad(scaled_loss)(member, batch, None)["v"]}
        assert_close(actual, member)


def make(width, rate=0.2, activation=nn.Relu):
    layers = nn.Dense(width), nn.BatchNorm(), activation(), nn.Dropout(rate), nn.Dense(1)
    return nn.Serial(*layers).init(DATA[0], width)


def loss_and_model(model, batch, key, training=True):
    outputs, model = model.apply(batch[0], key, training=training)
    return jnp.mean((outputs[:, 0] - batch[1]) ** 2), model


@slow
def test_layers_with_state_dropout_and_other_activations():
    models = [make(4), make(6, 0.4, nn.Gelu), make(3, 0.1, nn.Tanh)]
    run = packed(models, loss_and_model, optax.sgd(0.1), DATA, epochs=1, batch_size=14)
    step = jax.jit(jax.grad(loss_and_model, has_aux=True))
    for i, model in enumerate(models):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), i), 0)
        for number, rows in enumerate(np.split(shuffled(key, jnp.arange(23), 23), [14])):
            grad, model = step(model, [x[rows] for x in DATA], jax.random.fold_in(key, number))
            weights = jax.tree.map(lambda w, g: w - 0.1 * g, model.weights, grad.weights)
            model = model.replace(weights=weights)
        assert_close(run.members[i], model, 1e-4)


@slow
def test_a_later_sweep_over_the_same_space_compiles_nothing():
    def sweep(widths, rates):
        models = list(map(make, widths, rates))
        with compilations() as seen:
            run = fit(models, loss_and_model, ADAM, DATA, epochs=1, batch_size=5, validation=DATA)
        assert run.plan.programs == 1
        return [details["fun_name"] for details in seen if "abreast_map" in details["fun_name"]]

    assert len(sweep([9, 14, 11, 5], [0.1, 0.2, 0.3, 0.4])) == 1
    assert sweep([13, 3, 10], [0.15, 0.25, 0.5]) == []


@slow
def test_a_long_run_has_more_size_classes_than_a_short_one():
    nets = [network(0, width) for width in (5, 6, 7, 8, 3000, 3001)]
    stopping = {"callback": lambda epoch: epoch.stop()}
    short, long = (fit(nets, loss, ADAM, DATA, epochs=n, **stopping).plan for n in (1, 10_000))
    assert (short.programs, long.programs) == (1, 3)  # even 3000 and 3001 are not worth masks
    assert long.apart == "padding would cost more than compiling"


def test_iterate_packs_its_states():
    def step(state, key, *, rate):
        x = jax.nn.softmax(state["x"] + rate * jax.random.normal(key, state["x"].shape))
        return {"x": x}, {"top": x.max(), "size": len(x)}

    states, rates = [{"x": normal(0, width)} for width in WIDTHS], [0.1, 0.2, 0.3, 0.4]
    with poisoned():
        run = ab.iterate(
            step, states, steps=3, report_every=1, hyper={"rate": rates}, progress=False
        )
    assert (run.plan.kinds, run.plan.programs) == (3, 1)
    for i, state in enumerate(states):
        for number in range(3):
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), i), number)
            state, report = step(state, key, rate=rates[i])
            assert_close({name: run.history[name][number, i] for name in report}, report)
        assert_close(run.members[i], state)
