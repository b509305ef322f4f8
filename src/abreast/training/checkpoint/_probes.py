"""Running a user's functions on fixed inputs, to see whether they are those of a saved run."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from abreast.programs import Staged, constants_in, equations_under, evaluate, shape_of, stage
from abreast.programs.packs import Sketch, padded_shape, resized_on_host, run_sketches
from abreast.training.checkpoint._digests import (
    digest,
    distance,
    levelled_summary,
    summary,
    text_digest,
)
from abreast.training.state import ROW_OF, Named, stored
from abreast.training.trace import Job
from abreast.trees import PyTree, is_inexact, positions_of_equals, to_host

Results = Callable[[], Iterator[list[np.ndarray]]]
_BRANCHES = {"lt", "le", "gt", "ge", "eq", "ne", "max", "min", "clamp", "cond", "while"}
_COMMON_NUMBERS = {"0", "0.5", "1", "2"}  # these come and go when a formula is reworded
_ROUNDING = 1e-5


class Probe(NamedTuple):
    """A user's function with fixed inputs. Unless `is_smooth`, rounding may change its results.

    Attributes:
        configs: for a function that several configs share, the `hyper` that selects each.
    """

    fn: Callable[..., PyTree]
    args: tuple[PyTree, ...]
    is_smooth: bool = True
    configs: Sequence[Named] = ({},)

    def for_configs(self, job: Job, members: Sequence[int]) -> "Probe":
        """The same, to be run for the config of each of those members."""
        rows = {n: to_host(x)[members] for n, x in job.hyper.items() if n.startswith(ROW_OF)}
        distinct = sorted(set(zip(*rows.values(), strict=True))) or [()]
        return self._replace(configs=[dict(zip(rows, each, strict=True)) for each in distinct])

    def cases(self) -> Iterator[list[PyTree]]:
        """Its arguments for each config."""
        for rows in self.configs:
            is_hyper = [isinstance(x, dict) and x.keys() >= rows.keys() for x in self.args]
            yield [x | rows if f and rows else x for x, f in zip(self.args, is_hyper, strict=True)]

    def staged(self) -> Staged:
        with jax.default_matmul_precision("highest"):
            return stage(lambda *args: jax.tree.leaves(stored(self.fn(*args))), *self.args)


def trace_digest(staged: Staged) -> str:
    def probed(*arrays: jax.Array) -> list[jax.Array]:
        return evaluate(staged.program, *arrays)

    lowered = jax.jit(probed).lower(*(var.aval for var in staged.program.invars))
    return text_digest(lowered.as_text() + digest(staged.closed_over))


def outline(staged: Staged, is_smooth: bool) -> dict[str, object]:
    """A record of what a trace does, which names and the backend do not change.

    Two smooth functions that agree on an arbitrary input agree on all. A branch, such as a clip,
    may hide a difference from that input. So "branches" stands for any branches together with the
    numbers that may steer them, and is empty for a smooth function with none.
    """
    equations = [inner for eqn in staged.program.eqns for inner in equations_under(eqn)]
    names = [eqn.primitive.name for eqn in equations]
    inner = (getattr(param, "consts", ()) for eqn in equations for param in eqn.params.values())
    held = constants_in(staged.program, [*staged.closed_over, *itertools.chain(*inner)])
    arrays, numbers = [x for x in held if x.ndim], [_text(x.item()) for x in held if not x.ndim]
    branches = sorted(name for name in names if name in _BRANCHES)
    steering = sorted({number.removeprefix("-") for number in numbers} - _COMMON_NUMBERS)
    return {
        "operations": text_digest(str(names)),
        "numbers": text_digest(str(numbers)),
        "arrays": levelled_summary(arrays),
        "branches": text_digest(str([branches, steering])) if branches or not is_smooth else "",
    }


def rounding_error(probe: Probe) -> float:
    """A generous measure of how far rounding can move its results, as a share of their norms."""

    def nudged(x: jax.Array) -> jax.Array | np.ndarray:
        if not is_inexact(x):
            return x
        wave = np.sin(np.arange(1, x.size + 1)).reshape(x.shape)
        return np.asarray(to_host(x) * (1 + _ROUNDING * wave), x.dtype)

    run = jax.jit(probe.staged())
    before, after = (summary(run(*args)) for args in (probe.args, jax.tree.map(nudged, probe.args)))
    return 10 * distance(before, after)


def _text(number: complex) -> str:
    """Whole numbers are exact, and the others leave out the digits that rounding changes."""
    return str(int(number.real)) if not number.imag and number.real % 1 == 0 else f"{number:.5g}"


def runners(probes: Sequence[Probe], traces: Sequence[Staged], may_pack: bool) -> list[Results]:
    """For each probe, a function that gives its results. Those that can share a program do."""
    found = {i: functools.partial(_alone, traces[i], probe) for i, probe in enumerate(probes)}
    sketches = list(map(Sketch.of, traces)) if may_pack and len(probes) > 1 else []
    for family in positions_of_equals(sketch.key for sketch in sketches):
        if len(family) > 1:
            pack = _Pack([sketches[i] for i in family])
            found |= {i: functools.partial(pack.run, k, probes[i]) for k, i in enumerate(family)}
    return list(found.values())


def _alone(staged: Staged, probe: Probe) -> Iterator[list[np.ndarray]]:
    run = jax.jit(staged)
    return (list(map(to_host, run(*args))) for args in probe.cases())


class _Pack:
    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._programs = [sketch.staged.program for sketch in sketches]
        inputs = zip(*(program.invars for program in self._programs), strict=True)
        self._shapes = [padded_shape(map(shape_of, atoms), {}) for atoms in inputs]
        self._run = jax.jit(lambda kind, arrays: run_sketches(sketches, kind, {}, 0, arrays))

    def run(self, kind: int, probe: Probe) -> Iterator[list[np.ndarray]]:
        return (self._results(kind, args) for args in probe.cases())

    def _results(self, kind: int, args: PyTree) -> list[np.ndarray]:
        padded = [
            x if np.shape(x) == shape else resized_on_host(to_host(x), shape)
            for x, shape in zip(jax.tree.leaves(args), self._shapes, strict=False)
        ]
        results = map(to_host, self._run(np.int32(kind), padded))
        return list(map(resized_on_host, results, map(shape_of, self._programs[kind].outvars)))
