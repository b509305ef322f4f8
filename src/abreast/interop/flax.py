"""Flax NNX modules and Linen variables as members. Loaded when one is first seen."""

import dataclasses
import itertools
import operator
from typing import Any

import jax
from jax.tree_util import GetAttrKey, SequenceKey

from abreast.support import needs_extra
from abreast.trees import COLLECTIONS, LeafKey, NodeRules, Opened, register_node

with needs_extra("flax", "Working with Flax"):
    from flax import core, nnx


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Graph(Opened):
    """An NNX module with each variable once. Its own flattening would repeat a tied one."""

    graph: Any
    paths: tuple[Any, ...]
    keys: tuple[LeafKey, ...]
    variables: tuple[Any, ...]

    @classmethod
    def of(cls, module: Any) -> "_Graph":
        graph, state = nnx.split(module)
        flat = dict(nnx.to_flat_state(state))
        keys = (
            LeafKey(
                "".join(f".{part}" if isinstance(part, str) else f"[{part}]" for part in path),
                is_state=not isinstance(variable, nnx.Param),
            )
            for path, variable in flat.items()
        )
        return cls(graph, tuple(flat), tuple(keys), tuple(flat.values()))

    def close(self) -> Any:
        state = nnx.from_flat_state(dict(zip(self.paths, self.variables, strict=True)))
        return nnx.merge(self.graph, state)

    def nested(self) -> Any:
        return _nested(list(zip(self.paths, self.variables, strict=True)))

    def mutable_parts(self) -> list[object]:
        return [variable for variable in self.variables if isinstance(variable, nnx.Variable)]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return zip(self.keys, self.variables, strict=True), (self.graph, self.paths, self.keys)

    @classmethod
    def tree_unflatten(cls, static: Any, variables: Any) -> "_Graph":
        graph, paths, keys = static
        return cls(graph, paths, keys, tuple(variables))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class _Branch:
    """The variables under one submodule, keyed as the module itself keys them."""

    names: tuple[str | int, ...]
    children: tuple[Any, ...]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        keys = (
            GetAttrKey(name) if isinstance(name, str) else SequenceKey(name) for name in self.names
        )
        return zip(keys, self.children, strict=True), self.names

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "_Branch":
        return cls(names, tuple(children))


def _nested(variables: list[tuple[Any, Any]]) -> Any:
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
register_node(core.FrozenDict, COLLECTIONS)
