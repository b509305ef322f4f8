"""California house values: a search over MLPs with cosine embeddings, and a greedy blend of them.

The data is the 1990 census table of R. Kelley Pace and Ronald Barry, "Sparse Spatial
Autoregressions" (1997), as the housing.csv of Aurélien Géron's ageron/data. The cosines of each
feature and the blend follow TabPack (yandex-research/tabpack); the location also gets waves across
the map. The search sees only training and validation rows. It needs the `demo` and `pandas` extras.
"""

import argparse
import math
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from scipy.stats import loguniform, uniform
from sklearn.model_selection import ParameterSampler
from sklearn.preprocessing import QuantileTransformer

import abreast as ab
from abreast import nn

COLUMNS = [
    *("longitude", "latitude", "housing_median_age", "total_rooms", "total_bedrooms"),
    *("population", "households", "median_income", "median_house_value"),
]
BATCH_SIZE, COSINES, WAVES = 256, 8, 64
SPACE = {
    "width": [96, 112, 128],
    "depth": [3],
    "feature_scale": loguniform(0.15, 1.5),
    "map_scale": loguniform(30, 200),
    "dropout": uniform(0.02, 0.15),
    "learning_rate": loguniform(4e-3, 2e-2),
    "weight_decay": loguniform(0.1, 1),
}


def read_table(path, separator=",", decimal=".", skip=0, encoding="utf-8"):
    """The numeric columns. Only `total_bedrooms` may have empty cells."""
    # With a header, pandas would take a first row that is too long for one with an index.
    options = {"header": None, "dtype": str, "skip_blank_lines": False, "skipinitialspace": True}
    text = pd.read_csv(path, sep=separator, skiprows=skip, encoding=encoding, **options)
    names = [str(name).strip().lower() for name in text.iloc[0]]
    table, text = pd.DataFrame(), text.iloc[1:].dropna(how="all")
    for name in COLUMNS:
        if names.count(name) != 1:
            raise ValueError(f"it needs one column {name}, but has {names}")
        cells, marks = text[names.index(name)], str.maketrans({".": "?", decimal: "."})
        table[name] = pd.to_numeric(cells.fillna("").str.translate(marks), errors="coerce")
        is_good = np.isfinite(table[name]) | (cells.isna() & (name == "total_bedrooms"))
        if name == "households":
            is_good &= table[name] > 0
        if not is_good.all():
            row = is_good.idxmin()
            found = "missing" if pd.isna(cells[row]) else f"'{cells[row]}'"
            raise ValueError(f"{name} in line {skip + row + 1} is {found}")
    if len(table) < 50:
        raise ValueError(f"it has {len(table)} rows, and needs at least 50")
    return table


def features_and_target(table):
    """The usual eight features, with the location last; and values in 100,000 dollars."""
    per_household = table[["total_rooms", "total_bedrooms", "population"]].div(table.households, 0)
    plain = table[["median_income", "housing_median_age", "population", "latitude", "longitude"]]
    return np.hstack([per_household, plain]), table.median_house_value.to_numpy() / 1e5


