"""PPO on CartPole: a sweep over widths and learning rates, with 3 seeds of each config.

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

CONFIGS = [{"width": w, "learning_rate": r} for w in (32, 64) for r in (3e-4, 1e-3, 3e-3)]
SEEDS, UPDATES, REPORT_EVERY = 3, 100, 4
CARTS, HORIZON, EPOCHS, MINIBATCHES = 16, 32, 4, 4
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
TIME_LIMIT, TEST_EPISODES = 500, 32


def upright(key, count):
    """Rows of position, velocity, angle and angular velocity."""
    return jax.random.uniform(key, (count, 4), minval=-0.05, maxval=0.05)


def push(carts, actions):
    """The carts 0.02 s later, and which have lost their pole or left the track."""
    gravity, mass, pole_mass, half_length = 9.8, 1.1, 0.1, 0.5
    _, velocity, angle, spin = carts.T
    sin, cos, moment = jnp.sin(angle), jnp.cos(angle), pole_mass * half_length
    thrust = (jnp.where(actions == 1, 10, -10) + moment * spin**2 * sin) / mass
    turning = (gravity * sin - cos * thrust) / (half_length * (4 / 3 - pole_mass * cos**2 / mass))
    carts += 0.02 * jnp.stack([velocity, thrust - moment * turning * cos / mass, spin, turning], 1)
    return carts, (jnp.abs(carts[:, 0]) > 2.4) | (jnp.abs(carts[:, 2]) > np.radians(12))


def optimizer(learning_rate):
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learning_rate, eps=1e-5))


def network(width, outputs):
    return nn.Serial(nn.Dense(width), nn.Tanh(), nn.Dense(width), nn.Tanh(), nn.Dense(outputs))


def make(key, *, width):
    actor_key, critic_key, key = jax.random.split(key, 3)
    carts, zeros = upright(key, CARTS), jnp.zeros(CARTS, int)
    agent = {
        "actor": network(width, 2).init(carts, actor_key),
        "critic": network(width, 1).init(carts, critic_key),
    }
    world = {"carts": carts, "age": zeros, "last_return": zeros}
    return {"agent": agent, "optimizer": optimizer(0).init(agent), "world": world}


def log_chance(logits, actions):
    return -optax.softmax_cross_entropy(logits, jax.nn.one_hot(actions, 2))


def collect(agent, world, key):
    """The world `HORIZON` steps later, and the experience gained, with a row for each action."""

    def act(world, key):
        action_key, reset_key = jax.random.split(key)
        logits = agent["actor"](world["carts"])
        actions = jax.random.categorical(action_key, logits)
        after, fell = push(world["carts"], actions)
        age = world["age"] + 1  # each step earns 1, so this is also the return so far
        ended = fell | (age == TIME_LIMIT)
        return {
            "carts": jnp.where(ended[:, None], upright(reset_key, CARTS), after),
            "age": jnp.where(ended, 0, age),
            "last_return": jnp.where(ended, age, world["last_return"]),
        }, (world["carts"], actions, log_chance(logits, actions), after, fell, ended)

    def look_back(later, now):
        surprise, ended = now
        advantage = surprise + DISCOUNT * GAE_LAMBDA * jnp.where(ended, 0, later)
        return advantage, advantage

    world, trail = lax.scan(act, world, jax.random.split(key, HORIZON))
    carts, actions, log_chances, after, fell, ended = trail
    values, next_values = agent["critic"](jnp.stack([carts, after]))[..., 0]
    # Rewards are scaled so that values stay under 1. The time limit is no fall: value goes on.
    surprises = (1 - DISCOUNT) + DISCOUNT * jnp.where(fell, 0, next_values) - values
    _, advantages = lax.scan(look_back, jnp.zeros(CARTS), (surprises, ended), reverse=True)
    experience = carts, actions, log_chances, advantages, values + advantages
    return world, jax.tree.map(lambda a: lax.collapse(a, 0, 2), experience)


def loss(agent, carts, actions, old_log_chances, advantages, targets):
    ratio = jnp.exp(log_chance(agent["actor"](carts), actions) - old_log_chances)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return jnp.mean(0.5 * (agent["critic"](carts)[:, 0] - targets) ** 2 - gain)


def step(state, key, *, learning_rate):
    """One update of one run. It reports the mean return of each cart's last finished episode."""
    world_key, order_key = jax.random.split(key)
    world, experience = collect(state["agent"], state["world"], world_key)

    def learn(carry, rows):
        agent, moments = carry
        gradient = jax.grad(loss)(agent, *(column[rows] for column in experience))
        updates, moments = optimizer(learning_rate).update(gradient, moments)
        return (optax.apply_updates(agent, updates), moments), None

    rows = jnp.tile(jnp.arange(CARTS * HORIZON), (EPOCHS, 1))
    rows = jax.random.permutation(order_key, rows, axis=1, independent=True)
    carry = state["agent"], state["optimizer"]
    (agent, moments), _ = lax.scan(learn, carry, rows.reshape(EPOCHS * MINIBATCHES, -1))
    state = {"agent": agent, "optimizer": moments, "world": world}
    return state, {"return": world["last_return"].mean()}


def evaluate(state, key):
    """The mean return of new episodes, with actions drawn as in training."""

    def act(carry, key):
        carts, is_up = carry
        after, fell = push(carts, jax.random.categorical(key, state["agent"]["actor"](carts)))
        return (after, is_up & ~fell), is_up

    start_key, key = jax.random.split(key)
    carry = upright(start_key, TEST_EPISODES), jnp.ones(TEST_EPISODES, bool)
    _, is_up = lax.scan(act, carry, jax.random.split(key, TIME_LIMIT))
    return {"test_return": is_up.sum(0).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=UPDATES, help="4 makes a quick trial")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    parser.add_argument("--picture", type=Path, default="ppo_returns.png", help="where to save")
    arguments = parser.parse_args()

    found = ab.sweep(
        make,
        step,
        CONFIGS,
        steps=arguments.updates,
        seeds=SEEDS,
        report_every=REPORT_EVERY,
        evaluate=evaluate,
        monitor="test_return",
        checkpoint=arguments.checkpoint,
    )
    print(found.table())
    print(f"best mean return {found.scores[found.ranking[0]]:.1f}")
    found.plot_curves(arguments.picture)
    print(f"Learning curves: {arguments.picture}")


if __name__ == "__main__":
    main()
