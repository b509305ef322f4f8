"""Making one kind of members that looked different, such as closures, and trace alike."""

from collections.abc import Hashable, Sequence

import jax

from abreast.mapping.describe._builder import Input
from abreast.mapping.describe._kinds import ReturnedModule, TracedKind
from abreast.programs import Fingerprint
from abreast.trees import positions_of_equals, stack_arrays, static_key


def merge_alike(kinds: Sequence[TracedKind]) -> list[TracedKind]:
    """Batches lone members whose traces prove them one function over different arrays."""

    def key(kind: TracedKind) -> Hashable:
        can_merge = len(kinds) > 1 and kind.is_function and len(kind.members) == 1
        has_ref = any(isinstance(item.array, jax.Ref) for item in kind.inputs)
        return _proof(kind) if can_merge and not has_ref else id(kind)

    groups = [[kinds[i] for i in group] for group in positions_of_equals(map(key, kinds))]
    return [alike[0] if len(alike) == 1 else _merged(alike) for alike in groups]


def _proof(kind: TracedKind) -> Hashable:
    def key(value: int | ReturnedModule) -> Hashable:
        if isinstance(value, int):
            return value
        return value.structure, value.outputs, *map(id, value.shared)

    results = tuple((part.structure, *map(key, part.values)) for part in kind.returned)
    return Fingerprint(kind.program), results


def _merged(alike: Sequence[TracedKind]) -> TracedKind:
    columns = zip(*(kind.inputs for kind in alike), strict=True)
    members = tuple(kind.members[0] for kind in alike)
    return alike[0]._replace(members=members, inputs=list(map(_merged_input, columns)))


def _merged_input(column: Sequence[Input]) -> Input:
    first = column[0]
    if all(item.axis is None for item in column):
        if all(item.array is first.array for item in column):
            return first
        key = static_key(first.array)
        if all(static_key(item.array) == key for item in column):
            return first
    elif all(item.array is first.array and item.axis == first.axis for item in column):
        rows = tuple((item.rows or (0,))[0] for item in column)
        return Input(first.array, first.axes, rows)
    return Input(stack_arrays([item.only_row() for item in column]), (0,))
