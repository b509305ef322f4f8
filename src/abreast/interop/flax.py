"""Flax NNX modules and Linen variables as members, and `Members` inside NNX modules."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import jax
from jax.tree_util import GetAttrKey, SequenceKey

from abreast.mapping import Members
from abreast.support import needs_extra
from abreast.trees import (
    BARE_ARRAY,
    LeafKey,
    NodeRules,
    Opened,
    PyTree,
    _Layout,
    is_inexact,
    node_types,
    register_node,
    rules_for,
)

with needs_extra("flax", "Working with Flax"):
    from flax import core, nnx
    from flax.typing import Key

_MARK = "of_members"
_Path = tuple[Key, ...]
_Static = tuple[nnx.GraphDef[object], tuple[_Path, ...], tuple[LeafKey, ...]]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Graph(Opened):
    """An NNX module with each variable once. Its own flattening would repeat a tied one."""

    graph: nnx.GraphDef[object]
    paths: tuple[_Path, ...]
    keys: tuple[LeafKey, ...]
    variables: tuple[PyTree, ...]

    @classmethod
    def of(cls, module: object) -> Self:
        graph, state = nnx.split(module)
        flat = dict(nnx.to_flat_state(state))
        keys = []
        for path, variable in flat.items():
            text = "".join(f".{part}" if isinstance(part, str) else f"[{part}]" for part in path)
            keys.append(LeafKey(text, is_state=not isinstance(variable, nnx.Param)))
            if _holds_members(variable):  # files name that array without the variable's `.value`
                flat[path] = variable.get_raw_value()
        return cls(graph, tuple(flat), tuple(keys), tuple(flat.values()))

    def close(self) -> PyTree:
        state = nnx.from_flat_state(dict(zip(self.paths, self.variables, strict=True)))
        return nnx.merge(self.graph, state)

    def nested(self) -> PyTree:
        return _nested(list(zip(self.paths, self.variables, strict=True)))

    def mutable_parts(self) -> list[object]:
        return [variable for variable in self.variables if isinstance(variable, nnx.Variable)]

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[LeafKey, PyTree]], _Static]:
        return zip(self.keys, self.variables, strict=True), (self.graph, self.paths, self.keys)

    @classmethod
    def tree_unflatten(cls, static: _Static, variables: Iterable[PyTree]) -> Self:
        return cls(*static, tuple(variables))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Branch:
    """The variables under one submodule, keyed as the module itself keys them."""

    names: _Path
    children: tuple[PyTree, ...]

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Hashable, PyTree]], _Path]:
        keys = (GetAttrKey(n) if isinstance(n, str) else SequenceKey(n) for n in self.names)
        return zip(keys, self.children, strict=True), self.names

    @classmethod
    def tree_unflatten(cls, names: _Path, children: Iterable[PyTree]) -> Self:
        return cls(names, tuple(children))


def _nested(variables: list[tuple[_Path, PyTree]]) -> PyTree:
    """From pairs of a path and a variable, in which paths with one beginning are together."""
    if variables and not variables[0][0]:
        return variables[0][1]
    children = {
        name: _nested([(path[1:], variable) for path, variable in group])
        for name, group in itertools.groupby(variables, lambda pair: pair[0][0])
    }
    return _Branch(tuple(children), tuple(children.values()))


class _InVariables(Sequence[jax.Array]):
    """The leaves of a `Members`, in variables that NNX can filter, and update in place."""

    def __init__(self, variables: list[PyTree]) -> None:
        self.variables = variables

    def __len__(self) -> int:
        return len(self.variables)

    def __getitem__(self, index: Any) -> Any:
        variable = self.variables[index]
        return variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable


def _holds_members(variable: object) -> bool:
    return isinstance(variable, nnx.Variable) and _MARK in variable.get_metadata()


def _variables_of(members: Members) -> tuple[list[tuple[Key, PyTree]], _Layout]:
    layout = members._layout
    if not isinstance(members._leaves, _InVariables):
        types: dict[int, type | None] = {}
        for kind in layout.kinds:
            above = list(node_types(kind.structure.treedef))
            for i, slot in zip(kind.leaves, kind.structure.slots, strict=True):
                types[i] = next((cls for cls in above[slot] if issubclass(cls, nnx.Variable)), None)
        leaves = enumerate(zip(members._leaves, layout.keys, strict=True))
        members._leaves = _InVariables([_variable(x, key, types[i]) for i, (x, key) in leaves])
    return sorted(zip(_names(layout), members._leaves.variables, strict=True)), layout


def _names(layout: _Layout) -> list[str]:
    """They become part of the paths in saved files, where a bare array has no name."""
    return ["" if key.name == BARE_ARRAY else key.name for key in layout.named_keys]


def _variable(leaf: jax.Array, key: LeafKey, cls: type | None) -> PyTree:
    """Of the type that it has in an NNX member. In any other member, weights are `nnx.Param`."""
    cls = cls or (nnx.Param if is_inexact(leaf) and not key.is_state else nnx.Variable)
    # NNX lets a variable change only in the trace that made it.
    with contextlib.nullcontext() if isinstance(leaf, jax.core.Tracer) else jax.core.eval_context():
        return cls(leaf, **{_MARK: True})


def _members_of(variables: Sequence[tuple[Key, PyTree]], layout: _Layout) -> Members:
    members, by_name = Members.tree_unflatten(layout, ()), dict(variables)
    members._leaves = _InVariables([by_name[name] for name in _names(layout)])
    return members


nnx.graphlib.register_pytree_node_type(Members, _variables_of, _members_of)
nnx.register_data_type(Members)
register_node(nnx.RngCount, NodeRules(is_module=False, counts_draws=True))
register_node(nnx.Pytree, NodeRules(open=_Graph.of))
register_node(_Graph, NodeRules(is_state=operator.attrgetter("is_state")))
register_node(core.FrozenDict, rules_for(dict))
