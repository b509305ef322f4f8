"""Deep ensembles for regression: 20 splits by 5 networks, in one fit.

The protocol is that of Lakshminarayanan, Pritzel and Blundell, "Simple and Scalable Predictive
Uncertainty Estimation using Deep Ensembles" (2017): random 90/10 splits, and networks with one
hidden layer that predict a mean and a variance.
"""

import argparse
import re
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import abreast as ab
from abreast import nn

SPLITS, NETWORKS = 20, 5
EPOCHS, BATCH_SIZE, LEARNING_RATE = 40, 100, 0.03
NETWORK = nn.Serial(nn.Dense(50), nn.Relu(), nn.Dense(2))


def read_table(path):
    """Rows of numbers, apart by spaces, tabs, commas or semicolons, below any header lines."""
    raw = path.expanduser().read_bytes()
    is_utf16 = raw[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = raw.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    rows = []
    for number, line in enumerate(unicodedata.normalize("NFKC", text).splitlines(), start=1):
        line = line.partition("#")[0].replace('"', "").strip().rstrip(",;\x1a")
        # Where something else parts the cells, a comma is a decimal mark.
        if re.search(r";|\t|\d +[-\d]", line) and "." not in line:
            line = line.replace(",", ".")
        cells = re.split(r"\s*[,;]\s*|\s+", line) if line else []
        try:
            row = [float(cell) for cell in cells]
        except ValueError as error:
            numbers = sum(bool(re.match(r"[-+.]?\d", cell)) for cell in cells)
            if rows or 2 * numbers >= len(cells):  # not a header
                raise ValueError(f"line {number}: {error}") from None
            continue
        if row and not np.isfinite(row).all():
            raise ValueError(f"line {number} has a missing or infinite value")
        if row and rows and len(row) != len(rows[0]):
            raise ValueError(f"line {number} has {len(row)} columns, not {len(rows[0])}")
        rows += [row] if row else []
    if len(rows) < 10 or len(rows[0]) < 2:
        raise ValueError("it needs at least 10 rows of 2 or more numbers, with the target last")
    return np.array(rows, np.float32)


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
    path = parser.parse_args().path
    try:
        table = read_table(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {path}: {error}")
    members, train_rows, test_rows = set_up(table)
    rmse = rmse_of_each_split(train(members, table, train_rows), table, test_rows)
    print(f"{len(table)} rows, {table.shape[1] - 1} features")
    print(f"RMSE {rmse.mean():.2f} +- {rmse.std():.2f} over {SPLITS} splits of {NETWORKS} networks")


if __name__ == "__main__":
    main()
