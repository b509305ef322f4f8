"""Flax NNX modules and Linen variables as members. Loaded when one is first seen."""

import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterable
from typing import Self

import jax
from jax.tree_util import GetAttrKey, SequenceKey

from abreast.support import needs_extra
from abreast.trees import LeafKey, NodeRules, Opened, PyTree, register_node, rules_for

with needs_extra("flax", "Working with Flax"):
    from flax import core, nnx
    from flax.typing import Key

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


register_node(nnx.Pytree, NodeRules(open=_Graph.of))
register_node(_Graph, NodeRules(is_state=operator.attrgetter("is_state")))
register_node(core.FrozenDict, rules_for(dict))
