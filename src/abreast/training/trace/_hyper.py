"""Hyperparameters: one value a member for each name, and the functions that take them."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from abreast.training.data import as_numeric
from abreast.training.state import ROW_OF, Named
from abreast.trees import describe, is_array, is_number, stack_arrays

# A dict of sequences or arrays, or a DataFrame.
Hyper = Mapping[str, ArrayLike]


def checked_hyper(hyper: Hyper | None) -> Named:
    if hyper is None:
        return {}
    if not isinstance(hyper, Mapping) and not hasattr(hyper, "columns"):
        raise TypeError(
            f"`hyper` must be a dict such as {{'learning_rate': values}}, not {describe(hyper)}."
        )
    return {name: _stacked(name, values) for name, values in hyper.items()}


def check_hyper_size(hyper: Named, members: int) -> None:
    for name, values in hyper.items():
        if len(values) != members:
            raise ValueError(
                f"hyper[{name!r}] has {len(values)} values, but there are {members} members. "
                "Give one value for each member."
            )


def required_keywords(fn: Callable[..., object]) -> tuple[str, ...]:
    """The keyword-only parameters with no default."""
    required = (p for p in parameters_of(fn) if p.kind is p.KEYWORD_ONLY and p.default is p.empty)
    return tuple(dict.fromkeys(parameter.name for parameter in required))


def accepted_names(
    fn: Callable[..., object], names: Collection[str], taken: Iterable[str] = ()
) -> tuple[str, ...]:
    """Those of `names` that `fn` takes. Its `**kwargs` get only what is not `taken` elsewhere."""
    parameters = parameters_of(fn)
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    others = {name for name in names if name not in taken and not name.startswith(ROW_OF)}
    return tuple(name for name in names if name in named or (takes_any and name in others))


@contextlib.contextmanager
def explaining_traces(argument: str, names: Sequence[str], advice: str) -> Iterator[None]:
    """Around a call of the user's function that is given the hyperparameters in `names`."""
    try:
        yield
    except (TypeError, IndexError) as error:
        is_of_a_tracer = isinstance(error, jax.errors.JAXTypeError) or "Tracer" in str(error)
        if not is_of_a_tracer or all(name.startswith(ROW_OF) for name in names):
            raise
        raise TypeError(
            f"The values in `hyper` are traced, but `{argument}` needs one as a Python value, or "
            f"another traced array. {advice}; and sweep over flags and sizes with separate calls, "
            "or with ab.search, which passes plain values."
        ) from error


def parameters_of(fn: Callable[..., object]) -> list[inspect.Parameter]:
    """Of `fn` itself, and of what it wraps if it passes its keywords on."""
    own = list(inspect.signature(fn, follow_wrapped=False).parameters.values())
    passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own)
    return [*own, *inspect.signature(fn).parameters.values()] if passes_on else own


def _stacked(name: str, given: object) -> jax.Array:
    values = as_numeric(f"hyper[{name!r}]", given)
    if is_array(values) and values.ndim:
        return cast(jax.Array, jax.device_put(values))
    is_listed = isinstance(values, list | tuple | range)
    if not (is_listed and all(is_array(value) or is_number(value) for value in values)):
        raise TypeError(
            f"hyper[{name!r}] must hold one number for each member, but is {describe(values)}. "
            "Build anything else, such as a schedule or a common setting, inside the factory."
        )
    for member, value in enumerate(values):
        if np.shape(value) != np.shape(values[0]):
            raise ValueError(
                f"hyper[{name!r}] is {describe(value)} for member {member}, but "
                f"{describe(values[0])} for member 0. All values need one shape."
            )
    return cast(jax.Array, stack_arrays(values) if values else values)
