"""From a function and its arguments to a `Job`, and from the job's results back to a tree."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import jax

from abreast.mapping._job import Job, OutAxis, Piece, Reduction, Result
from abreast.mapping.describe._arguments import consecutive_runs, group_members
from abreast.mapping.describe._builder import Work, build_job
from abreast.mapping.describe._kinds import (
    Call,
    ReturnedModule,
    TracedKind,
    naming,
    run_member,
    trace_kind,
)
from abreast.mapping.describe._merging import merge_alike
from abreast.mapping.describe._unusual_arguments import rebuilder
from abreast.programs import needs_member_order, own_outputs, refusing_draws, shape_of
from abreast.support import is_symbolic
from abreast.trees import (
    BaseMembers,
    Kind,
    PyTree,
    first_difference,
    from_kinds,
    signature,
    static_key,
)

# From the results of the job to a part of the caller's.
_Builder = Callable[[Sequence[jax.Array]], PyTree]


def describe_map(
    call: Call,
    size: int,
    axis_name: Hashable | None,
    members_type: type[BaseMembers],
    on_values: bool = False,
) -> tuple[Job, list[jax.Array], _Builder]:
    """Traces the call for each kind, or with `on_values` runs it for each member.

    Returns:
        The job, its sources, and a function from its results to the caller's, in which returned
        modules are of `members_type`.
    """
    kinds = _ran_members(call, size) if on_values else _traced_kinds(call, size, axis_name)
    assembly = _Assembly(kinds, size, axis_name, members_type)
    build = assembly.builder()
    sizes = [size] if len(kinds) == 1 else [len(kind.members) for kind in kinds]
    works = [
        Work(kind.program, (count,), kind.inputs, reductions, min(kind.members, default=0))
        for kind, count, reductions in zip(kinds, sizes, assembly.reductions, strict=True)
    ]
    return *build_job(works, assembly.results, axis_name), build


def _traced_kinds(call: Call, size: int, axis_name: Hashable | None) -> list[TracedKind]:
    groups = group_members(call.arguments, size)
    axis_env = None if axis_name is None else [(axis_name, size)]
    # A member that has a trace of its own gets the draws that the loop would make for it.
    for_many = call._replace(fn=refusing_draws("The mapped function", call.fn))
    if len(groups) == 1:
        return [trace_kind(call if size == 1 else for_many, groups[0], axis_env)]

    @functools.cache
    def traced(members: tuple[int, ...]) -> TracedKind:
        others = f", the first of {len(members)} of its kind" if len(members) > 1 else ""
        with naming(f"member {members[0]}{others}"):
            return trace_kind(for_many if others else call, members, axis_env)

    kinds = list(map(traced, groups))
    if any(needs_member_order(kind.program) for kind in kinds):
        return list(map(traced, consecutive_runs(groups)))
    return merge_alike(kinds)


def _ran_members(call: Call, size: int) -> list[TracedKind]:
    kinds = []
    for member in range(size):
        with naming(f"member {member}"):
            kinds.append(run_member(call, member))
    unmapped = [i for part in kinds[0].returned if part.axis is None for i in part.values]
    for kind, i in itertools.product(kinds[1:], cast(list[int], unmapped)):
        if i < len(kind.inputs) and _may_be_equal(kinds[0].inputs[i].array, kind.inputs[i].array):
            kind.inputs[i] = kinds[0].inputs[i]
    return merge_alike(kinds)


def _may_be_equal(one: jax.Array, other: jax.Array) -> bool:
    if isinstance(one, jax.core.Tracer):  # as under `grad`
        return signature(one) == signature(other)
    return static_key(one) == static_key(other)


class _Assembly:
    """Checks that the kinds' results fit together, and lists the arrays that the job must give."""

    def __init__(
        self,
        kinds: Sequence[TracedKind],
        size: int,
        axis_name: Hashable,
        members_type: type[BaseMembers],
    ) -> None:
        self.kinds, self.axis_name, self.members_type = kinds, axis_name, members_type
        self.size = size
        self.results: list[Result] = []
        self.reductions: list[list[tuple[Reduction]]] = [
            [("stack",)] * len(kind.program.outvars) for kind in kinds
        ]

    def builder(self) -> _Builder:
        prefix = self.kinds[0].prefix
        parts = [self._part(i) for i in range(prefix.num_leaves)]
        return lambda arrays: prefix.unflatten([part(arrays) for part in parts])

    def _part(self, index: int) -> _Builder:
        parts = [kind.returned[index] for kind in self.kinds]
        first = parts[0]
        for k, part in enumerate(parts):
            if part.structure != first.structure:
                path, expected, found = first_difference(first.structure, part.structure)
                path = first.path + path.removeprefix("the root")
                raise self._disagreement(path, k, found, expected)
        leaves = [
            self._leaf(first.path + path, first.axis, values)
            for path, *values in zip(first.structure.paths, *(p.values for p in parts), strict=True)
        ]
        rebuild = rebuilder(first.structure, first.path, first.axis)
        return lambda arrays: rebuild([leaf(arrays) for leaf in leaves])

    def _leaf(self, path: str, axis: OutAxis, values: Sequence[Any]) -> _Builder:
        accounts = [
            "a module" if isinstance(v, ReturnedModule) else f"shape {self._shape(k, v)}"
            for k, v in enumerate(values)
        ]
        for k, account in enumerate(accounts):
            if account != accounts[0]:
                raise self._disagreement(path, k, account, accounts[0])
        if isinstance(values[0], ReturnedModule):
            return self._modules(values)

        if axis is None:
            self._check_unmapped(path, values[0])
        elif isinstance(axis, int):
            rank = len(self._shape(0, values[0])) + 1
            if axis not in range(-rank, rank):
                raise ValueError(
                    f"`out_axes` puts the members of result{path} on axis {axis}, but with them "
                    f"it has {rank} axes. Give an axis from {-rank} to {rank - 1}."
                )
            axis %= rank
        pieces = []
        for k, output in enumerate(values):
            if not isinstance(axis, int):
                self.reductions[k][output] = ("same" if axis is None else "sum",)
            pieces.append(Piece(k, output, self.kinds[k].members if len(values) > 1 else None))
        position = self._add(Result(tuple(pieces), axis))
        return lambda arrays: arrays[position]

    def _modules(self, modules: Sequence[ReturnedModule]) -> _Builder:
        if is_symbolic(self.size) or not self.size:
            raise ValueError(
                f"A map over {self.size or 'no'} members cannot return modules: Members is never "
                "empty, and has a fixed length."
            )
        seen: dict[str, jax.Array] = {}
        for module in modules:
            for path, array in zip(module.structure.paths, module.shared, strict=True):
                if array is not None and seen.setdefault(path, array) is not array:
                    raise ValueError(
                        f"The returned modules hold different shared arrays at {path}, and Members "
                        "stores one. Return copies of them, such as `jax.tree.map(jnp.copy, ...)`."
                    )
        positions = [
            [None if i is None else self._add(Result((Piece(k, i),))) for i in module.outputs]
            for k, module in enumerate(modules)
        ]

        def build(arrays: Sequence[jax.Array]) -> BaseMembers:
            kinds = []
            for kind, module, places in zip(self.kinds, modules, positions, strict=True):
                pairs = zip(places, module.shared, strict=True)
                leaves = tuple(shared if at is None else arrays[at] for at, shared in pairs)
                is_shared = tuple(at is None for at in places)
                kinds.append(Kind(module.structure, kind.members, leaves, is_shared))
            return from_kinds(self.members_type, kinds)

        return build

    def _add(self, result: Result) -> int:
        self.results.append(result)
        return len(self.results) - 1

    def _shape(self, kind: int, output: int) -> tuple[int, ...]:
        return shape_of(self.kinds[kind].program.outvars[output])

    def _check_unmapped(self, path: str, output: int) -> None:
        kind = self.kinds[0]
        own = own_outputs(kind.program, [item.axis is not None for item in kind.inputs])
        # With a name the members run in one step, where jax.vmap checks, collectives included.
        if len(self.kinds) > 1 or (own[output] and self.axis_name is None):
            raise ValueError(
                f"`out_axes` is None for result{path}, but it can differ between members. "
                'Give an axis, "sum" or "mean".'
            )

    def _disagreement(self, path: str, kind: int, found: str, expected: str) -> ValueError:
        one, other = self.kinds[0].members[0], self.kinds[kind].members[0]
        return ValueError(
            f"Results cannot be stacked: at result{path}, member {other} gives {found} where "
            f"member {one} gives {expected}. Make them agree, or map those members apart."
        )
