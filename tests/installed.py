"""Run by `.ci/check-install` against an installation with no extras: the main job must work."""

import jax
import numpy as np
import optax

import abreast as ab
from abreast import nn

if __name__ == "__main__":
    x = np.ones((4, 2), np.float32)
    keys = jax.random.split(jax.random.key(0), 3)
    members = ab.Members.create(lambda key: nn.Dense(1).init(x, key), keys)
    run = ab.fit(members, lambda m, x, key: (m(x) ** 2).mean(), optax.sgd(0.1), x, epochs=30)
    ab.save("members.safetensors", run.members)
    outputs = ab.map(lambda model: model(x), ab.load("members.safetensors", members))
    assert "site-packages" in ab.__file__ and np.abs(outputs).max() < 1e-4
