"""A map that is called many times, as a training epoch is."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from abreast.mapping._engine import prepare
from abreast.mapping._job import Feed, Job, Piece, Result, Task
from abreast.mapping._options import Options
from abreast.mapping._plan import Plan
from abreast.mapping._sharding import tracing_for
from abreast.mapping._staging import stage
from abreast.mapping._tracing import member_type
from abreast.trees import PyTree, signature


class RepeatedMap:
    """Maps `fn(own, shared)` over axis 0 of `own`, tracing once for each set of shapes.

    Both arguments and the result are pytrees of arrays. `plans` lists what it has planned.
    """

    def __init__(self, fn: Callable[[PyTree, PyTree], PyTree], options: Options) -> None:
        self._fn, self._options = fn, options
        self._runs: dict[Hashable, Callable[[list[Any]], PyTree]] = {}
        self.plans: list[Plan] = []

    def __call__(self, own: PyTree, shared: PyTree) -> PyTree:
        arrays, treedef = jax.tree.flatten((own, shared))
        key = treedef, tuple(map(signature, arrays))
        if key not in self._runs:
            self._runs[key] = self._prepare(arrays, treedef, len(jax.tree.leaves(own)))
        return self._runs[key](arrays)

    def _prepare(self, arrays: list[Any], treedef: Any, own: int) -> Callable[[list[Any]], PyTree]:
        types = [member_type(x, 0 if i < own else None) for i, x in enumerate(arrays)]
        with tracing_for(self._options.mesh):
            staged = stage(self._fn, *treedef.unflatten(types))
        program, closed_over = staged.program, jax.device_put(staged.closed_over)
        sources = [*arrays, *closed_over]
        feeds = tuple(Feed(i, (0 if i < own else None,)) for i in range(len(sources)))
        count = len(program.outvars)
        task = Task(program, (len(arrays[0]),), feeds, (("stack",),) * count)
        results = tuple(Result((Piece(0, i),)) for i in range(count))
        plan, run = prepare(Job((task,), results, tuple(map(jax.typeof, sources))), self._options)
        self.plans.append(plan)
        return lambda arrays: staged.rebuild(run(*arrays, *closed_over))
