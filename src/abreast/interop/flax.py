"""Flax NNX modules and Linen variables as members, and `Members` inside NNX modules."""

import contextlib
import contextvars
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
    INFERENCE_MODES,
    LeafKey,
    NodeRules,
    Opened,
    PyTree,
    _Layout,
    is_inexact,
    register_node,
    rules_for,
)

with needs_extra("flax", "Working with Flax"):
    from flax import core, nnx
    from flax.typing import Key

    from abreast.interop._nnx_walks import Inside, path_text

_MARK = "of_members"
# A module's structure is compared, pickled and checkpointed, so `Inside` is kept out of it.
_IS_OPENING = contextvars.ContextVar("is_opening", default=False)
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
        context = contextvars.copy_context()
        context.run(_IS_OPENING.set, True)
        graph, state = context.run(lambda: nnx.split(module))
        flat = dict(nnx.to_flat_state(state))
        keys = []
        for path, variable in flat.items():
            keys.append(LeafKey(path_text(path), is_state=not isinstance(variable, nnx.Param)))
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

    def __init__(self, members: Members, variables: list[PyTree]) -> None:
        self.variables = variables
        self.inside = Inside(members)  # it must outlast a walk, which knows nodes by their id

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
        members._leaves = _InVariables(members, _new_variables(members._leaves, layout))
    children: list[tuple[Key, PyTree]] = []
    children += sorted(zip(_names(layout), members._leaves.variables, strict=True))
    if not _IS_OPENING.get():
        # NNX walks into a static child, but takes no state from it.
        children.append(("inside", nnx.graphlib.StaticElem(members._leaves.inside)))
    return children, layout


def _names(layout: _Layout) -> list[str]:
    """They become part of the paths in saved files, where a bare array has no name."""
    return ["" if key.name == BARE_ARRAY else key.name for key in layout.named_keys]


def _new_variables(leaves: Sequence[jax.Array], layout: _Layout) -> list[PyTree]:
    """With the type and tag that each has in an NNX member. In others, weights are `nnx.Param`."""
    originals: dict[int, PyTree] = {}
    for kind in layout.kinds:
        numbered = kind.structure.arrays_only(kind.leaves)
        for node in jax.tree.leaves(numbered, lambda node: isinstance(node, nnx.Variable)):
            if isinstance(node, nnx.Variable):
                originals |= dict.fromkeys(jax.tree.leaves(node), node)

    def variable(i: int) -> PyTree:
        if i in originals:
            tags = {name: v for name, v in originals[i].get_metadata().items() if name == "tag"}
            return type(originals[i])(leaves[i], **tags, **{_MARK: True})
        trains = is_inexact(leaves[i]) and not layout.keys[i].is_state
        return (nnx.Param if trains else nnx.Variable)(leaves[i], **{_MARK: True})

    # A variable belongs to the trace that made it, and a jit may only have closed over these.
    is_in_jit = isinstance(jax.device_put(0), jax.core.Tracer)
    is_from_outside = is_in_jit and not any(isinstance(x, jax.core.Tracer) for x in leaves)
    with jax.core.eval_context() if is_from_outside else contextlib.nullcontext():
        return list(map(variable, range(len(leaves))))


def _members_of(variables: Sequence[tuple[Key, PyTree]], layout: _Layout) -> Members:
    members, by_name = Members.tree_unflatten(layout, ()), dict(variables)
    members._leaves = _InVariables(members, [by_name[name] for name in _names(layout)])
    return members


def _for_inference(module: nnx.Module) -> nnx.Module:
    copy = nnx.clone(module)
    copy.eval()  # type: ignore[no-untyped-call]
    return copy


INFERENCE_MODES[nnx.Module] = _for_inference
nnx.graphlib.register_pytree_node_type(Members, _variables_of, _members_of)
nnx.register_data_type(Members)
register_node(nnx.RngCount, NodeRules(is_module=False, counts_draws=True))
register_node(nnx.Pytree, NodeRules(open=_Graph.of))
register_node(_Graph, NodeRules(is_state=operator.attrgetter("is_state")))
register_node(core.FrozenDict, rules_for(dict))
