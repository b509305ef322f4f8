"""What `iterate` gives the driver: the user's step for one member, repeated until a report."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np

from abreast.programs.packs import Candidate
from abreast.training.driver import (
    Call,
    Cohort,
    Common,
    Constants,
    Driver,
    Ledger,
    Named,
    Pack,
    Part,
    Roles,
    State,
    as_reported,
    mean_over_steps,
)
from abreast.training.learning import arrays_after, explaining_traces
from abreast.trees import Kind, PyTree, describe, is_array, is_inexact, is_key, is_number

StepFunction = Callable[..., tuple[PyTree, Mapping[str, jax.typing.ArrayLike]]]
_ADVICE = "Make each number that changes an array, as in jnp.asarray(0), from the first state on."


def call_step(
    step: StepFunction, kind: Kind, arrays: Sequence[object], key: jax.Array, hyper: Named
) -> tuple[list[jax.Array], Named]:
    """The member's arrays after one step, and the numbers that it reports."""
    with explaining_traces("step", list(hyper), "Use jnp.where or lax.cond in place of `if`"):
        result = step(kind.structure.build(arrays), key, **hyper)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TypeError(
            "`step` must return (state, {'name': scalar, ...}), with an empty dict to report "
            f"nothing, but for member {kind.members[0]} it gives {describe(result)}."
        )
    state, report = result
    for name, value in report.items():
        is_scalar = is_number(value) or (is_array(value) and not (np.ndim(value) or is_key(value)))
        if not isinstance(name, str) or not is_scalar or jnp.iscomplexobj(value):
            raise TypeError(
                f"`step` must report real scalars by name, but for member {kind.members[0]} "
                f"{name!r} is {describe(value)}. Take the mean, or give each part its own name."
            )
    reported = {name: as_reported(value) for name, value in report.items()}
    return arrays_after("step", kind, state, _ADVICE, may_widen=False), reported


@dataclasses.dataclass(frozen=True, eq=False)
class Stepper:
    """The driver's step. Its position is the first step and the one after the last."""

    roles: Roles
    step: StepFunction
    names: list[str]

    def __call__(
        self, state: State, constants: Constants, common: Common
    ) -> tuple[State, list[jax.Array]]:
        def advance(state: State, number: jax.Array) -> tuple[State, jax.Array]:
            arrays = self.roles.ordered(common.shared, constants.arrays, state.arrays)
            key = jax.random.fold_in(constants.key, number)
            after, report = call_step(self.step, self.roles.kind, arrays, key, constants.hyper)
            new = self.roles.pick(after, "state")
            state = state.advanced(new, {}, _turns_non_finite(state.arrays, new))
            values = as_reported(jnp.array([report[name] for name in self.names]))
            is_blank = jnp.isnan(values)  # there is nothing to report, as when no episode has ended
            flags = as_reported(jnp.stack([~is_blank, is_blank]))
            return state, jnp.concatenate([jnp.where(is_blank, 0, values)[None], flags])

        start, stop = common.position
        shape = 3, len(self.names)
        state, (means, reported, blank) = mean_over_steps(advance, state, start, stop, shape)
        # With no blank step, the share that reported is 1 only to rounding.
        return state, list(jnp.where(blank == 0, means, means / reported))


@dataclasses.dataclass
class StepCourse:
    """It has a stepper for each cohort."""

    steppers: Sequence[Stepper]
    every: int
    unit: str = "step"
    is_streamed: bool = False

    def prepare(self, driver: Driver, total: int) -> None:
        driver.prepare(functools.partial(self._calls, self.every), total)
        driver.begin()

    def likeness(self, number: int) -> None:
        return None

    def candidate(self, cohort: Cohort, number: int) -> Candidate:
        common = Common(cohort.shared, None, np.zeros(2, np.uint32))
        return cohort.candidate([(cohort.sketch(self.steppers[number], *cohort.types, common), 1)])

    def parts(self, ledger: Ledger) -> AbstractContextManager[Iterable[Part]]:
        return contextlib.nullcontext([functools.partial(self._calls, ledger.length)])

    def measure(self, driver: Driver) -> dict[str, np.ndarray]:
        return {}

    def _calls(self, steps: int, pack: Pack, done: int) -> list[Call]:
        step = pack.merged([self.steppers[number] for number in pack.numbers])
        return [Call(step, None, np.array([done, done + steps], np.uint32), 1, steps)]


def _turns_non_finite(old: Named, new: Named) -> jax.Array:
    """An entry that starts infinite or NaN, such as a best return so far, may stay as it is."""

    def turns(before: jax.Array, after: jax.Array) -> jax.Array:
        is_kept = (after == before) | jnp.isnan(before)
        return (~jnp.isfinite(after) & ~is_kept).any()

    checks = [turns(old[name], array) for name, array in new.items() if is_inexact(array)]
    return jnp.array(checks, bool).any()
