"""Flax NNX modules and Linen variables as members. Loaded when one is first seen."""

import dataclasses
import operator
from typing import Any

import jax

from abreast._extras import needs_extra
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

    def mutable_parts(self) -> list[object]:
        return [variable for variable in self.variables if isinstance(variable, nnx.Variable)]

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return zip(self.keys, self.variables, strict=True), (self.graph, self.paths, self.keys)

    @classmethod
    def tree_unflatten(cls, static: Any, variables: Any) -> "_Graph":
        graph, paths, keys = static
        return cls(graph, paths, keys, tuple(variables))


register_node(nnx.Pytree, NodeRules(open=_Graph.of))
register_node(_Graph, NodeRules(is_state=operator.attrgetter("is_state")))
register_node(core.FrozenDict, COLLECTIONS)
