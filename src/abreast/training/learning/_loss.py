"""Calling the user's loss on one member."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.driver import Named
from abreast.training.learning._hyper import explaining_traces, parameters_of, required_keywords
from abreast.training.learning._returned import arrays_after
from abreast.trees import Kind, PyTree, describe, in_inference_mode, is_array, is_number

# `(member, batch, key, **hyper)` gives a scalar, or a scalar and the member.
LossFunction = Callable[..., PyTree]
_NO_FLAG = object()
_NO_EXTRAS = "To record other numbers, give `metrics`."
_ADVICE = (
    f"A second result must be the member, not metrics. {_NO_EXTRAS} Set modes such as train() "
    "before the fit."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """A loss, the argument that it was given as, and the hyperparameters that it takes.

    One that `scores` gets its member in inference mode.
    """

    argument: str
    fn: LossFunction
    names: tuple[str, ...]
    scores: bool = False

    def value_and_member(
        self, kind: Kind, arrays: Sequence[object], batch: PyTree, key: jax.Array, hyper: Named
    ) -> tuple[jax.Array, PyTree]:
        """The loss, and the member afterwards, whether returned or changed in place."""
        member = kind.structure.build(arrays)
        if self.scores:
            member = in_inference_mode(member)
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


def training_loss(fn: LossFunction, hyper: Named) -> Loss:
    """A parameter named `training` gets True, unless the caller has given it a value."""
    names = _hyper_names("loss", fn, hyper)
    # A default is left to apply by itself, since a jitted loss would trace the value.
    if _training_default(fn) not in (_NO_FLAG, True) and not _is_bound(fn):
        fn = functools.partial(fn, training=True)
    return Loss("loss", fn, names)


def scoring_loss(argument: str, fn: LossFunction, hyper: Named) -> Loss:
    """A parameter named `training` gets False, unless `validation_loss` has a value for it."""
    names = _hyper_names(argument, fn, hyper)
    is_own_choice = argument == "validation_loss" and _is_bound(fn)
    if _training_default(fn) is not _NO_FLAG and not is_own_choice:
        names = tuple(name for name in names if name != "training")
        if _training_default(fn) is not False:
            fn = functools.partial(fn, training=False)
    return Loss(argument, fn, names, scores=True)


def _hyper_names(argument: str, fn: LossFunction, hyper: Named) -> tuple[str, ...]:
    if not callable(fn):
        raise TypeError(
            f"`{argument}` must be a function of (member, batch, key), not {describe(fn)}."
        )
    return tuple(name for name in required_keywords(fn) if name in hyper)


def _training_default(fn: LossFunction) -> object:
    defaults = (p.default for p in parameters_of(fn) if p.name == "training")
    return next(defaults, _NO_FLAG)


def _is_bound(fn: LossFunction) -> bool:
    """Whether `functools.partial` has given it `training`."""
    return isinstance(fn, functools.partial) and ("training" in fn.keywords or _is_bound(fn.func))
