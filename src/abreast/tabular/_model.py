"""`Model`: all that a fit leaves, with its predictions and its stored form."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import abreast as ab
from abreast.tabular._encoder import Encoder, Inputs
from abreast.tabular._network import Weights, forward
from abreast.tabular._objective import Objective, predictions
from abreast.tabular._recipe import Trained

FORMAT = 1
# Every call has this many rows, so one program serves all. More would make a single row slow.
_BLOCK = 64
# The cells that are prepared at once, counting each output as one.
_CHUNK_CELLS = 1 << 19
# A JSON object with all but the arrays, and those by name.
Stored = tuple[str, dict[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Model:
    """A fit to an array has no names of `columns`, and a regressor has no `classes`."""

    columns: list[str] | None
    classes: np.ndarray | None
    encoder: Encoder
    objective: Objective
    trained: Trained

    def outputs(self, table: pd.DataFrame) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """For some rows at a time, the mean of the networks' predictions, and their variance."""
        cells = table.shape[1] + len(self.objective.start)
        size = _BLOCK * max(1, min(_CHUNK_CELLS // cells // _BLOCK, 512))
        for start in range(0, len(table), size):
            rows = slice(start, start + size)
            inputs = self.encoder.transform(table.iloc[rows])
            count = len(inputs.scores)
            padded = [np.pad(x, ((0, -count % _BLOCK), (0, 0))) for x in inputs]
            blocks = [
                _moments(self.objective.name, *self._on_device, Inputs(*block))
                for block in zip(*(np.split(x, len(x) // _BLOCK) for x in padded), strict=True)
            ]
            mean, variance = np.concatenate(jax.device_get(blocks), 1, dtype=float)[:, :count]
            yield rows, mean, variance

    def stored(self) -> Stored:
        encoder = {f.name: getattr(self.encoder, f.name) for f in dataclasses.fields(Encoder)}
        arrays = {name: encoder.pop(name) for name in ("quantiles", "moments")}
        arrays |= {"shares": self.trained.shares, **self.trained.networks}
        record = {
            "format": FORMAT,
            "columns": self.columns,
            "classes": None
            if self.classes is None
            else [self.classes.dtype.str, self.classes.tolist()],
            "encoder": encoder,
            "objective": dataclasses.asdict(self.objective),
            "error": self.trained.error,
            "squared_error": self.trained.squared_error,
            "leaderboard": self.trained.leaderboard,
        }
        return json.dumps(record), arrays

    @classmethod
    def restored(cls, text: str, arrays: Mapping[str, np.ndarray], source: str) -> Self:
        record, networks = json.loads(text), dict(arrays)
        check_format(record["format"], source)
        quantiles, moments, shares = map(networks.pop, ("quantiles", "moments", "shares"))
        return cls(
            record["columns"],
            record["classes"] and np.array(record["classes"][1], record["classes"][0]),
            Encoder(quantiles=quantiles, moments=moments, **record["encoder"]),
            Objective(**record["objective"]),
            Trained(networks, shares, *map(record.get, ("error", "squared_error", "leaderboard"))),
        )

    @functools.cached_property
    def _on_device(self) -> tuple[Weights, jax.Array]:
        return jax.device_put(self.trained.networks), jnp.asarray(self.trained.shares, np.float32)


def check_format(number: int, source: str) -> None:
    if number != FORMAT:
        raise ValueError(
            f"{source} holds an estimator of format {number}, but this abreast reads up to "
            f"{FORMAT}. Upgrade abreast."
        )


@functools.partial(jax.jit, static_argnums=0)
def _moments(objective: str, networks: Weights, shares: jax.Array, inputs: Inputs) -> jax.Array:
    each = ab.vmap(lambda weights: predictions(objective, forward(weights, inputs)))(networks)
    mean = jnp.sum(shares[:, None, None] * each, 0)
    return jnp.stack([mean, jnp.sum(shares[:, None, None] * (each - mean) ** 2, 0)])
