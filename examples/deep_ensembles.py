"""Deep ensembles for regression: 20 splits by 5 networks, in one fit.

The protocol is that of Lakshminarayanan, Pritzel and Blundell, "Simple and Scalable Predictive
Uncertainty Estimation using Deep Ensembles" (2017): random 90/10 splits, and networks with one
hidden layer that predict a mean and a variance. It needs the `pandas` extra.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import abreast as ab
from abreast import nn

SPLITS, NETWORKS = 20, 5
EPOCHS, BATCH_SIZE, LEARNING_RATE = 40, 100, 0.03
NETWORK = nn.Serial(nn.Dense(50), nn.Relu(), nn.Dense(2))


def read_table(path, separator=r"\s+", decimal=".", thousands=None, skip=0, encoding="utf-8"):
    frame = pd.read_csv(
        path,
        sep=separator,
        decimal=decimal,
        thousands=thousands,
        skiprows=skip,
        encoding=encoding,
        header=None,
        skipinitialspace=True,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    ).dropna(how="all")
    for column, cells in frame.items():
        # pandas leaves a whole column as text if one cell is no number.
        marks = str.maketrans({".": "?", thousands or " ": "", decimal: "."})
        numbers = cells if cells.dtype.kind in "iuf" else cells.astype(str).str.translate(marks)
        is_good = pd.to_numeric(numbers, errors="coerce").abs() <= np.finfo(np.float32).max
        if not is_good.all():
            row = is_good.idxmin()
            found = "empty" if pd.isna(cells[row]) else f"'{cells[row]}'"
            raise ValueError(
                f"row {skip + row + 1}, column {column + 1} is {found}, not a finite number. Mend "
                "it, or give --skip, --separator, --decimal or --thousands"
            )
    if len(frame) < 10 or frame.shape[1] < 2:
        raise ValueError("it needs at least 10 rows of 2 or more numbers, with the target last")
    return frame.to_numpy(np.float32)


def predict(member, table):
    """The mean and variance of the target, in units standardised on the member's own split."""
    out = member["net"](((table - member["center"]) / member["spread"])[:, :-1])
    return out[:, 0], jax.nn.softplus(out[:, 1]) + 1e-6


def loss(member, table, key):
    mean, variance = predict(member, table)
    target = (table[:, -1] - member["center"][-1]) / member["spread"][-1]
    return 0.5 * jnp.mean(jnp.log(variance) + (target - mean) ** 2 / variance)


def set_up(table):
    """The untrained members, and each one's training rows and test rows."""
    generator = np.random.default_rng(0)
    orders = np.repeat([generator.permutation(len(table)) for _ in range(SPLITS)], NETWORKS, 0)
    train_rows, test_rows = np.split(orders, [round(0.9 * len(table))], axis=1)
    keys = jax.random.split(jax.random.key(0), len(orders))
    nets = ab.Members.create(lambda key: NETWORK.init(table[:1, :-1], key), keys)
    spreads = table[train_rows].std(1)
    members = ab.Members(
        {"net": net, "center": table[rows].mean(0), "spread": np.where(spread > 0, spread, 1)}
        for net, rows, spread in zip(nets, train_rows, spreads, strict=True)
    )
    return members, train_rows, test_rows


def train(members, table, rows, progress=True):
    return ab.fit(
        members,
        loss,
        optax.adam(LEARNING_RATE),
        table,
        epochs=EPOCHS,
        batch_size=BATCH_SIZE,
        rows=rows,
        trainable=lambda path: "net" in path,
        progress=progress,
    ).members


def rmse_of_each_split(members, table, test_rows):
    def in_target_units(member, rows):
        return predict(member, rows)[0] * member["spread"][-1] + member["center"][-1]

    means = ab.map(in_target_units, members, table[test_rows]).reshape(SPLITS, NETWORKS, -1)
    return np.sqrt(np.mean((means.mean(1) - table[test_rows[::NETWORKS], -1]) ** 2, axis=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", type=Path, help="a table of numbers whose last column is the target"
    )
    parser.add_argument("--separator", default=r"\s+", help="between cells; by default, blanks")
    parser.add_argument("--decimal", default=".", help="the decimal mark")
    parser.add_argument("--thousands", help="the mark between groups of digits, if any")
    parser.add_argument("--skip", type=int, default=0, help="the lines above the first numbers")
    parser.add_argument("--encoding", default="utf-8")
    arguments = parser.parse_args()
    try:
        table = read_table(**vars(arguments))
    except UnicodeError as error:
        parser.error(f"{arguments.path} is not {arguments.encoding} ({error}); give --encoding")
    except (OSError, LookupError, ValueError) as error:
        parser.error(f"cannot use {arguments.path}: {error}")
    members, train_rows, test_rows = set_up(table)
    rmse = rmse_of_each_split(train(members, table, train_rows), table, test_rows)
    print(f"{len(table)} rows, {table.shape[1] - 1} features")
    print(f"RMSE {rmse.mean():.2f} +- {rmse.std():.2f} over {SPLITS} splits of {NETWORKS} networks")


if __name__ == "__main__":
    main()
