"""An ensemble of critics, with a minimum over members and target networks.

The world is a chain with a reward at its right end, so the true values are known.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast import nn

STATES, DISCOUNT = 8, 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--critics", type=int, default=10)
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()

    states = jnp.eye(STATES)
    following = np.maximum(np.arange(STATES)[:, None] + [-1, 1], 0)  # for left and right
    is_goal, following = following == STATES, np.minimum(following, STATES - 1)
    net = nn.Ensemble([nn.Dense(32), nn.Relu(), nn.Dense(2)], arguments.critics)
    optimizer = optax.adam(3e-3)

    def step(carry, _):
        critics, targets, state = carry
        best = targets(states).min(0).max(-1)  # the minimum over members curbs optimism
        wanted = jnp.where(is_goal, 1, DISCOUNT * best[following])
        gradient = jax.grad(lambda critics: jnp.mean((critics(states) - wanted) ** 2))(critics)
        updates, state = optimizer.update(gradient, state)
        critics = optax.apply_updates(critics, updates)
        return (critics, optax.incremental_update(critics, targets, 0.05), state), None

    critics = net.init(states)
    start = critics, critics, optimizer.init(critics)
    (critics, *_), _ = jax.lax.scan(step, start, length=arguments.steps)
    true = DISCOUNT ** np.arange(STATES)[::-1]
    print(f"largest error {np.abs(critics(states).min(0).max(-1) - true).max():.3f}")
    print("the first critic alone:", np.round(critics.member(0)(states).max(-1), 2))


if __name__ == "__main__":
    main()
