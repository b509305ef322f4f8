"""The arguments of a map: which have members, and what one member sees of each."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from abreast.mapping.describe._builder import Input
from abreast.mapping.describe._lost_changes import try_flatten
from abreast.mapping.describe._unusual_arguments import (
    has_vmap_rule,
    is_mapped_specially,
    sliced_by_its_rule,
)
from abreast.support import check_integers_fit, is_symbolic
from abreast.trees import (
    BaseMembers,
    Identity,
    Kind,
    PyTree,
    Structure,
    describe,
    flatten,
    is_array,
    is_number,
    kinds_of,
    node_types,
    positions_of_equals,
    sort_into_kinds,
)


class View(NamedTuple):
    """A column as like members see it: its inputs, and how one row of each makes a value."""

    inputs: list[Input]
    build: Callable[[Sequence[jax.Array]], PyTree]


class ArrayColumn:
    labels: np.ndarray | None = None

    def __init__(self, name: str, array: jax.Array, axis: int) -> None:
        check_integers_fit(name, array)
        self.name, self.array, self.axis = name, array, axis % array.ndim
        self.size: int = array.shape[axis]

    def view(self, members: tuple[int, ...]) -> View:
        rows = None if is_symbolic(self.size) or len(members) == self.size else members
        return View([Input(self.array, (self.axis,), rows)], lambda row: row[0])


class RefColumn(ArrayColumn):
    """Each member gets a new Ref with its row. `latest` is that of the member being traced."""

    def __init__(self, name: str, ref: jax.Ref, axis: int) -> None:
        super().__init__(name, ref[...], axis)
        self.ref = self.latest = ref

    def view(self, members: tuple[int, ...]) -> View:
        def build(row: Sequence[jax.Array]) -> jax.Ref:
            self.latest = jax.new_ref(row[0])
            return self.latest

        return super().view(members)._replace(build=build)


class KindsColumn:
    def __init__(self, name: str, kinds: Sequence[Kind]) -> None:
        self.name, self.kinds = name, kinds
        self.size = sum(len(kind.members) for kind in kinds)
        self.labels: np.ndarray | None = np.zeros(self.size, int) if len(kinds) > 1 else None
        if self.labels is not None:
            for label, kind in enumerate(kinds):
                self.labels[list(kind.members)] = label

    def view(self, members: tuple[int, ...]) -> View:
        kind = self.kinds[0 if self.labels is None else self.labels[members[0]]]
        is_whole = len(members) == len(kind.members)
        rows = None if is_whole else tuple(np.searchsorted(kind.members, members).tolist())
        inputs = [
            Input(array, (0,), rows) if stacked else Input(array)
            for array, stacked in zip(kind.arrays, kind.stacked, strict=True)
            if array is not None
        ]

        def build(row: Sequence[jax.Array]) -> PyTree:
            given = iter(row)
            member = kind.structure.build([a if a is None else next(given) for a in kind.arrays])
            return member.value if isinstance(member, Identity) else member

        return View(inputs, build)


# A mapped value. Its `labels` give the kind of each member, or are None if there is one kind.
Column = ArrayColumn | KindsColumn


class Argument(NamedTuple):
    """Part of a call: its mapped values, and how one member's share of each makes the part.

    Attributes:
        integers: the 64-bit NumPy integers that all members get as they are, by name.
    """

    name: str
    columns: list[Column]
    build: Callable[[Sequence[PyTree]], PyTree]
    integers: Sequence[tuple[str, np.ndarray]] = ()


def _is_sequence_of_members(value: object) -> bool:
    is_object_array = isinstance(value, np.ndarray) and value.dtype == object
    return is_object_array or isinstance(value, BaseMembers)


def unmapped_argument(name: str, value: PyTree) -> Argument:
    """Every member gets `value`, in fresh containers, so no trace writes into the caller's."""
    if (flat := try_flatten(value)) is None:
        return Argument(name, [], lambda _: value)
    structure, arrays = flat
    integers = [
        (name + structure.paths[i], np.asarray(x))
        for i, x in enumerate(arrays)
        if _is_64_bit_int(x)
    ]
    return Argument(name, [], lambda _: structure.build(arrays), integers)


def _is_64_bit_int(array: object) -> bool:
    is_numpys = isinstance(array, np.ndarray | np.generic)
    return is_numpys and np.asarray(array).dtype in (np.int64, np.uint64)


def sequence_argument(name: str, sequence: object) -> Argument:
    return Argument(name, [_sequence_column(name, sequence)], lambda values: values[0])


def _sequence_column(name: str, sequence: Any) -> Column:
    """A list, tuple, object array, `Members` or array, with one member at each position."""
    if isinstance(sequence, BaseMembers):
        kinds = kinds_of(sequence)
        for kind in kinds:  # a tree map may have put NumPy's arrays there
            for path, array in zip(kind.structure.paths, kind.arrays, strict=True):
                check_integers_fit(name + path, array)
        return KindsColumn(name, kinds)
    if has_vmap_rule(sequence):
        return _column_by_rule(name, sequence, 0)
    if isinstance(sequence, jax.Ref) and sequence.ndim:
        return RefColumn(name, sequence, 0)
    if is_array(sequence) and sequence.ndim:
        return ArrayColumn(name, sequence, 0)
    is_listed = isinstance(sequence, Sequence) and not isinstance(sequence, str | bytes)
    if not is_listed and not (isinstance(sequence, np.ndarray) and sequence.ndim):
        raise TypeError(
            f"{name} must be a sequence of members (a list, a tuple, a Members, an object array "
            f"or an array with a first axis), but is {describe(sequence)}. To give every member "
            "the same value, close over it; to map over the arrays in a pytree, use ab.vmap."
        )
    if not len(sequence):
        raise ValueError(
            f"{name} has no members, so the shape of the result is unknown. Give at least one, "
            "or an array whose first axis has length 0."
        )
    return KindsColumn(name, sort_into_kinds([_flatten_item(item) for item in sequence]))


