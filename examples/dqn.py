"""DQN on CartPole: a sweep over learning rates and discounts. Each run has its own replay buffer.

The world has the dynamics and limits of Gym's CartPole-v1, so the highest return is 500.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import abreast as ab
from abreast import nn

if __package__:
    from examples.ppo import TIME_LIMIT, push, upright
else:  # run as a script, which sees the files beside it
    from ppo import TIME_LIMIT, push, upright

CONFIGS = [{"learning_rate": r, "discount": d} for r in (1e-3, 3e-3) for d in (0.95, 0.99)]
SEEDS, STEPS = 3, 8_000
ROWS, CARTS, BATCH = 50_000, 8, 64
TARGET_RATE = 0.02
LEAST_EPSILON, EXPLORING_STEPS = 0.02, 2_000
TEST_EPISODES = 32
NETWORK = nn.Serial(nn.Dense(64), nn.Relu(), nn.Dense(64), nn.Relu(), nn.Dense(2))
USUAL_SIZES = np.float32([2.4, 2, 0.2, 2])  # of a cart's position, velocity, angle and spin


def action_values(network, carts):
    return network(carts / USUAL_SIZES)


def make(key, *, rows=ROWS):
    network_key, key = jax.random.split(key)
    carts = upright(key, CARTS)
    network = NETWORK.init(carts, network_key)
    buffer = {
        "carts": jnp.zeros((rows, 4)),
        "actions": jnp.zeros(rows, int),
        "after": jnp.zeros((rows, 4)),
        "fell": jnp.zeros(rows, bool),
    }
    return {
        "network": network,
        "target": network,
        "optimizer": optax.adam(0).init(network),
        "world": {"carts": carts, "age": jnp.zeros(CARTS, int)},
        "buffer": buffer,
        "steps": jnp.zeros((), int),
    }


def act(network, world, epsilon, key):
    """The world one step later, a row of experience for each cart, and the return to report."""
    explore_key, action_key, reset_key = jax.random.split(key, 3)
    greedy = action_values(network, world["carts"]).argmax(1)
    explores = jax.random.bernoulli(explore_key, epsilon, (CARTS,))
    actions = jnp.where(explores, jax.random.randint(action_key, CARTS, 0, 2), greedy)
    after, fell = push(world["carts"], actions)
    experience = {"carts": world["carts"], "actions": actions, "after": after, "fell": fell}
    age = world["age"] + 1  # each step earns 1, so this is also the return so far
    ended = fell | (age == TIME_LIMIT)
    world = {
        "carts": jnp.where(ended[:, None], upright(reset_key, CARTS), after),
        "age": jnp.where(ended, 0, age),
    }
    # This is NaN if no episode has ended, which tells `sweep` that there is nothing to report.
    return world, experience, age.mean(where=ended)


def loss(network, target, batch, discount):
    # Rewards are scaled so that values stay under 1. The time limit is no fall: value goes on.
    later = jnp.where(batch["fell"], 0, action_values(target, batch["after"]).max(1))
    taken = action_values(network, batch["carts"]) * jax.nn.one_hot(batch["actions"], 2)
    return jnp.mean((taken.sum(1) - (1 - discount) - discount * later) ** 2)


def step(state, key, *, learning_rate, discount=0.99):
    """One action of each cart of one run, and one update from a batch out of its buffer."""
    act_key, batch_key = jax.random.split(key)
    network, steps, rows = state["network"], state["steps"], len(state["buffer"]["fell"])
    epsilon = optax.linear_schedule(1.0, LEAST_EPSILON, EXPLORING_STEPS)(steps)
    world, experience, mean_return = act(network, state["world"], epsilon, act_key)

    # The new rows replace the oldest. XLA writes them in place, and does not copy the buffer.
    oldest = (steps * CARTS + jnp.arange(CARTS)) % rows
    buffer = jax.tree.map(lambda old, new: old.at[oldest].set(new), state["buffer"], experience)
    drawn = jax.random.randint(batch_key, BATCH, 0, jnp.minimum((steps + 1) * CARTS, rows))
    batch = jax.tree.map(lambda column: column[drawn], buffer)

    gradient = jax.grad(loss)(network, state["target"], batch, discount)
    updates, moments = optax.adam(learning_rate).update(gradient, state["optimizer"])
    network = optax.apply_updates(network, updates)
    state = {
        "network": network,
        "target": optax.incremental_update(network, state["target"], TARGET_RATE),
        "optimizer": moments,
        "world": world,
        "buffer": buffer,
        "steps": steps + 1,
    }
    return state, {"return": mean_return}


def evaluate(state, key):
    """The mean return of new episodes, with greedy actions."""

    def advance(carry, _):
        carts, is_up = carry
        after, fell = push(carts, action_values(state["network"], carts).argmax(1))
        return (after, is_up & ~fell), is_up

    carry = upright(key, TEST_EPISODES), jnp.ones(TEST_EPISODES, bool)
    return {"test_return": lax.scan(advance, carry, length=TIME_LIMIT)[1].sum(0).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="200 makes a quick trial")
    parser.add_argument("--picture", type=Path, default="dqn_returns.png", help="where to save")
    arguments = parser.parse_args()

    found = ab.sweep(
        make,
        step,
        CONFIGS,
        steps=arguments.steps,
        seeds=SEEDS,
        report_every=TIME_LIMIT,
        evaluate=evaluate,
        monitor="test_return",
    )
    print(found.table())
    print(f"best mean return {found.scores[found.ranking[0]]:.1f}")
    found.plot_curves(arguments.picture)
    print(f"Learning curves: {arguments.picture}")


if __name__ == "__main__":
    main()
