"""`route` beside one expert on all the examples: value and gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import abreast as ab
from benchmarks.networks import random_arrays
from benchmarks.timing import check, race, show


def expert(weights, x):
    return jax.nn.relu(x @ weights[0] + weights[1]) @ weights[2] + weights[3]


def routing_race(count, width, examples, patience=3):
    shapes = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    experts = ab.Members.from_stacked(random_arrays(shapes, count))
    x, generator = random_arrays((examples, width)), np.random.default_rng(0)
    even, by_rank = generator.integers(0, count, examples), 1 / np.arange(1, count + 1)
    choices = {
        "even": even,
        "90% skewed": np.where(generator.random(examples) < 0.9, 0, even),
        "Zipf": generator.choice(count, examples, p=by_rank / by_rank.sum()),
    }
    one = jax.jit(jax.value_and_grad(lambda w, x: (expert(w, x) ** 2).sum()))
    routed = jax.jit(jax.value_and_grad(lambda e, i, x: (ab.route(e, i, x, fn=expert) ** 2).sum()))
    runs = {n: functools.partial(routed, experts, jnp.asarray(i), x) for n, i in choices.items()}
    return race({"one expert": functools.partial(one, experts[0], x), **runs}, 25, patience)


def main():
    for count, width, examples in ((32, 128, 4096), (24, 96, 5000)):
        times = routing_race(count, width, examples)
        show(f"{examples:,} examples to {count} experts {width}-{4 * width}-{width}", times)
        for name in list(times)[1:]:
            check(f"{name} / one expert", times[name] / times["one expert"], at_most=1.7)
