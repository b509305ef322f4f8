"""Running one member at a time on its row of the stacked arrays."""

import dataclasses

import jax
from jax.typing import ArrayLike

from abreast.mapping import Members
from abreast.nn.core import Arrays, Layer, Scope, is_under, join, lift
from abreast.nn.many._members import layer_kinds
from abreast.trees import Kind, NodeRules, PyTree, flatten, from_kinds, register_node


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MemberArrays:
    """The arrays of one member, or those of a kind, stacked."""

    kind: int = dataclasses.field(metadata={"static": True})
    weights: Arrays
    state: Arrays


register_node(MemberArrays, NodeRules())


@dataclasses.dataclass(eq=False)
class MemberRunner:
    """Runs single members under any JAX transform, and writes back what they changed.

    Attributes:
        scope: that of `owner`.
        owner: the layer whose sublayers are the members.
        n: how many members each sublayer stands for; None if each is one.
        state_axes: axes that state has before the member axis.
        read_only: where this is, if members may not write state.
        mesh: where the members' arrays are to be created.
    """

    scope: Scope
    owner: Layer
    n: int | None
    state_axes: tuple[int, ...] = ()
    read_only: str | None = None
    mesh: jax.sharding.Mesh | None = None

    def __post_init__(self) -> None:
        self.kinds = layer_kinds(self.owner, self.n)
        self.paths = [join(self.scope.path, kind.name) for kind in self.kinds]
        self.lifted = lift(self.scope, self._in_scope, read_only=self.read_only)
        weights, state = self.lifted.weights, self.lifted.state
        parts = [(_under(weights, path), _under(state, path)) for path in self.paths]
        self.stacked = [MemberArrays(kind, *arrays) for kind, arrays in enumerate(parts)]
        own = {path for arrays in self.stacked for path in (*arrays.weights, *arrays.state)}
        self.shared_weights = {path: x for path, x in weights.items() if path not in own}
        self.shared_state = {path: x for path, x in state.items() if path not in own}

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
        self, arrays: MemberArrays, index: ArrayLike, x: PyTree, example: ArrayLike | None = None
    ) -> tuple[PyTree, Arrays, Arrays]:
        """The member's output, and the changes to its own state and to shared state.

        `arrays` may hold shared arrays too, in place of the scope's. Each `example` draws afresh.
        """
        key = self.lifted.key if example is None else self.lifted.step_key(example)
        weights, state = self.shared_weights | arrays.weights, self.shared_state | arrays.state
        y, changed = self.lifted(weights, state, key, arrays.kind, index, x)
        own = _under(changed, self.paths[arrays.kind])
        return y, own, {path: value for path, value in changed.items() if path not in own}

    def _in_scope(self, scope: Scope, kind: int, index: ArrayLike, x: PyTree) -> PyTree:
        name, layer, members = self.kinds[kind]
        axes, mesh = self.state_axes, self.mesh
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
