"""A search over a hand-made model, and a blend that may take each config at an earlier epoch.

The model is a linear one plus a small MLP. The data is scikit-learn's copy of the diabetes study of
Bradley Efron, Trevor Hastie, Iain Johnstone and Robert Tibshirani, "Least Angle Regression" (2004).
"""

import argparse

import jax.numpy as jnp
import numpy as np
import optax
from scipy.stats import loguniform, uniform
from sklearn.datasets import load_diabetes
from sklearn.model_selection import ParameterSampler, train_test_split
from sklearn.preprocessing import StandardScaler

import abreast as ab
from abreast import nn

FEATURES, EPOCHS = 10, 32
SPACE = {
    "width": [16, 24, 32],
    "dropout": uniform(0.1, 0.4),
    "learning_rate": loguniform(2e-3, 3e-2),
    "penalty": loguniform(1e-3, 1e-1),
}


def make(key, *, width, dropout):
    net = nn.Serial(nn.Dense(width), nn.Relu(), nn.Dropout(dropout), nn.Dense(1))
    return {"slopes": np.zeros(FEATURES), "net": net.init(np.zeros((1, FEATURES)), key)}


def loss(member, batch, key, *, penalty):
    x, y = batch
    rest, _ = member["net"].apply(x, key, training=True)
    error = jnp.mean((x @ member["slopes"] + rest[:, 0] - y) ** 2)
    return error + penalty * jnp.abs(member["slopes"]).sum()


def predict(member, batch):
    return batch[0] @ member["slopes"] + member["net"](batch[0])[:, 0]


def rmse(outputs, data):
    return np.sqrt(np.mean((outputs - data[1]) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=int, default=12)
    configs = ParameterSampler(SPACE, parser.parse_args().configs, random_state=0)

    x, x_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=1)
    scaler, mean, deviation = StandardScaler().fit(x), y.mean(), y.std()
    data = scaler.transform(x), (y - mean) / deviation
    test = scaler.transform(x_test), (y_test - mean) / deviation
    found = ab.search(
        make,
        loss,
        optax.adam,
        data,
        configs,
        epochs=EPOCHS,
        folds=4,
        batch_size=32,
        snapshots=[2, 4, 8, 16],
        predict=predict,
        metrics={"rmse": rmse},
    )
    blend = found.ensemble()
    print(found.table(5))
    print(f"{blend}, from the epochs {sorted({epoch or EPOCHS for epoch in blend.snapshots})}")
    print(f"Test RMSE, in standard deviations: {rmse(np.asarray(blend.predict(test)), test):.3f}")


if __name__ == "__main__":
    main()
