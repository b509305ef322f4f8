"""Many members side by side. Each has its own weights, state and draws."""

import dataclasses

import jax
import numpy as np

from abreast.mapping import Strategy, checked_options, vmap
from abreast.nn.combinators import LayerLike
from abreast.nn.core import Layer, Scope
from abreast.nn.many._members import as_members
from abreast.nn.many._runner import MemberArrays, MemberRunner, refuse_shared_writes
from abreast.trees import PyTree, kinds_of


class Ensemble(Layer):
    """An ensemble of `n` copies of a layer, or of a list of layers, with stacked outputs.

    Args:
        layer: one layer; or with no `n`, a list with one layer for each member.
        n: the number of copies.
        in_axis: the axis of the input that gives each member its own, or one entry for each
            input. With None, all get the same.
        chunk: the most members to batch in one step, as for `ab.map`.
        memory: a budget for scratch, in place of `chunk`, as for `ab.map`.
        strategy: how the members run, as for `ab.map`.
        mesh: the devices over which the members and their arrays are spread.

    Input:
        As for one member, with an axis of members wherever `in_axis` names one.

    Output:
        As for one member, with every array of shape `(members, ...)`.

    Weights:
        Those of `layer`, each of shape `(n, ...)`, under its name or else `layer`. In a list, equal
        layers are one kind, and are stacked under the name or else the index of the first.

    State:
        Stacked as the weights are.

    >>> from abreast import nn
    >>> model = Ensemble(nn.Dense(2), n=3).init(np.ones((8, 5), np.float32))
    >>> model.weights["layer/w"].shape, model(np.ones((8, 5), np.float32)).shape
    ((3, 5, 2), (3, 8, 2))
    """

    has_members = True

    layer: LayerLike
    n: int | None = None
    in_axis: PyTree = None
    _: dataclasses.KW_ONLY
    chunk: int | None = None
    memory: int | float | str | None = None
    strategy: Strategy = "auto"
    mesh: jax.sharding.Mesh | None = None

    def __post_init__(self) -> None:
        checked_options(self.chunk, self.memory, self.strategy, self.mesh)
        self.layer = as_members("layer", self.layer, self.n)
        first = self.layer[0] if isinstance(self.layer, tuple) else self.layer
        self.n_in, self.n_out = first.n_in, first.n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        runner = MemberRunner(scope, self, self.n, mesh=self.mesh)

        def member(arrays: MemberArrays, index: jax.Array, x: PyTree) -> PyTree:
            y, own, shared = runner.run(arrays, index, x)
            if len(runner.kinds) > 1:
                refuse_shared_writes(shared, "an Ensemble of several kinds")
            return {"output": y, "own": MemberArrays(arrays.kind, {}, own), "shared state": shared}

        planning = () if scope.shapes_only else ("chunk", "memory", "strategy", "mesh")
        options = {name: getattr(self, name) for name in planning}
        out_axes = {"output": 0, "own": 0, "shared state": None}
        mapped = vmap(member, (0, 0, self.in_axis), out_axes, **options)
        members = runner.as_members()
        result = mapped(members, np.arange(len(members), dtype=np.uint32), x)
        for kind in kinds_of(result["own"]):
            runner.lifted.commit(kind.structure.build(kind.arrays).state)
        runner.lifted.commit(result["shared state"])
        return result["output"]
