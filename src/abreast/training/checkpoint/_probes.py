"""Running a user's functions on fixed inputs, to see whether they are those of a saved run."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from abreast.programs import Staged, evaluate, shape_of, stage
from abreast.programs.packs import Sketch, padded_shape, resized_on_host, run_sketches
from abreast.training.driver import stored
from abreast.trees import PyTree, positions_of_equals, to_host

Results = Callable[[], list[np.ndarray]]


class Probe(NamedTuple):
    """A user's function with fixed inputs. Unless `is_smooth`, rounding may change its results."""

    fn: Callable[..., PyTree]
    args: tuple[PyTree, ...]
    is_smooth: bool = True

    def staged(self) -> Staged:
        with jax.default_matmul_precision("highest"):
            return stage(lambda *args: jax.tree.leaves(stored(self.fn(*args))), *self.args)


def lowered_text(staged: Staged) -> str:
    def probed(*arrays: jax.Array) -> list[jax.Array]:
        return evaluate(staged.program, *arrays)

    return str(jax.jit(probed).lower(*(var.aval for var in staged.program.invars)).as_text())


def runners(probes: Sequence[Probe], traces: Sequence[Staged], may_pack: bool) -> list[Results]:
    """For each probe, a function that compiles and runs it. Those that can share a program do."""
    found = {i: functools.partial(_alone, traces[i], probe) for i, probe in enumerate(probes)}
    sketches = list(map(Sketch.of, traces)) if may_pack and len(probes) > 1 else []
    for family in positions_of_equals(sketch.key for sketch in sketches):
        if len(family) > 1:
            pack = _Pack([sketches[i] for i in family])
            found |= {i: functools.partial(pack.run, k, probes[i]) for k, i in enumerate(family)}
    return list(found.values())


def _alone(staged: Staged, probe: Probe) -> list[np.ndarray]:
    return list(map(to_host, jax.jit(staged)(*probe.args)))


class _Pack:
    def __init__(self, sketches: Sequence[Sketch]) -> None:
        self._programs = [sketch.staged.program for sketch in sketches]
        inputs = zip(*(program.invars for program in self._programs), strict=True)
        self._shapes = [padded_shape(map(shape_of, atoms), {}) for atoms in inputs]
        self._run = jax.jit(lambda kind, arrays: run_sketches(sketches, kind, {}, 0, arrays))

    def run(self, kind: int, probe: Probe) -> list[np.ndarray]:
        padded = [
            x if np.shape(x) == shape else resized_on_host(to_host(x), shape)
            for x, shape in zip(jax.tree.leaves(probe.args), self._shapes, strict=False)
        ]
        results = map(to_host, self._run(np.int32(kind), padded))
        return list(map(resized_on_host, results, map(shape_of, self._programs[kind].outvars)))