def _column_by_rule(name: str, value: PyTree, axis: int) -> Column:
    structure, arrays = sliced_by_its_rule(name, value, axis)
    members = tuple(range(len(arrays[0])))
    return KindsColumn(name, [Kind(structure, members, tuple(arrays), (False,) * len(arrays))])


def _flatten_item(item: PyTree) -> tuple[Structure, list[jax.Array]]:
    """Numbers in plain containers count as arrays. Flags, and numbers in modules, stay static."""
    if callable(item) and not jax.tree_util.is_tree_node(type(item)):
        item = Identity(item)  # functions are batched only once their traces prove them alike
    structure, arrays = flatten(item)
    if not any(map(is_number, structure.statics)):
        return structure, arrays
    is_plain = map(_are_plain, node_types(structure.treedef))
    numbers = int, float, complex
    return flatten(item, lambda leaf: (next(is_plain) and type(leaf) in numbers) or is_array(leaf))


def _are_plain(containers: Sequence[type]) -> bool:
    return all(issubclass(cls, dict | list | tuple) for cls in containers)


def axis_argument(name: str, tree: PyTree, axis: int | None) -> Argument:
    """Maps every array in `tree` over `axis`, and every `Members` member by member."""
    if axis is None:
        return unmapped_argument(name, tree)

    def is_column(node: object) -> bool:
        return is_array(node) or _is_sequence_of_members(node) or is_mapped_specially(node)

    structure, leaves = flatten(tree, is_column, is_leaf=is_column)
    if any(map(is_number, structure.statics)):
        nodes = node_types(structure.treedef)
        for keys, leaf, above in zip(structure.key_paths, structure.statics, nodes, strict=True):
            if is_number(leaf) and _are_plain(above):
                raise ValueError(_no_such_axis(name + jax.tree_util.keystr(keys), leaf, axis))

    columns: list[Column] = []
    for path, leaf in zip(structure.paths, leaves, strict=True):
        if _is_sequence_of_members(leaf):
            if isinstance(leaf, np.ndarray) and axis in range(-leaf.ndim, leaf.ndim):
                leaf = np.moveaxis(leaf, axis, 0)
            elif axis != 0:
                raise ValueError(
                    f"{name}{path} has its members on axis 0, but `in_axes` gives {axis}. "
                    "Use 0, or None to pass it whole."
                )
            columns.append(_sequence_column(name + path, leaf))
        elif has_vmap_rule(leaf):
            columns.append(_column_by_rule(name + path, leaf, axis))
        elif axis in range(-leaf.ndim, leaf.ndim):
            column_type = RefColumn if isinstance(leaf, jax.Ref) else ArrayColumn
            columns.append(column_type(name + path, leaf, axis))
        else:
            raise ValueError(_no_such_axis(name + path, leaf, axis))
    return Argument(name, columns, structure.build)


def _no_such_axis(name: str, leaf: object, axis: int) -> str:
    return (
        f"`in_axes` maps {name} over axis {axis}, but it is {describe(leaf)}, which has no such "
        "axis. Give it None in `in_axes`; or, to map over the items of a list, use ab.map."
    )


def common_size(arguments: Sequence[Argument], axis_size: int | None, hint: str = "") -> int:
    sizes = [(column.name, column.size) for argument in arguments for column in argument.columns]
    if axis_size is not None:
        sizes.insert(0, ("`axis_size`", axis_size))
    if not sizes:
        raise ValueError(
            "No argument is mapped, so the number of members is unknown. Map at least one "
            f"array, or give `axis_size`.{hint}"
        )
    first, size = sizes[0]
    for name, other in sizes:
        if other != size:
            raise ValueError(
                f"{first} has {size} members but {name} has {other}; every mapped argument "
                f"needs the same number.{hint}"
            )
    return size


def group_members(arguments: Sequence[Argument], size: int) -> list[tuple[int, ...]]:
    """The members that are of one kind in every column, in order of first appearance."""
    if is_symbolic(size):
        return [(0,)]  # which stands for them all
    labels = [c.labels.tolist() for a in arguments for c in a.columns if c.labels is not None]
    return positions_of_equals(zip(*labels, strict=True)) if labels else [tuple(range(size))]


def consecutive_runs(groups: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """The groups, cut wherever another's member comes between, and in member order."""
    labels = {member: label for label, group in enumerate(groups) for member in group}
    return [tuple(run) for _, run in itertools.groupby(sorted(labels), labels.get)]


def split_by_prefix(
    argument: str, prefix: PyTree, tree: PyTree
) -> tuple[PyTreeDef, list[tuple[tuple[Hashable, ...], Any]], list[PyTree]]:
    """The structure of `prefix`, its `(path, entry)` pairs, and the subtree under each."""
    treedef: PyTreeDef
    entries, treedef = jax.tree.flatten_with_path(prefix, is_leaf=lambda entry: entry is None)
    try:
        return treedef, entries, treedef.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{argument}` must be a pytree prefix of {jax.tree.structure(tree)}, but is "
            f"{prefix!r}. Give one entry for all, or one for each part."
        ) from error
