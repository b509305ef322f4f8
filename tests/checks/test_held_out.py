"""Scores are those of the whole held-out set, and data with gaps does not pass for divergence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checks.linear import (
    HELD_OUT,
    SGD,
    STILL,
    V,
    W,
    X,
    Y,
    after_one_step,
    error,
    mse,
    predict,
)
from tests.helpers import assert_close
from tests.training.problems import fit

LINE = {"w": W}
STREAM = [tuple(x[part] for x in HELD_OUT) for part in (slice(8), slice(8, None))]


def errors(member, batch):
    return (predict(member, batch) - batch[1]) ** 2


MEANS = {
    "masked": lambda e, y: jnp.sum(e * (y > 1)) / jnp.maximum(jnp.sum(y > 1), 1),
    "masked and shifted": lambda e, y: 3 + jnp.mean(e, where=y > 1) / 2,
    "weighted": lambda e, y: jnp.average(e, weights=jnp.abs(y)),
    "in a loop": lambda e, y: jax.lax.fori_loop(0, 2, lambda i, total: total + e.mean(), 0.0),
}
OTHERS = {
    "root": lambda e, y: jnp.sqrt(e.mean()),
    "sum": lambda e, y: e.sum(),
    "largest": lambda e, y: e.max(),
    "r2": lambda e, y: e.sum() / jnp.sum((y - y.mean()) ** 2),
    "two counts": lambda e, y: e.sum() / jnp.abs(y).sum() + e.sum() / (y**2).sum(),
}


def score(total, **options):
    def loss(member, batch, key):
        return total(errors(member, batch), batch[1])

    run = fit([LINE], mse, STILL, (X, Y), epochs=1, validation_loss=loss, **options)
    return run.scores[0], loss(LINE, HELD_OUT, None)


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_a_stream_is_that_of_the_whole_set(name):
    assert_close(*score(MEANS[name], validation=STREAM))


@pytest.mark.parametrize("name", OTHERS)
def test_a_stream_is_refused_for_a_loss_that_is_no_mean(name):
    with pytest.raises(ValueError, match="`validation_loss` is no mean over examples"):
        score(OTHERS[name], validation=STREAM)


def test_a_stream_of_unknown_length_is_refused_only_if_it_has_two_batches():
    assert_close(*score(OTHERS["root"], validation=iter([HELD_OUT])))
    with pytest.raises(ValueError, match="is no mean"):
        score(OTHERS["root"], validation=iter(STREAM))


@settings(max_examples=5)
@given(st.sampled_from([*MEANS.values(), *OTHERS.values()]), st.integers(1, 11))
def test_the_size_of_a_batch_changes_no_score(total, size):
    assert_close(*score(total, validation=HELD_OUT, validation_batch_size=size))


def test_noise_and_negatives_from_the_batch_may_score_a_stream():
    def noisy(member, batch, key):
        return jnp.mean(errors(member, batch) + 1e-3 * jax.random.normal(key, batch[1].shape))

    def contrastive(member, batch, key):
        return -jnp.diag(jax.nn.log_softmax((batch[0] * member["w"]) @ batch[0].T)).mean()

    run = fit([LINE], noisy, STILL, (X, Y), epochs=1, validation=STREAM)
    assert_close(run.scores[0], mse(LINE, HELD_OUT, None), 2e-3)
    run = fit([LINE], contrastive, STILL, (X, Y), epochs=1, validation=STREAM)
    each = [contrastive(LINE, batch, None) for batch in STREAM]
    assert_close(run.scores[0], np.average(each, weights=[8, 4]))


def test_a_loss_that_is_no_mean_is_not_cut_to_fit():
    def wide(member, batch, key):
        hidden = jnp.tanh(predict(member, batch)[:, None] * jnp.ones(256)) @ jnp.eye(256)
        return jnp.sqrt(jnp.mean(hidden**2))

    x = np.tile(V, (200, 1))
    with pytest.raises(ValueError, match="cut to fit only for a mean"):
        fit([LINE], wide, STILL, (X,), epochs=1, validation=(x,), memory="1MiB")


@pytest.mark.parametrize(
    "mix",
    [lambda y: y - y.mean(), jnp.cumsum, jax.nn.softmax, lambda y: y + jnp.arange(len(y))],
    ids=["centred", "summed", "softmax", "by place"],
)
def test_a_predict_that_mixes_examples_sees_the_whole_set(mix):
    scoring = {"predict": lambda *given: mix(predict(*given)), "metrics": {"error": error}}
    start = {"w": 0 * W}  # at which no mixing shows
    run = fit([start], mse, SGD, (X, Y), epochs=1, batch_size=4, validation=HELD_OUT, **scoring)
    assert_close(run.scores[0], error(mix(V @ run.members[0]["w"]), HELD_OUT))
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        fit([start], mse, SGD, (X, Y), epochs=1, validation=STREAM, **scoring)


def test_a_predict_that_only_looks_as_if_it_mixed_runs_in_batches():
    sizes = set()

    def transposed(member, batch):
        sizes.add(len(batch[0]))
        return (member["w"][:, None] * batch[0].T).sum(0)

    scoring = {"validation": HELD_OUT, "predict": transposed, "metrics": {"error": error}}
    run = fit([LINE], mse, STILL, (X, Y), epochs=1, batch_size=4, **scoring)
    assert sizes == {4}
    assert_close(run.scores[0], error(V @ W, HELD_OUT))


@pytest.mark.parametrize("rows", [None, [np.arange(8)]])
def test_rows_that_both_train_and_score_are_refused(rows):
    split = {"epochs": 1, "rows": rows, "validation_rows": [np.arange(7, 12)]}
    with pytest.raises(ValueError, match="Member 0 trains on example 7 and is scored on it"):
        fit([LINE], mse, STILL, (X, Y), validation=(X.copy(), Y.copy()), **split)
    run = fit([LINE], mse, STILL, (X, Y), validation=HELD_OUT, **split)
    assert_close(run.scores[0], errors(LINE, HELD_OUT)[7:].mean())


def with_gap(array, *places, value=np.nan):
    array = array.copy()
    for place in places:
        array[place] = value
    return array


def masking(member, batch, key):
    is_known = ~jnp.isnan(batch[1])
    return jnp.mean(is_known * errors(member, (batch[0], jnp.nan_to_num(batch[1]))))


GAPPY = with_gap(X, (9, 1), value=np.inf), with_gap(Y, 2, 10)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": GAPPY, "batch_size": 5}, r"data\[0\] has a NaN or an infinity in example 9"),
        ({"data": [(X, Y), GAPPY]}, r"data\[1\]\[0\] has .* example 9"),
        ({"validation": GAPPY}, r"validation\[0\] has .* example 9"),
        ({"validation": [(X, Y), GAPPY]}, r"validation\[1\]\[0\] has .* example 9"),
        (
            {"validation": GAPPY, "predict": predict, "metrics": {"error": error}},
            r"metrics\['error'\] is not finite, since 3 of the held-out",
        ),
    ],
)
def test_a_gap_that_reaches_a_score_is_refused_by_its_place(given, message):
    with pytest.raises(ValueError, match=message):
        fit([LINE], masking, SGD, epochs=1, **{"data": (X, Y), **given})


def test_gaps_that_the_loss_masks_are_no_excuse_for_divergence():
    data, start = (X, GAPPY[1]), {"w": W / 2}
    with pytest.warns(RuntimeWarning, match=r"Members \[0\] stopped being finite"):
        rates = {"learning_rate": [np.inf, 0.1]}
        run = fit([start] * 2, masking, optax.sgd, data, epochs=1, hyper=rates, validation=data)
    assert_close(run.members[1], after_one_step(masking, start, data))
