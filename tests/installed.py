"""Run by `.ci/check-install` against an installation outside the checkout."""

import sys

import jax
import numpy as np
import optax

import abreast as ab
from abreast import nn


def fit_with_no_extras():
    x = np.ones((4, 2), np.float32)
    keys = jax.random.split(jax.random.key(0), 3)
    members = ab.Members.create(lambda key: nn.Dense(1).init(x, key), keys)
    run = ab.fit(members, lambda m, x, key: (m(x) ** 2).mean(), optax.sgd(0.1), x, epochs=30)
    ab.save("members.safetensors", run.members)
    outputs = ab.map(lambda model: model(x), ab.load("members.safetensors", members))
    assert "site-packages" in ab.__file__ and np.abs(outputs).max() < 1e-4


def estimator():
    from abreast.tabular import TabularRegressor

    x = np.random.default_rng(0).standard_normal((300, 2))
    y = x[:, 0] * x[:, 1]
    TabularRegressor(n_configs=1, cv=2, random_state=0).fit(x[100:], y[100:]).save("estimator")
    assert TabularRegressor.load("estimator").score(x[:100], y[:100]) > 0.7


if __name__ == "__main__":
    estimator() if sys.argv[1:] == ["estimator"] else fit_with_no_extras()
