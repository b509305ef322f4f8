"""What the layers of many members have in common: stacked arrays, and running one member."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from abreast.mapping import Members
from abreast.nn.combinators import Wrapper, as_layer
from abreast.nn.core import Arrays, Layer, Level, MemberTrace, Paths, Scope, is_under, join, lift
from abreast.support import checked_count
from abreast.trees import Kind, NodeRules, PyTree, flatten, from_kinds, register_node


class Shared(Wrapper):
    """Inside a layer of many members: one copy of `layer`, with one set of draws, for all.

    It crosses the innermost such layer. On an input that all members share, it runs once.
    """

    _has_members = True

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        if not scope._levels:
            path = scope._paths.place(self.layer, join(scope._path, "layer"))
            return scope._run_at(self.layer, path, x, scope._paths, ())
        level = scope._levels[-1]
        inside = scope._path[len(level.path) :].lstrip("/")
        path = level.outer_paths.place(self.layer, join(level.path, f"shared/{inside}"))
        scope._call.oldest_inline = -1  # a tie to the outside, which an equal layer may not have
        return scope._run_at(self.layer, path, x, level.outer_paths, scope._levels[:-1])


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
    groups: dict[Hashable, tuple[str, Any, list[int]]] = {}
    for i, (name, layer) in enumerate(owner._children):
        shared = (id(held.layer) for held in layer._family if isinstance(held, Shared))
        key = i if n is not None else (layer, *shared)
        groups.setdefault(key, (name.removeprefix("layer/"), layer, []))[2].append(i)
    kinds = [
        LayerKind(name, layer, tuple(members if n is None else range(n)))
        for name, layer, members in groups.values()
    ]
    names = ["shared", *(kind.name for kind in kinds)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Members that differ need different names, other than 'shared': {names[1:]}."
        )
    return kinds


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
        self.paths = [join(scope._path, kind.name) for kind in kinds]
        self.lifted = lift(scope, self._in_scope, read_only=read_only)
        self.lifted._pin_start()  # so that draws do not depend on the order in which kinds run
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

    def _in_scope(self, scope: Scope, number: int, index: Any, x: PyTree) -> PyTree:
        kind, path, call = self.kinds[number], self.paths[number], scope._call
        axis = (len(kind.members),)
        axes: Any = {"weights": axis, "state": self._state_axes + axis}
        levels = (*scope._levels, Level(index, axes, scope._path, scope._paths, self._mesh))
        paths, first = Paths(), len(call.requests)
        y = scope._run_at(kind.layer, paths.place(kind.layer, path), x, paths, levels)
        if call.member_traces is not None and not scope._levels:
            call.oldest_inline = -1  # so that an equal layer elsewhere is traced, and noted, too
            shapes = jax.eval_shape(lambda: x)
            trace = MemberTrace(
                scope._path, path, kind.layer, kind.members, shapes, call.requests[first:]
            )
            call.member_traces.append(trace)
        return y


def _under(arrays: Arrays, path: str) -> Arrays:
    return {name: array for name, array in arrays.items() if is_under(name, path)}


def refuse_shared_writes(changed: Arrays, where: str) -> None:
    if changed:
        raise ValueError(
            f"The members of {where} would overwrite each other's changes to the shared state "
            f"{sorted(changed)}. Move that layer outside, or do not share it."
        )
