"""A seed gives what it gave in the release, which computed every literal here."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import abreast as ab
from abreast import nn

IDS = np.arange(5)
STREAM = [(IDS[:2],), (IDS[2:4],), (IDS[4:],)]


def assert_near(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def assert_same(actual, expected):
    assert np.asarray(actual).tolist() == expected


def shapes(arrays):
    return {path: array.shape for path, array in arrays.items()}


def test_dense_weights():
    weights = nn.Dense(2).init(jnp.ones((1, 2))).weights
    assert shapes(weights) == {"b": (2,), "w": (2, 2)}
    assert_near(weights["w"], [[0.03996, 0.35812], [-0.165563, -0.606352]])
    assert_near(weights["b"], [0.0, 0.0])


def test_conv_weights():
    weights = nn.Conv(2, 2).init(jnp.ones((1, 3, 3, 1)), rng=1).weights
    assert shapes(weights) == {"b": (2,), "w": (2, 2, 1, 2)}
    assert_near(
        weights["w"].ravel(),
        [0.565489, 0.417264, 0.018396, -0.669516, -0.300265, 0.816317, 0.83768, 0.90816],
    )


def test_ensemble_weights():
    weights = nn.Ensemble(nn.Dense(1), 3).init(jnp.ones((1, 2)), rng=2).weights
    assert shapes(weights) == {"layer/b": (3, 1), "layer/w": (3, 2, 1)}
    assert_near(
        weights["layer/w"][..., 0],
        [[-0.139582, 0.321664], [1.28831, 0.207323], [0.137389, -0.368189]],
    )


def test_created_members():
    net, keys = nn.Serial(nn.Dense(1), nn.Dense(1)), jax.random.split(jax.random.key(3), 2)
    members = ab.Members.create(lambda key: net.init(jnp.ones((1, 2)), key), keys)
    assert_near(
        [model.weights["0/w"][:, 0] for model in members],
        [[0.288778, 1.604765], [-0.930325, 0.591169]],
    )
    assert_near([model.weights["1/w"][0, 0] for model in members], [1.492199, -1.371729])


def dropout_mask(layer):
    x = jnp.ones(12)
    return (layer.init(x).apply(x, rng=4, training=True)[0] != 0).astype(int)


def test_dropout_masks():
    assert_same(dropout_mask(nn.Dropout(0.5)), [0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 1, 0])
    assert_same(
        dropout_mask(nn.Serial(nn.Dropout(0.25), nn.Dropout(0.25))),
        [1, 0, 0, 1, 1, 1, 1, 0, 1, 0, 0, 0],
    )
    assert_same(
        dropout_mask(nn.Ensemble(nn.Dropout(0.5), 2)),
        [[1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 0], [1, 0, 1, 1, 0, 1, 0, 1, 1, 0, 0, 0]],
    )


def tag(key):
    """Stands for a key, and is small enough to survive a float32 mean."""
    return (jax.random.bits(key, dtype=jnp.uint32) % 10_000).astype(int)


def recorded(data, length=10, **options):
    """For each of two members, the examples of two epochs, and the key that came with each."""

    def loss(member, batch, key):
        (ids,) = batch
        places = member["count"] + jnp.arange(len(ids))
        return member["w"] ** 2, {
            **member,
            "ids": member["ids"].at[places].set(ids),
            "tags": member["tags"].at[places].set(tag(key)),
            "count": member["count"] + len(ids),
        }

    blank = jnp.full(length, -1, int)
    member = {"w": jnp.ones(()), "ids": blank, "tags": blank, "count": jnp.zeros((), int)}
    run = ab.fit([member] * 2, loss, optax.sgd(0.1), data, epochs=2, progress=False, **options)
    assert [int(member["count"]) for member in run.members] == [length] * 2
    return ([member[name] for member in run.members] for name in ("ids", "tags"))


def test_order_and_keys_with_a_short_last_batch():
    ids, tags = recorded((IDS,), batch_size=2)
    assert_same(ids, [[2, 1, 0, 3, 4, 4, 3, 2, 0, 1], [1, 3, 0, 4, 2, 0, 2, 1, 4, 3]])
    assert_same(
        tags,
        [
            [5880, 5880, 1001, 1001, 9247, 7726, 7726, 2772, 2772, 8308],
            [3174, 3174, 1813, 1813, 4965, 6805, 6805, 2592, 2592, 2797],
        ],
    )


def test_order_and_keys_with_rows():
    rows = np.array([[0, 2, 4, 6, 8], [9, 7, 7, 3, 1]])
    ids, tags = recorded((np.arange(10),), batch_size=2, rows=rows, rng=5)
    assert_same(ids, [[0, 6, 4, 2, 8, 2, 6, 0, 4, 8], [3, 1, 7, 7, 9, 7, 1, 7, 3, 9]])
    assert_same(
        tags,
        [
            [3669, 3669, 7148, 7148, 789, 6431, 6431, 8891, 8891, 5987],
            [9667, 9667, 8255, 8255, 2625, 413, 413, 1874, 1874, 1097],
        ],
    )


def test_order_and_keys_with_one_batch():
    ids, tags = recorded((IDS,), rng=jax.random.key(6))
    assert_same(ids, [[0, 1, 2, 3, 4, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]])
    assert_same(
        tags,
        [
            [1353, 1353, 1353, 1353, 1353, 9192, 9192, 9192, 9192, 9192],
            [1498, 1498, 1498, 1498, 1498, 3253, 3253, 3253, 3253, 3253],
        ],
    )


def test_order_and_keys_of_a_stream():
    ids, tags = recorded(STREAM, rng=jax.random.split(jax.random.key(7), 2))
    assert_same(ids, [[0, 1, 2, 3, 4, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 0, 1, 2, 3, 4]])
    assert_same(
        tags,
        [
            [7222, 7222, 4620, 4620, 1043, 9024, 9024, 3081, 3081, 7143],
            [4593, 4593, 9118, 9118, 2460, 5240, 5240, 946, 946, 9001],
        ],
    )


def validation_tags(data, **options):
    """For each of two epochs and two members' keys, the key that came with each example."""

    # Validation carries no state, so each member reports one example's key as its score.
    def report(member, batch, key):
        return jnp.mean((batch[0] == member["watched"]) * tag(key) * float(len(IDS)))

    run = ab.fit(
        [{"w": jnp.ones(()), "watched": jnp.array(i)} for i in np.tile(IDS, 2)],
        lambda member, batch, key: member["w"] ** 2,
        optax.sgd(0.1),
        data,
        epochs=2,
        rng=jax.random.split(jax.random.key(8), 2)[np.repeat([0, 1], len(IDS))],
        validation=data,
        validation_loss=report,
        progress=False,
        **options,
    )
    return np.rint(run.history["validation"]).astype(int).reshape(2, 2, len(IDS))


