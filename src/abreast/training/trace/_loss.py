"""Calling the user's loss on one member."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.state import Named, as_reported
from abreast.training.trace._hyper import explaining_traces, parameters_of, required_keywords
from abreast.training.trace._roles import arrays_after
from abreast.trees import Kind, PyTree, describe, in_inference_mode, is_array, is_key, is_number

# `(member, batch, key, **hyper)` gives a scalar, then any member, then any dict of scalars.
LossFunction = Callable[..., PyTree]
_NO_FLAG = object()
_NO_EXTRAS = "To record other numbers, return them last as a dict, and give `has_aux=True`."
_ADVICE = (
    f"A second result must be the member, not metrics. {_NO_EXTRAS} Set modes such as train() "
    "before the fit."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """A loss, the argument that it was given as, and the keywords that the run passes to it.

    One that `scores` gets its member in inference mode, and need not give auxiliary numbers.
    """

    argument: str
    fn: LossFunction
    names: tuple[str, ...]
    has_aux: bool
    scores: bool = False

    def results(self, kind: Kind, *args: PyTree) -> tuple[list[jax.Array], Named, jax.Array]:
        """For `(arrays, batch, key, hyper)`, the new arrays, the auxiliary numbers and the loss."""
        value, member, aux = self._called(kind, *args)
        arrays = arrays_after(self.argument, kind, member, _ADVICE, may_widen=True)
        return arrays, checked_report(self.argument, kind, aux), value

    def value(
        self, kind: Kind, arrays: Sequence[object], batch: PyTree, key: jax.Array, hyper: Named
    ) -> jax.Array:
        return self._called(kind, arrays, batch, key, hyper)[0]

    def _called(
        self, kind: Kind, arrays: Sequence[object], batch: PyTree, key: jax.Array, hyper: Named
    ) -> tuple[jax.Array, PyTree, Named]:
        """The loss; the member, whether returned or changed in place; and the auxiliary numbers."""
        member, aux = kind.structure.build(arrays), {}
        if self.scores:
            member = in_inference_mode(member)
        with explaining_traces(self.argument, self.names, "Use jnp.where in place of `if`"):
            try:
                value = self.fn(member, batch, key, **{name: hyper[name] for name in self.names})
            except Exception as error:
                error.add_note(f"It is called as {self.argument}(member, batch, key).")
                raise
        is_several = isinstance(value, tuple) and len(value) in (2, 3)
        if self.has_aux and is_several and isinstance(value[-1], Mapping):
            value, aux = value[0] if len(value) == 2 else value[:2], value[-1]
        elif self.has_aux and not self.scores:
            raise TypeError(
                "With `has_aux`, `loss` must return (scalar, dict) or (scalar, member, dict), but "
                f"for member {kind.members[0]} it gives {describe(value)}."
            )
        if isinstance(value, tuple) and len(value) == 2:
            value, member = value
        advice = _NO_EXTRAS if isinstance(value, tuple | dict) else "Take the mean over the batch."
        if not _is_scalar(value):
            raise TypeError(
                f"`{self.argument}` must return a scalar or (scalar, member), but for member "
                f"{kind.members[0]} it gives {describe(value)}. {advice}"
            )
        value = jnp.asarray(value)
        return value if jnp.issubdtype(value.dtype, np.inexact) else as_reported(value), member, aux


def checked_report(argument: str, kind: Kind, report: Mapping[str, PyTree]) -> Named:
    """The numbers that a function gives for the history, as floats."""
    for name, value in report.items():
        if not (isinstance(name, str) and _is_scalar(value)) or jnp.iscomplexobj(value):
            raise TypeError(
                f"`{argument}` must report real scalars by name, but for member {kind.members[0]} "
                f"{name!r} is {describe(value)}. Take the mean, or give each part its own name."
            )
    return {name: as_reported(value) for name, value in report.items()}


def training_loss(fn: LossFunction, hyper: Iterable[str], has_aux: bool) -> Loss:
    """A parameter named `training` gets True, unless the caller has given it a value."""
    names = _keywords("loss", fn, hyper)
    # A default is left to apply by itself, since a jitted loss would trace the value.
    if _training_default(fn) not in (_NO_FLAG, True) and not _is_bound(fn, "training"):
        fn = functools.partial(fn, training=True)
    return Loss("loss", fn, names, has_aux)


def scoring_loss(argument: str, fn: LossFunction, hyper: Iterable[str], has_aux: bool) -> Loss:
    """A parameter named `training` gets False, unless `validation_loss` has a value for it."""
    names = _keywords(argument, fn, hyper)
    is_own_choice = argument == "validation_loss" and _is_bound(fn, "training")
    if _training_default(fn) is not _NO_FLAG and not is_own_choice:
        names = tuple(name for name in names if name != "training")
        if _training_default(fn) is not False:
            fn = functools.partial(fn, training=False)
    return Loss(argument, fn, names, has_aux, scores=True)


def _is_scalar(value: PyTree) -> bool:
    return is_number(value) or (is_array(value) and not is_key(value) and np.shape(value) == ())


def _keywords(argument: str, fn: LossFunction, hyper: Iterable[str]) -> tuple[str, ...]:
    """The hyperparameters that it takes, and `step` if it asks for the count of batches."""
    if not callable(fn):
        raise TypeError(
            f"`{argument}` must be a function of (member, batch, key), not {describe(fn)}."
        )
    names = [name for name in required_keywords(fn) if name in hyper]
    # A partial shows its bound parameters, and those after them, as keyword-only.
    own = fn
    while isinstance(own, functools.partial):
        own = own.func
    steps = (p for p in parameters_of(own) if p.name == "step" and p.kind is p.KEYWORD_ONLY)
    # With any other default, it is a setting of the user's, such as a step size.
    counts = any(p.default is p.empty or repr(p.default) in ("0", "None") for p in steps)
    return (*names, *["step"] * (counts and "step" not in hyper and not _is_bound(fn, "step")))


def _training_default(fn: LossFunction) -> object:
    defaults = (p.default for p in parameters_of(fn) if p.name == "training")
    return next(defaults, _NO_FLAG)


def _is_bound(fn: LossFunction, name: str) -> bool:
    """Whether `functools.partial` has given it that keyword."""
    return isinstance(fn, functools.partial) and (name in fn.keywords or _is_bound(fn.func, name))
