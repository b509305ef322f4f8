"""What the layers of many members have in common: stacked arrays, and running one member."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
from jax.typing import ArrayLike

from abreast.mapping import Members
from abreast.nn.combinators import Wrapper, as_layer
from abreast.nn.core import Arrays, Layer, Scope, is_under, join, lift
from abreast.support import checked_count
from abreast.trees import (
    Kind,
    NodeRules,
    PyTree,
    flatten,
    from_kinds,
    register_node,
    sort_into_kinds,
)


class Shared(Wrapper):
    """Inside a layer of many members: one copy of `layer`, with one set of draws, for all.

    It crosses the innermost such layer. On an input that all members share, it runs once.
    """

    has_members = True

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return scope.run_shared(self.layer, x)


class LayerKind(NamedTuple):
    """Equal layers, whose arrays are stacked under one name."""

    name: str
    layer: Layer
    members: tuple[int, ...]


def as_members(argument: str, layers: Any, n: int | None) -> Layer | tuple[Layer, ...]:
    """One layer to be copied `n` times, or with no `n`, one layer for each member."""
    if n is not None:
        checked_count("n", n)
        return as_layer(argument, layers)
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"Give `{argument}` as one layer and `n`, or as a list of at least one.")
    members = tuple(as_layer(argument, layer) for layer in layers)
    for i, layer in enumerate(members):
        if (layer.n_in, layer.n_out) != (members[0].n_in, members[0].n_out):
            raise ValueError(
                f"Member {i} has (n_in, n_out) of {layer.n_in, layer.n_out}, but member 0 has "
                f"{members[0].n_in, members[0].n_out}. All must agree."
            )
    return members


def layer_kinds(owner: Layer, n: int | None) -> list[LayerKind]:
    """The kinds among the sublayers of `owner`; with `n`, each sublayer is a kind of n members."""
    children = [(name.removeprefix("layer/"), cast(Layer, x)) for name, x in owner._children]
    if n is not None:
        kinds = [LayerKind(name, layer, tuple(range(n))) for name, layer in children]
    else:
        alike = sort_into_kinds([flatten(_with_its_ties(layer)) for _, layer in children])
        kinds = [LayerKind(*children[kind.members[0]], kind.members) for kind in alike]
    names = ["shared", *(kind.name for kind in kinds)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Members that differ need different names, other than 'shared': {names[1:]}."
        )
    return kinds


def _with_its_ties(layer: Layer) -> tuple[Layer, list[int]]:
    """Equal layers are of one kind only if what they share is the very same object."""
    return layer, [id(held.layer) for held in layer._family if isinstance(held, Shared)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MemberArrays:
    """The arrays of one member, or those of a kind, stacked."""

    kind: int = dataclasses.field(metadata={"static": True})
    weights: Arrays
    state: Arrays


register_node(MemberArrays, NodeRules())


class MemberRunner:
    """Runs single members under any JAX transform, and writes back what they changed.

    Args:
        state_axes: axes that state has before the member axis.
        read_only: where this is, if members may not write state.
        mesh: where the members' arrays are to be created.
    """

    def __init__(
        self,
        scope: Scope,
        kinds: Sequence[LayerKind],
        state_axes: tuple[int, ...] = (),
        read_only: str | None = None,
        mesh: Any = None,
    ) -> None:
        self.kinds, self._state_axes, self._mesh = kinds, state_axes, mesh
        self.paths = [join(scope.path, kind.name) for kind in kinds]
        self.lifted = lift(scope, self._in_scope, read_only=read_only)
        self.stacked = [
            MemberArrays(k, _under(self.lifted.weights, path), _under(self.lifted.state, path))
            for k, path in enumerate(self.paths)
        ]
        own = {path for arrays in self.stacked for path in (*arrays.weights, *arrays.state)}
        self.shared_weights = {p: x for p, x in self.lifted.weights.items() if p not in own}
        self.shared_state = {p: x for p, x in self.lifted.state.items() if p not in own}

    def as_members(self) -> Members:
        kinds = []
        for kind, stacked in zip(self.kinds, self.stacked, strict=True):
            structure, arrays = flatten(stacked)
            for path, array in {**stacked.weights, **stacked.state}.items():
                if array.shape[:1] != (len(kind.members),):
                    raise ValueError(
                        f"{path!r} has shape {array.shape}, but needs {len(kind.members)} members "
                        "on axis 0."
                    )
            kinds.append(Kind(structure, kind.members, tuple(arrays), (False,) * len(arrays)))
        return from_kinds(Members, kinds)

    def run(
        self,
        arrays: MemberArrays,
        index: Any,
        x: PyTree,
        *,
        example: Any = None,
        shared: tuple[Arrays, Arrays] | None = None,
    ) -> tuple[PyTree, Arrays, Arrays]:
        """The member's output, and the changes to its own state and to shared state."""
        weights, state = shared or (self.shared_weights, self.shared_state)
        key = self.lifted.key if example is None else self.lifted.step_key(example)
        weights, state = {**weights, **arrays.weights}, {**state, **arrays.state}
        y, changed = self.lifted(weights, state, key, arrays.kind, index, x)
        own = _under(changed, self.paths[arrays.kind])
        return y, own, {path: value for path, value in changed.items() if path not in own}

    def _in_scope(self, scope: Scope, number: int, index: ArrayLike, x: PyTree) -> PyTree:
        name, layer, members = self.kinds[number]
        axes, mesh = self._state_axes, self._mesh
        return scope.run_member(
            layer, x, name=name, index=index, members=members, state_axes=axes, mesh=mesh
        )


def _under(arrays: Arrays, path: str) -> Arrays:
    return {name: array for name, array in arrays.items() if is_under(name, path)}


def refuse_shared_writes(changed: Arrays, where: str) -> None:
    if changed:
        raise ValueError(
            f"The members of {where} would overwrite each other's changes to the shared state "
            f"{sorted(changed)}. Move that layer outside, or do not share it."
        )
