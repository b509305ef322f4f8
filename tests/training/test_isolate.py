import jax
import jax.numpy as jnp
import optax
import pytest

import abreast as ab
from tests.helpers import assert_close, normal


def test_clipping_stays_within_a_member():
    grads = ab.Members([{"w": jnp.array([0.3, 0.4])}, {"w": jnp.array([600.0, 800.0])}])
    clip = ab.isolate(optax.clip_by_global_norm(1.0))
    updates, _ = clip.update(grads, clip.init(grads))
    assert_close([jnp.linalg.norm(update["w"]) for update in updates], [0.5, 1.0])


def test_mixed_kinds_with_their_own_rates_equal_separate_optimizers():
    def make(learning_rate):
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))

    items, rates = [{"w": normal(i, n)} for i, n in enumerate([2, 3, 2])], [0.1, 0.2, 0.3]

    def train(params, optimizer):
        state = optimizer.init(params)
        for _ in range(3):
            updates, state = jax.jit(optimizer.update)(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return params

    together = train(ab.Members(items), ab.isolate(make, {"learning_rate": rates}))
    assert_close(list(together), [train(p, make(r)) for p, r in zip(items, rates, strict=True)])


def test_shared_leaves_and_integers_stay():
    items = [{"body": jnp.ones(2), "head": jnp.ones(()), "n": jnp.array(7)}] * 2
    members = ab.Members(items, shared=lambda path: "body" in path)
    grads = jax.grad(
        lambda m: ab.map(lambda p: p["body"].sum() * p["head"], m, out_axes="sum"), allow_int=True
    )(members)
    optimizer = ab.isolate(optax.sgd(0.25))
    updates, _ = optimizer.update(grads, optimizer.init(members), members)
    expected = {"body": jnp.ones(2), "head": 0.5, "n": 7}
    assert_close(optax.apply_updates(members, updates)[1], expected)


def test_bad_input():
    members = ab.Members([{"w": jnp.ones(1)}] * 3)
    with pytest.raises(ValueError, match=r"hyper\['learning_rate'\] has 2 values.*3 members"):
        ab.isolate(optax.sgd, {"learning_rate": [1.0, 2.0]}).init(members)
    with pytest.raises(TypeError, match="must be a factory"):
        ab.isolate(optax.sgd(1.0), {"learning_rate": [1.0]})
    with pytest.raises(TypeError, match="needs `hyper`"):
        ab.isolate(optax.sgd)
    with pytest.raises(TypeError, match="`params` is a dict"):
        ab.isolate(optax.sgd(1.0)).init({})


@pytest.mark.slow
def test_noise_from_an_rbg_key_is_that_of_the_optimizer_alone():
    optimizer = optax.noisy_sgd(0.1, eta=1.0, key=jax.random.key(0, impl="rbg"))
    items = [{"w": jnp.full(3, float(i))} for i in range(3)]
    members, isolated = ab.Members(items), ab.isolate(optimizer)
    state, states = isolated.init(members), [optimizer.init(item) for item in items]
    for update in (isolated.update, jax.jit(isolated.update)):
        updates, state = update(members, state)
        expected, states = zip(*map(optimizer.update, items, states), strict=True)
        assert_close(list(updates), list(expected))
