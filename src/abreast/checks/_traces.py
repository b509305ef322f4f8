"""One trace of a loss, with what the layers and frameworks in it said of themselves."""

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from abreast.checks._graph import Graph
from abreast.programs import Staged, equations_under, inner_jaxprs, stage
from abreast.trees import (
    STATE_WATCHERS,
    Kind,
    LayerMode,
    ModelCall,
    PyTree,
    is_adapter,
    load_adapters,
    member_types,
    noting_calls,
)

_LIBRARY_FILE = re.compile(r"[/\\](jax[/\\]_src|optax|src[/\\]abreast|site-packages[/\\]abreast)\b")
_attempt = jax.make_user_context(0)  # part of the key of JAX's cached traces
_attempts = itertools.count(1)


class LayerRun(NamedTuple):
    """One run of one of abreast's layers that has a training mode.

    Attributes:
        training: as the loss gave it; None if the loss said nothing.
        weights: the positions, among the member's arrays, of the weights of its part of the model.
            None if those are not the member's.
    """

    purpose: str
    path: str
    training: bool | None
    weights: frozenset[int] | None


@dataclasses.dataclass(frozen=True, eq=False)
class LossTrace:
    """A program from a member's arrays, a batch and more, to the new arrays and then the loss.

    Attributes:
        examples: how many the batch has.
        batch: the positions of its arrays among the inputs.
        collections: for each array that a framework read as state, by position, the Linen
            collection that it is in; None for Haiku's state.
    """

    kind: Kind
    staged: Staged
    examples: int
    batch: frozenset[int]
    layers: list[LayerRun]
    collections: dict[int, str | None]

    @property
    def program(self) -> Jaxpr:
        return self.staged.program

    @functools.cached_property
    def graph(self) -> Graph:
        return Graph(self.program)

    @property
    def outline(self) -> Hashable:
        """Equal for kinds that differ only in sizes and numbers. A zero may switch a term off."""

        def has_zero(eqn: JaxprEqn) -> bool:
            return any(isinstance(x, Literal) and not np.any(x.val) for x in eqn.invars)

        operations = tuple((each.name, has_zero(each.eqn)) for each in self.graph.operations)
        return self.kind.structure.paths, operations


def trace_loss(fn: Callable[..., PyTree], kind: Kind, batch: PyTree, *others: PyTree) -> LossTrace:
    """`fn(arrays, batch, *others)` gives the member's new arrays first, and the loss last."""
    paths, leaves = kind.structure.paths, jax.tree.leaves(batch)
    layers: list[LayerRun] = []
    states: dict[str, str | None] = {}

    def watched(arrays: list[jax.Array], *rest: PyTree) -> PyTree:
        with noting_calls() as calls, contextlib.ExitStack() as stack:
            for watcher in STATE_WATCHERS:
                stack.enter_context(watcher(states))
            result = fn(arrays, *rest)
        layers[:] = [run for call in calls for run in _runs(call, arrays, paths)]
        return result

    load_adapters()
    staged = stage(watched, member_types(kind), batch, *others)
    if _calls_users_jit(staged.program):  # whose body JAX may have had in its cache, and not run
        with _attempt(next(_attempts)):
            stage(watched, member_types(kind), batch, *others)
    collections = {i: states[s] for i, path in enumerate(paths) for s in states if s in path}
    in_batch = frozenset(range(len(paths), len(paths) + len(leaves)))
    return LossTrace(kind, staged, leaves[0].shape[0], in_batch, layers, collections)


def _calls_users_jit(program: Jaxpr) -> bool:
    equations = (eqn for outer in program.eqns for eqn in equations_under(outer))
    calls = (eqn for eqn in equations if eqn.primitive.name in ("jit", "remat2"))
    places = (body.debug_info.func_src_info for eqn in calls for body in inner_jaxprs(eqn))
    return not all(_LIBRARY_FILE.search(place or "") for place in places)


def _runs(call: ModelCall, arrays: Sequence[jax.Array], paths: Sequence[str]) -> Iterator[LayerRun]:
    def positions(name: str) -> list[int]:
        weight = call.weights.get(name)
        if not isinstance(weight, jax.core.Tracer):
            return []
        # The loss may have cast the weights, or passed them through a transform.
        same = [i for i, array in enumerate(arrays) if array is weight]
        return same or [i for i, path in enumerate(paths) if path.endswith(f"[{name!r}]")]

    for layer in call.layers:
        found = list(map(positions, _weights_around(layer, call)))
        weights = frozenset(itertools.chain(*found)) if all(found) else None
        yield LayerRun(layer.purpose, layer.path, call.training, weights)


def _weights_around(layer: LayerMode, call: ModelCall) -> list[str]:
    """The layer's own; or else those of the layer that ran before it, or else after it."""

    def under(path: str) -> list[str]:
        inside = (name for name in call.asked_for if name.startswith(f"{path}/") or not path)
        return [name for name in inside if not is_adapter(name)]

    factors = [f"{layer.path}/lora_{x}".lstrip("/") for x in "ab"]
    if factors[0] in call.asked_for:  # it is an adapter's own dropout
        return factors
    before = reversed(call.asked_for[: layer.weights_before])
    nearest = itertools.chain(before, call.asked_for[layer.weights_before :])
    neighbour = next(itertools.filterfalse(is_adapter, nearest), "")
    return under(layer.path) or under(neighbour.rpartition("/")[0])
