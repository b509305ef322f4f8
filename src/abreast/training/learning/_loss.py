"""Calling the user's loss on one member."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.driver import Named
from abreast.training.learning._hyper import explaining_traces, required_keywords
from abreast.training.learning._returned import arrays_after
from abreast.trees import Kind, PyTree, describe, is_array, is_number

# `(member, batch, key, **hyper)` gives a scalar, or a scalar and the member.
LossFunction = Callable[..., PyTree]
_NO_EXTRAS = "To record other numbers, give `metrics`."
_ADVICE = (
    f"A second result must be the member, not metrics. {_NO_EXTRAS} Set modes such as train() "
    "before the fit."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """A loss, the argument that it was given as, and the hyperparameters that it takes."""

    argument: str
    fn: LossFunction
    names: tuple[str, ...]

    def value_and_member(
        self, kind: Kind, arrays: Sequence[object], batch: PyTree, key: jax.Array, hyper: Named
    ) -> tuple[jax.Array, PyTree]:
        """The loss, and the member afterwards, whether returned or changed in place."""
        member = kind.structure.build(arrays)
        with explaining_traces(self.argument, self.names, "Use jnp.where in place of `if`"):
            try:
                value = self.fn(member, batch, key, **{name: hyper[name] for name in self.names})
            except Exception as error:
                error.add_note(f"It is called as {self.argument}(member, batch, key).")
                raise
        if isinstance(value, tuple) and len(value) == 2:
            value, member = value
        advice = _NO_EXTRAS if isinstance(value, tuple | dict) else "Take the mean over the batch."
        if not (is_number(value) or is_array(value)) or np.shape(value) != ():
            raise TypeError(
                f"`{self.argument}` must return a scalar or (scalar, member), but for member "
                f"{kind.members[0]} it gives {describe(value)}. {advice}"
            )
        value = jnp.asarray(value)
        is_floating = jnp.issubdtype(value.dtype, np.inexact)
        return value if is_floating else value.astype(jnp.result_type(float)), member

    def arrays_and_value(
        self, kind: Kind, arrays: Sequence[object], batch: PyTree, key: jax.Array, hyper: Named
    ) -> tuple[list[jax.Array], jax.Array]:
        value, member = self.value_and_member(kind, arrays, batch, key, hyper)
        return arrays_after(self.argument, kind, member, _ADVICE, may_widen=True), value


def checked_loss(argument: str, fn: LossFunction, hyper: Named) -> Loss:
    if not callable(fn):
        raise TypeError(
            f"`{argument}` must be a function of (member, batch, key), not {describe(fn)}."
        )
    return Loss(argument, fn, tuple(name for name in required_keywords(fn) if name in hyper))
