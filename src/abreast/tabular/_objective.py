"""`Objective`: what the networks predict, and how their error is measured."""

import dataclasses
from types import ModuleType
from typing import Literal, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

A = TypeVar("A", jax.Array, np.ndarray)
_SKEWED = 2  # the skewness of an exponential distribution
_TINY = 1e-7


@dataclasses.dataclass(frozen=True)
class Objective:
    """A network's regression target is `(y - center) / scale`.

    Attributes:
        name: that of the error. A skewed target that is never negative has the Poisson deviance,
            with a log link. Unlike a fit to its logarithm, that still predicts its mean.
        start: the outputs that are best for a network which has learned nothing.
        bounds: the least and the greatest target.
    """

    name: Literal["log_loss", "rmse", "poisson_deviance"]
    start: list[float]
    center: float = 0.0
    scale: float = 1.0
    bounds: list[float] = dataclasses.field(default_factory=list)

    @classmethod
    def for_classes(cls, labels: np.ndarray, weights: np.ndarray, count: int) -> Self:
        shares = np.bincount(labels, weights, count) / weights.sum()
        return cls("log_loss", np.log(shares + _TINY).tolist())

    @classmethod
    def for_numbers(cls, y: np.ndarray, weights: np.ndarray) -> Self:
        bounds = [float(bound(y[weights > 0])) for bound in (np.min, np.max)]
        mean, reach = float(np.average(y, weights=weights)), bounds[1] - bounds[0] or 1.0
        deviation = reach * float(np.average(((y - mean) / reach) ** 2, weights=weights)) ** 0.5
        if bounds[0] == bounds[1]:
            return cls("rmse", [0.0], mean, 1.0, bounds)
        skewness = np.average(((y - mean) / deviation) ** 3, weights=weights)
        # Far from zero, a log link would squeeze all that varies into a small part of the output.
        if 0 <= bounds[0] < deviation and skewness > _SKEWED:
            return cls("poisson_deviance", [0.0], 0.0, mean, bounds)
        return cls("rmse", [0.0], mean, deviation, bounds)

    def targets(self, y: np.ndarray) -> np.ndarray:
        if self.name == "log_loss":
            return y.astype(np.int32)
        return np.asarray((y - self.center) / self.scale, np.float32)

    def losses(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """The training loss of each row."""
        if self.name == "log_loss":
            return -_of_own_class(jax.nn.log_softmax(outputs), targets)
        if self.name == "rmse":
            return (outputs[:, 0] - targets) ** 2
        return jnp.exp(outputs[:, 0]) - targets * outputs[:, 0]

    def held_out(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """One number a row, whose mean over members is all that `errors` needs of a blend."""
        values = predictions(self.name, outputs)
        return _of_own_class(values, targets) if self.name == "log_loss" else values[:, 0]

    def errors(self, held_out: A, targets: A, xp: ModuleType) -> A:
        """The held-out error of each row. `xp` is NumPy or `jax.numpy`."""
        if self.name == "log_loss":
            return cast(A, -xp.log(held_out + _TINY))
        if self.name == "rmse":
            return cast(A, xp.square(held_out - targets))
        ratios = (targets + _TINY) / (held_out + _TINY)
        return cast(A, 2 * (targets * xp.log(ratios) - targets + held_out))

    def reported(self, mean_errors: np.ndarray) -> np.ndarray:
        """Converts mean errors to the units of the user's target."""
        errors = np.sqrt(mean_errors) if self.name == "rmse" else mean_errors
        reported: np.ndarray = self.scale * errors
        return reported


def predictions(objective: str, outputs: jax.Array) -> jax.Array:
    """The chance of each class, or a column with the mean of the target."""
    if objective == "log_loss":
        return jax.nn.softmax(outputs)
    return outputs if objective == "rmse" else jnp.exp(jnp.minimum(outputs, 20))


def _of_own_class(values: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.where(labels[:, None] == jnp.arange(values.shape[1]), values, 0).sum(1)