def test_validation_keys_with_a_short_last_batch():
    assert_same(
        validation_tags((IDS,), batch_size=2, validation_batch_size=2),
        [
            [[7336, 7336, 1242, 1242, 2065], [6946, 6946, 4709, 4709, 8246]],
            [[9885, 9885, 3195, 3195, 4458], [4767, 4767, 9690, 9690, 6615]],
        ],
    )


def test_validation_keys_of_a_stream():
    assert_same(
        validation_tags(STREAM),
        [
            [[7336, 7336, 1242, 1242, 2065], [6946, 6946, 4709, 4709, 8246]],
            [[9885, 9885, 3195, 3195, 4458], [4767, 4767, 9690, 9690, 6615]],
        ],
    )


def test_a_short_fit():
    def loss(model, batch, key):
        return jnp.mean((model(batch[0])[:, 0] - batch[1]) ** 2)

    x = np.sin(np.arange(34, dtype=np.float32) ** 2).reshape(17, 2)
    y = x[:, 0] - 2 * x[:, 1]
    net = nn.Serial(nn.Dense(3), nn.Tanh(), nn.Dense(1))
    keys = jax.random.split(jax.random.key(9), 3)
    run = ab.fit(
        ab.Members.create(lambda key: net.init(x, key), keys),
        loss,
        optax.sgd,
        (x[:11], y[:11]),
        epochs=6,
        batch_size=4,
        hyper={"learning_rate": [0.01, 0.1, 0.2]},
        validation=(x[11:], y[11:]),
        patience=2,
        progress=False,
    )
    assert_near(
        run.history["loss"],
        [
            [1.818286, 1.854843, 2.367881],
            [1.575599, 0.742086, 0.155012],
            [1.384675, 0.319741, 0.072794],
            [1.19452, 0.172798, np.nan],
            [1.055571, 0.115642, np.nan],
            [0.934685, np.nan, np.nan],
        ],
    )
    assert_near(
        run.history["validation"],
        [
            [0.99131, 0.33016, 0.114941],
            [0.849193, 0.086382, 0.229845],
            [0.732735, 0.026221, 0.159544],
            [0.632767, 0.053097, np.nan],
            [0.551363, 0.050344, np.nan],
            [0.478944, np.nan, np.nan],
        ],
    )
    assert_near(run.scores, [0.478944, 0.026221, 0.114941])
    assert_same(run.stopped, [1, 2])
    assert_same(run.failed, [])
    assert_same(run.ranking, [1, 2, 0])
    assert_near(run.hyper["learning_rate"], [0.01, 0.1, 0.2])
    assert_near(
        [model.weights["2/w"][:, 0] for model in run.members],
        [
            [-0.722622, 0.762903, -0.821289],
            [1.490124, -0.763184, -0.188211],
            [-0.329502, 1.519871, 0.482101],
        ],
    )


@pytest.mark.parametrize(
    "arguments",
    [(optax.adam(0.1),), (optax.adam, {"learning_rate": [0.1, 0.2, 0.3]})],
    ids=["optimizer", "factory"],
)
def test_the_structure_of_isolated_state(arguments):
    """Programs save this state, and load it by path and shape."""
    items = [{"w": jnp.ones(n), "steps": jnp.array(0), "body": jnp.ones(5)} for n in (4, 3, 4)]
    state = ab.isolate(*arguments).init(ab.Members(items, shared=lambda path: "body" in path))

    def of_kind(count, width):
        moment = {"w": f"float32{count, width}", "steps": None, "body": None}
        return optax.ScaleByAdamState(f"int32({count},)", moment, moment), optax.EmptyState()

    described = jax.tree.map(lambda array: f"{array.dtype}{array.shape}", state)
    expected = of_kind(2, 4), of_kind(1, 3)
    assert described == expected
    assert jax.tree.structure(described) == jax.tree.structure(expected)