def split(examples, seed):
    """The training, validation and test rows."""
    order = np.random.default_rng(seed).permutation(examples)
    return np.split(order, [examples * 16 // 25, examples * 4 // 5])


def normalizer(training):
    """Makes each feature normal, as far as the training rows show, but keeps the map's shape."""
    count = min(1000, len(training))
    quantiles = QuantileTransformer(n_quantiles=count, output_distribution="normal", subsample=None)
    quantiles.fit(training[:, :-2])
    center, radius = training[:, -2:].mean(0), training[:, -2:].std(0).max() or 1

    def normalize(x):
        normal = np.nan_to_num(quantiles.transform(x[:, :-2]).clip(-3, 3))  # a gap is the median
        return np.hstack([normal, (x[:, -2:] - center) / radius]).astype(np.float32)

    return normalize


def make(key, *, width, depth, feature_scale, map_scale, dropout):
    keys = jax.random.split(key, 4)
    waves = jax.random.normal(keys[0], (2, WAVES)) * jnp.geomspace(0.1, 1, WAVES)
    member = {
        "cosines": feature_scale * jax.random.normal(keys[1], (8, COSINES)),
        "waves": map_scale * waves,
        "phases": jax.random.uniform(keys[2], (8 * COSINES + WAVES,), maxval=2 * np.pi),
    }
    blocks = [[nn.Dense(width), nn.Relu(), nn.Dropout(dropout)] for _ in range(depth)]
    inputs = np.zeros((1, 8 + 8 * COSINES + WAVES), np.float32)
    return member | {"net": nn.Serial(blocks, nn.Dense(1)).init(inputs, keys[3])}


def embedded(member, x):
    angles = (x[:, :, None] * member["cosines"]).reshape(len(x), -1), x[:, -2:] @ member["waves"]
    return jnp.hstack([x, jnp.cos(jnp.hstack(angles) + member["phases"])])


def loss(member, batch, key):
    outputs, _ = member["net"].apply(embedded(member, batch[0]), key, training=True)
    return jnp.mean((outputs[:, 0] - batch[1]) ** 2)


def predict(member, batch):
    return member["net"](embedded(member, batch[0]))[:, 0]


def rmse(outputs, data):
    return np.sqrt(np.mean((outputs - data[1]) ** 2))


def search(training, validation, configs, epochs, seed):
    steps = epochs * math.ceil(len(training[1]) / BATCH_SIZE)

    def optimizer(learning_rate, weight_decay):
        rate = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps)
        return optax.adamw(rate, weight_decay=weight_decay, mask=is_in_the_net)

    return ab.search(
        make,
        loss,
        optimizer,
        training,
        configs,
        epochs=epochs,
        batch_size=BATCH_SIZE,
        rng=seed,
        validation=validation,
        predict=predict,
        metrics={"rmse": rmse},
        monitor="rmse",
    )


def is_in_the_net(weights):
    return {name: name == "net" for name in weights}


def search_and_test(table, seed, configs, epochs):
    x, y = features_and_target(table)
    train_rows, validation_rows, test_rows = split(len(y), seed)
    normalize, center = normalizer(x[train_rows]), y[train_rows].mean()

    def examples(rows):
        return normalize(x[rows]), (y[rows] - center).astype(np.float32)

    drawn = ParameterSampler(SPACE, configs, random_state=seed)
    found = search(examples(train_rows), examples(validation_rows), drawn, epochs, seed)
    blend = found.ensemble()
    print(f"{found.table(5)}\n{blend}, on the validation rows")
    test = examples(test_rows)
    return rmse(np.asarray(blend.predict(test)), test)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="housing.csv")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the search")
    parser.add_argument("--configs", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--separator", default=",", help="between cells")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--skip", type=int, default=0, help="the lines above the column names")
    parser.add_argument("--encoding", default="utf-8")
    given = parser.parse_args()
    if given.seed < 0 or min(given.configs, given.epochs) < 1:
        parser.error("--configs and --epochs must be at least 1, and --seed at least 0")
    try:
        table = read_table(given.path, given.separator, given.decimal, given.skip, given.encoding)
    except UnicodeError as error:
        parser.error(f"{given.path} is not {given.encoding} ({error}); give --encoding")
    except (OSError, LookupError) as error:
        parser.error(f"cannot read {given.path}: {error}")
    except ValueError as error:
        parser.error(
            f"cannot use {given.path}: {str(error).strip()}. It needs a line of names and then "
            "plain numbers, with no thousands marks; see --separator, --decimal and --skip"
        )
    started = time.perf_counter()
    error = search_and_test(table, given.seed, given.configs, given.epochs)
    print(f"Took {time.perf_counter() - started:.0f} s. Test RMSE {error:.4f}")


if __name__ == "__main__":
    main()
