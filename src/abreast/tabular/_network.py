"""The network of each member: waves of each number, embeddings of categories, and an MLP."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax

from abreast.tabular._encoder import Encoder, Inputs

Weights = dict[str, jax.Array]
WIDTH, DEPTH = 128, 3
# The most waves for one number and for all of them; and likewise the entries of embeddings.
_WAVES, _ALL_WAVES = 24, 256
_EMBEDDING, _ALL_EMBEDDINGS = 8, 96
# Each step is the odd quintic that comes closest to 1 over what the last step gave, starting from
# singular values between 0.01 and 1. Optax's Muon takes five steps, most of a small batch's time.
_NEWTON_SCHULZ = (8.0172, -22.941, 16.6113), (3.6119, -2.6521, 0.5123), (2.661, -1.9451, 0.4357)


class Member(TypedDict):
    """`latest` trains, and its running `average` predicts, so that any epoch may be the last."""

    latest: Weights
    average: Weights


def shapes_for(encoder: Encoder, outputs: int) -> dict[str, tuple[int, ...]]:
    numbers, counts = len(encoder.varied), [n for each in encoder.category_counts for n in each]
    waves = min(_WAVES, _ALL_WAVES // max(numbers, 1))
    size = max(2, min(_EMBEDDING, _ALL_EMBEDDINGS // max(len(counts), 1)))
    inputs = 1 + numbers * (2 + waves) + len(counts) * size
    return {
        **dict.fromkeys(["frequencies", "phases"], (waves, numbers)),
        **dict.fromkeys(["number_gains", "wave_gains"], (numbers,)),
        "embeddings": (1 + sum(counts), size),
        "embedding_gains": (len(counts),),
        **{f"matrix_{i}": (WIDTH if i else inputs, WIDTH) for i in range(DEPTH)},
        "biases": (DEPTH, WIDTH),
        "head": (WIDTH, outputs),
        "head_bias": (outputs,),
    }


def make(
    key: jax.Array,
    *,
    encoder: Encoder,
    start: np.ndarray,
    seed: int,
    frequency: float,
    value_gain: float,
) -> Member:
    """A member whose outputs are `start` for every row.

    Args:
        seed: sets the configs apart, since a search gives all of them the same keys.
        frequency: the typical cycles of a wave in one standard deviation of a normal score.
        value_gain: how much the exact values of numbers count at first, beside 1 for texts.
    """
    shapes, (texts, values) = shapes_for(encoder, len(start)), encoder.category_counts
    keys = iter(jax.random.split(jax.random.fold_in(key, seed), 5 + DEPTH))

    def normal(name: str, scale: float) -> jax.Array:
        return scale * jax.random.normal(next(keys), shapes[name], np.float32)

    def uniform(name: str, bound: float) -> jax.Array:
        return jax.random.uniform(next(keys), shapes[name], np.float32, -bound, bound)

    matrices = [f"matrix_{i}" for i in range(DEPTH)]
    weights = {
        "frequencies": normal("frequencies", frequency) * jnp.exp(uniform("frequencies", 1)),
        "phases": uniform("phases", 0.5),
        "number_gains": np.ones(shapes["number_gains"]),
        "wave_gains": np.full(shapes["wave_gains"], 0.5),
        "embeddings": normal("embeddings", 0.1),
        "embedding_gains": np.array([1] * len(texts) + [value_gain] * len(values)),
        **{name: normal(name, shapes[name][0] ** -0.5) for name in matrices},
        "biases": uniform("biases", 0.1),
        "head": np.zeros(shapes["head"]),
        "head_bias": start,
    }
    latest = {name: jnp.asarray(x, np.float32) for name, x in weights.items()}
    return {"latest": latest, "average": dict(latest)}


def forward(
    weights: Weights, inputs: Inputs, key: jax.Array | None = None, dropout: float = 0.0
) -> jax.Array:
    """The outputs for each row. With a `key`, it is in training mode."""
    scores, scaled, codes = inputs
    rows, waves = len(scores), len(weights["frequencies"])
    cycles = jnp.tile(scores, waves) * weights["frequencies"].ravel() + weights["phases"].ravel()
    offset = cycles - jnp.round(cycles)
    sines = 8 * offset * (1 - 2 * jnp.abs(offset))  # as parabolas, which are much cheaper
    gains = jnp.where(codes > 0, weights["embedding_gains"], 0)  # a rare or new category is zero
    embedded = weights["embeddings"][codes] * gains[..., None]
    features = [
        jnp.ones((rows, 1), np.float32),  # so that a table of constant columns has an input too
        scores * weights["number_gains"],
        scaled * weights["number_gains"],
        sines * jnp.tile(weights["wave_gains"], waves),
        jax.lax.collapse(embedded, 1),
    ]
    hidden = jnp.hstack(features)
    bits = None if key is None else jax.random.bits(key, (rows, WIDTH), np.uint32)
    for i, bias in enumerate(weights["biases"]):
        hidden = jax.nn.relu(hidden @ weights[f"matrix_{i}"] + bias[None])
        if bits is not None:  # each layer takes one byte of the same draw
            is_kept = (bits >> 8 * i) % 256 >= 256 * dropout
            hidden = jnp.where(is_kept, hidden / (1 - dropout), 0)
    return hidden @ weights["head"] + weights["head_bias"]


def penalty(weights: Weights) -> jax.Array:
    """The sum of the sizes of the gains, which draws those of useless columns to zero."""
    return jnp.abs(jnp.hstack([x for name, x in weights.items() if name.endswith("gains")])).sum()


def averaged(member: Member, step: jax.Array) -> Member:
    """The member after one more step of its average, which spans about the last tenth of them."""
    latest, share = jax.lax.stop_gradient(member["latest"]), jnp.float32(10 / (10 + step))
    average = {name: x + share * (latest[name] - x) for name, x in member["average"].items()}
    return {"latest": member["latest"], "average": average}


def optimizer(*, learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Muon for the hidden matrices and Adam for the rest, at one constant rate."""
    adam = optax.scale_by_adam(b2=0.99)
    muon = optax.trace(0.9, nesterov=True), optax.stateless_with_tree_map(_orthogonalized)
    parts = {
        "muon": optax.chain(*muon, optax.add_decayed_weights(weight_decay)),
        "adamw": optax.chain(adam, optax.add_decayed_weights(weight_decay / 10)),
        "adam": adam,
        # A gain must be able to mute a useless column before the network has learned it by heart.
        "gain": optax.chain(adam, optax.scale(4)),
    }
    return optax.chain(optax.multi_transform(parts, _labels), optax.scale(-learning_rate))


def _labels(member: Member) -> Member:
    def label(path: tuple[jax.tree_util.DictKey, ...], _: jax.Array) -> str:
        if (name := str(path[-1].key)).startswith("matrix"):
            return "muon"
        if name.endswith("gains"):
            return "gain"
        return "adamw" if name in ("embeddings", "head") else "adam"

    labels: Member = jax.tree.map_with_path(label, member)
    return labels


def _orthogonalized(momentum: jax.Array, _: object) -> jax.Array:
    """The momentum with its singular values near one, scaled to the size of Adam's update."""
    is_tall = momentum.shape[0] > momentum.shape[1]
    x = momentum / (jnp.linalg.norm(momentum) + 1e-12)
    for a, b, c in _NEWTON_SCHULZ:
        gram = x.T @ x if is_tall else x @ x.T
        rest = b * gram + c * (gram @ gram)
        x = a * x + (x @ rest if is_tall else rest @ x)
    return jnp.asarray(x * (0.2 * max(x.shape) ** 0.5))
