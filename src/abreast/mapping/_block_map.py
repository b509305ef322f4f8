"""Maps that are called many times from outside every `jit`, as a training epoch is."""

import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray

from abreast.mapping._options import Options
from abreast.mapping._prepared import CompilerOptions, prepare
from abreast.mapping.describe import Input, Work, build_job
from abreast.mapping.plan import BlockLayout, scratch_budget
from abreast.mapping.run import on_auto_axes
from abreast.programs import HAS_PRODUCT_LIBRARY, Hardware, Staged, type_of
from abreast.trees import PyTree, member_sharding


class BlockMap:
    """One member's traced function, planned for a block. A `BlockCall` runs it.

    Args:
        staged: the function.
        options: how its map runs.
        blocks: how its members are cut.
        own: how many of the first arrays have a row for each member.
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
        hardware: Hardware,
        shares_cores: bool,
    ) -> None:
        program, self.size, self.mesh = staged.program, blocks.size, options.mesh
        self.closed_over = jax.device_put(staged.closed_over)
        self.result = jax.tree.structure(staged.result)
        self.has_effects = bool(program.effects)
        given = program.invars[: len(program.invars) - len(self.closed_over)]
        inputs = [_like(type_of(x), self.size if i < own else None) for i, x in enumerate(given)]
        inputs += map(Input, self.closed_over)
        work = Work(program, (self.size,), inputs, [("stack",)] * len(program.outvars))
        job, _ = build_job([work])
        self.flags = _cpu_options(blocks, shares_cores) if hardware.is_cpu else ()
        chunked = dataclasses.replace(options, chunk=blocks.chunk or options.chunk)
        hardware = hardware.for_one_core() if blocks.is_parallel else hardware
        self.planned = prepare(job, chunked, hardware, self.flags).planned()
        if self.planned.plan.bytes > scratch_budget(options, hardware):  # it takes smaller steps
            self.planned = prepare(job, options, hardware, self.flags).planned()


class BlockCall:
    """`fn(*settings, maps, *args)` as one compiled call. Any thread may compile or call it.

    Equal settings and maps find the code that an earlier one compiled.

    Args:
        fn: a function that is defined in a module. It gets each map as a function of trees, and
            every array that it gives has a row for each member.
        types: those of `args`.
        donates: whether a call uses up the first of `args`.
    """

    def __init__(
        self,
        fn: Callable[..., PyTree],
        settings: tuple[Hashable, ...],
        maps: Sequence[BlockMap],
        types: PyTree,
        donates: bool,
    ) -> None:
        self.plans = [each.planned.plan for each in maps]
        self.bytes = max(plan.bytes for plan in self.plans)
        self.has_effects = any(each.has_effects for each in maps)
        self.compile_seconds: float | None = None
        self._types, self._compiling = types, threading.Lock()
        self._closed_over = [each.closed_over for each in maps]
        # To find the source of a NaN, JAX runs a call again on the same arrays.
        donates = donates and not (jax.debug_nans.value or jax.debug_infs.value)
        runs = tuple((each.planned.run, each.result) for each in maps)
        key: Any = fn, settings, runs, donates
        first = maps[0]
        if key not in first.planned.calls:
            options: dict[str, Any] = {"compiler_options": dict(first.flags) or None}
            if first.mesh is not None:
                options["out_shardings"] = member_sharding(first.mesh, first.size)
            whole = _with_maps(functools.partial(fn, *settings), runs, first.mesh)
            first.planned.calls[key] = jax.jit(whole, donate_argnums=[1] * donates, **options)
        self._run = first.planned.calls[key]

    def compile(self, args: Sequence[PyTree] | None = None) -> None:
        """Compiles once: for `args`, or else for arrays on the default device."""
        with self._compiling:
            if self.compile_seconds is None:
                start = time.perf_counter()
                # Calls find it in JAX's cache.
                self._run.lower(self._closed_over, *(args or self._types)).compile()
                self.compile_seconds = time.perf_counter() - start

    def __call__(self, *args: PyTree) -> PyTree:
        if self.compile_seconds is None:
            self.compile(args)
        return self._run(self._closed_over, *args)


def _with_maps(
    fn: Callable[..., PyTree],
    runs: Sequence[tuple[Callable[..., PyTree], jax.tree_util.PyTreeDef]],
    mesh: jax.sharding.Mesh | None,
) -> Callable[..., PyTree]:
    """It holds no array, since it is cached."""

    def mapped(number: int, closed_over: list[jax.Array], *args: PyTree) -> PyTree:
        run, result = runs[number]
        return jax.tree.unflatten(result, run(*jax.tree.leaves(args), *closed_over))

    def call(closed_over: list[list[jax.Array]], *args: PyTree) -> PyTree:
        return fn([functools.partial(mapped, *each) for each in enumerate(closed_over)], *args)

    def abreast_map(*args: PyTree) -> PyTree:
        return call(*args) if mesh is None else on_auto_axes(call, mesh, *args)

    return abreast_map


def _cpu_options(blocks: BlockLayout, shares_cores: bool) -> CompilerOptions:
    options: dict[str, str | int] = {"xla_cpu_prefer_vector_width": 512}
    if not jax.config.values["jax_disable_most_optimizations"]:
        options["xla_backend_optimization_level"] = 1  # compiles sooner, and runs as fast
    if shares_cores:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        options["xla_cpu_parallel_codegen_split_count"] = 1  # splitting adds a tenth to the work
    if blocks.has_convolutions and HAS_PRODUCT_LIBRARY:
        # That library is slow at the products of narrow convolutions.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return tuple(options.items())


def _like(aval: ShapedArray, rows: int | None) -> Input:
    """An input that has a type and no value, with that many rows if it is a member's own."""
    shape = aval.shape if rows is None else (rows, *aval.shape)
    blank = cast(jax.Array, jax.ShapeDtypeStruct(shape, aval.dtype))
    return Input(blank) if rows is None else Input(blank, (0,))
