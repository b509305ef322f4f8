"""Optimizers whose settings differ between members."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from abreast.trees import describe, is_array, is_number, stack_arrays, take_rows


@dataclasses.dataclass(frozen=True)
class Optimizers:
    """An optax transformation, or a factory of them with one value a member for each argument."""

    optimizer: Any
    hyper: dict[str, Any] | None

    def check_size(self, members: int) -> None:
        for name, values in (self.hyper or {}).items():
            if len(values) != members:
                raise ValueError(
                    f"hyper[{name!r}] has {len(values)} values, but there are {members} members. "
                    "Give one value for each member."
                )

    def rows(self, members: tuple[int, ...]) -> dict[str, Any]:
        return {name: take_rows(values, members) for name, values in (self.hyper or {}).items()}

    def of_member(self, values: Mapping[str, Any]) -> optax.GradientTransformationExtraArgs:
        if self.hyper is None:
            return optax.with_extra_args_support(self.optimizer)
        made = _explaining_traces(self.optimizer)(**values)
        if not _is_transformation(made):
            raise TypeError(f"`optimizer` must return an optax optimizer, not {describe(made)}.")
        init, update = optax.with_extra_args_support(made)
        return optax.GradientTransformationExtraArgs(*map(_explaining_traces, (init, update)))


def _explaining_traces(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except (
            jax.errors.ConcretizationTypeError,
            jax.errors.TracerIntegerConversionError,
        ) as error:
            raise TypeError(
                "The values in `hyper` are traced, but `optimizer` needs one as a Python value. "
                "Scale a fixed schedule, as in `optax.adam(lambda step: rate * schedule(step))`; "
                "and sweep over flags and step counts with separate calls."
            ) from error

    return call


def checked_optimizers(optimizer: Any, hyper: Mapping[str, Any] | None) -> Optimizers:
    if hyper is None:
        if not _is_transformation(optimizer):
            raise TypeError(
                f"`optimizer` must be an optax optimizer such as optax.adam(1e-3), but is "
                f"{describe(optimizer)}. A factory such as optax.adam needs `hyper`."
            )
        return Optimizers(optimizer, None)
    if not isinstance(hyper, Mapping):
        raise TypeError(
            f"`hyper` must be a dict such as {{'learning_rate': values}}, not {describe(hyper)}."
        )
    if _is_transformation(optimizer) or not callable(optimizer):
        raise TypeError(
            "With `hyper`, `optimizer` must be a factory that takes its names as arguments: "
            "pass optax.adam, not optax.adam(1e-3)."
        )
    return Optimizers(optimizer, {name: _stacked(name, values) for name, values in hyper.items()})


def _is_transformation(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _stacked(name: str, values: Any) -> Any:
    if is_array(values) and values.ndim:
        return jax.device_put(values)
    is_listed = isinstance(values, list | tuple | range)
    if is_listed and all(is_array(value) or is_number(value) for value in values):
        return stack_arrays(values) if values else values
    raise TypeError(
        f"hyper[{name!r}] must hold one number for each member, but is {describe(values)}. Build "
        "anything else, such as a schedule or a setting common to all, inside the factory."
    )
