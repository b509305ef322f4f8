"""DQN on CartPole: 8 independent runs, each with its own replay buffer, through `ab.iterate`.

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

RATES, SEEDS = np.array([1e-3, 3e-3]), 4
STEPS = 8_000
ROWS, CARTS, BATCH = 50_000, 8, 64
DISCOUNT, TARGET_RATE = 0.99, 0.02
LEAST_EPSILON, EXPLORING_STEPS = 0.02, 2_000
TEST_EPISODES = 32
NETWORK = nn.Serial(nn.Dense(64), nn.Relu(), nn.Dense(64), nn.Relu(), nn.Dense(2))
USUAL_SIZES = np.float32([2.4, 2, 0.2, 2])  # of a cart's position, velocity, angle and spin


def action_values(network, carts):
    return network(carts / USUAL_SIZES)


def start(key, rows):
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
    # This is NaN if no episode has ended, which tells `iterate` that there is nothing to report.
    return world, experience, age.mean(where=ended)


def loss(network, target, batch):
    # Rewards are scaled so that values stay under 1. The time limit is no fall: value goes on.
    later = jnp.where(batch["fell"], 0, action_values(target, batch["after"]).max(1))
    taken = action_values(network, batch["carts"]) * jax.nn.one_hot(batch["actions"], 2)
    return jnp.mean((taken.sum(1) - (1 - DISCOUNT) - DISCOUNT * later) ** 2)


def step(state, key, *, learning_rate):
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

    gradient = jax.grad(loss)(network, state["target"], batch)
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
    return lax.scan(advance, carry, length=TIME_LIMIT)[1].sum(0).mean()


def set_up(seed=0, rows=ROWS):
    """The first state of each run, with a buffer of that many rows, and its hyperparameters."""
    keys = jax.random.split(jax.random.key(seed), len(RATES) * SEEDS)
    states = ab.Members.create(lambda key: start(key, rows), keys)
    return states, {"learning_rate": np.repeat(RATES, SEEDS)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help="200 makes a quick trial")
    parser.add_argument("--picture", type=Path, default="dqn_returns.png", help="where to save")
    arguments = parser.parse_args()

    states, hyper = set_up()
    run = ab.iterate(
        step,
        states,
        steps=arguments.steps,
        # A report spans a whole episode, so that even the best run has a return in each.
        report_every=min(TIME_LIMIT, max(1, arguments.steps // 2)),
        hyper=hyper,
        monitor="return",
        mode="max",
    )
    print(run.table(5))
    returns = ab.map(lambda state: evaluate(state, jax.random.key(1)), run.members)
    by_rate = dict(zip(RATES, np.reshape(returns, (len(RATES), SEEDS)), strict=True))
    print(f"\nGreedy returns in new episodes, for each of {SEEDS} seeds:")
    for rate, row in by_rate.items():
        print(f"  learning rate {rate:g}:", *(f"{each:5.0f}" for each in row))
    print(f"best mean return {max(row.mean() for row in by_rate.values()):.1f}")
    run.plot(arguments.picture)
    print(f"Learning curves: {arguments.picture}")


if __name__ == "__main__":
    main()
