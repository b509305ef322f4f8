"""A map that is called many times from outside every `jit`, as a training epoch is."""

import dataclasses
import threading
import time
from collections.abc import Sequence
from typing import cast

import jax
from jax.core import ShapedArray

from abreast.mapping._options import Options
from abreast.mapping._prepared import Compilation, prepare
from abreast.mapping.describe import Input, Work, build_job
from abreast.mapping.plan import BlockLayout, scratch_budget
from abreast.programs import HAS_PRODUCT_LIBRARY, Hardware, Staged, type_of
from abreast.trees import PyTree, member_sharding


class BlockMap:
    """One member's traced function, mapped over a block. Any thread may compile or call it.

    Args:
        staged: the function.
        options: how its map runs.
        blocks: how its members are cut.
        own: how many of the first arrays have a row for each member.
        donated: how many of the first arrays a call uses up.
        hardware: where the arrays are, less the memory that they take.
        shares_cores: whether other blocks keep the other cores busy meanwhile.
    """

    def __init__(
        self,
        staged: Staged,
        options: Options,
        *,
        blocks: BlockLayout,
        own: int,
        donated: int,
        hardware: Hardware,
        shares_cores: bool,
    ) -> None:
        program, size = staged.program, blocks.size
        self._closed_over = jax.device_put(staged.closed_over)
        self._result = jax.tree.structure(staged.result)
        given = program.invars[: len(program.invars) - len(self._closed_over)]
        inputs = [_like(type_of(var), size if i < own else None) for i, var in enumerate(given)]
        inputs += map(Input, self._closed_over)
        work = Work(program, (size,), inputs, [("stack",)] * len(program.outvars))
        job, self._types = build_job([work])
        # To find the source of a NaN, JAX runs a call again on the same arrays.
        is_debugged = jax.debug_nans.value or jax.debug_infs.value
        sharding = None if options.mesh is None else member_sharding(options.mesh, size)
        flags = _cpu_options(blocks, shares_cores) if hardware.is_cpu else ()
        compilation = Compilation(0 if is_debugged else donated, sharding, flags)
        chunked = dataclasses.replace(options, chunk=blocks.chunk or options.chunk)
        hardware = hardware.for_one_lane() if blocks.is_parallel else hardware
        self.plan, self._run = prepare(job, chunked, hardware, compilation).planned()
        if self.plan.bytes > scratch_budget(options, hardware):  # the planner takes smaller steps
            self.plan, self._run = prepare(job, options, hardware, compilation).planned()
        self.has_effects = bool(program.effects)
        self.compile_seconds: float | None = None
        self._compiling = threading.Lock()

    def compile(self, arrays: Sequence[PyTree] | None = None) -> None:
        """Compiles once: for `arrays`, or else for arrays on the default device."""
        with self._compiling:
            if self.compile_seconds is None:
                start = time.perf_counter()
                self._run.lower(*(arrays or self._types)).compile()  # calls find it in JAX's cache
                self.compile_seconds = time.perf_counter() - start

    def __call__(self, *args: PyTree) -> PyTree:
        arrays = [*jax.tree.leaves(args), *self._closed_over]
        if self.compile_seconds is None:
            self.compile(arrays)
        return jax.tree.unflatten(self._result, self._run(*arrays))


def _cpu_options(blocks: BlockLayout, shares_cores: bool) -> tuple[tuple[str, str | int], ...]:
    options: dict[str, str | int] = {"xla_cpu_prefer_vector_width": 512}
    if not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 1  # compiles sooner, and runs as fast
    if shares_cores:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if blocks.has_convolutions and HAS_PRODUCT_LIBRARY:
        # That library is slow at the products of narrow convolutions.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return tuple(options.items())


def _like(aval: ShapedArray, rows: int | None) -> Input:
    """An input that has a type and no value, with that many rows if it is a member's own."""
    shape = aval.shape if rows is None else (rows, *aval.shape)
    blank = cast(jax.Array, jax.ShapeDtypeStruct(shape, aval.dtype))
    return Input(blank) if rows is None else Input(blank, (0,))
