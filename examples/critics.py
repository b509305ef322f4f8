"""An ensemble of critics with dropout and target networks, of which a random pair sets each target.

The random subset is from Chen et al., "Randomized Ensembled Double Q-Learning" (2021). The world is
a chain with a reward at its right end, so the true values are known.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn

STATES, DISCOUNT = 8, 0.9
CRITIC = nn.Serial(nn.Dense(32), nn.Dropout(0.01), nn.Relu(), nn.Dense(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--critics", type=int, default=10)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    states = jnp.eye(STATES)
    following = np.maximum(np.arange(STATES)[:, None] + [-1, 1], 0)  # for left and right
    is_goal, following = following == STATES, np.minimum(following, STATES - 1)
    count, optimizer = (
        arguments.critics,
        optax.adam(optax.cosine_decay_schedule(1e-2, arguments.steps)),
    )

    def loss(critics, wanted, key):
        def error(critic, key):
            values, _ = critic.apply(states, key, training=True)  # each draws its own dropout
            return jnp.mean((values - wanted) ** 2)

        return ab.map(error, critics, jax.random.split(key, count), out_axes="mean")

    def step(carry, key):
        (critics, targets, state), (choice, dropout) = carry, jax.random.split(key)
        pair = targets.take(jax.random.permutation(choice, count)[:2])
        best = pair(states).min(0).max(-1)  # the minimum over members curbs optimism
        wanted = jnp.where(is_goal, 1, DISCOUNT * best[following])
        updates, state = optimizer.update(jax.grad(loss)(critics, wanted, dropout), state)
        critics = optax.apply_updates(critics, updates)
        return (critics, optax.incremental_update(critics, targets, 0.05), state), None

    creating, training = jax.random.split(jax.random.key(0))
    critics = ab.Members.create(
        lambda key: CRITIC.init(states, key), jax.random.split(creating, count)
    )
    start = critics, critics, optimizer.init(critics)
    (critics, *_), _ = jax.lax.scan(step, start, jax.random.split(training, arguments.steps))
    true = DISCOUNT ** np.arange(STATES)[::-1]
    print(f"largest error {np.abs(critics(states).min(0).max(-1) - true).max():.3f}")
    print("the first critic alone:", np.round(critics[0](states).max(-1), 2))


if __name__ == "__main__":
    main()
