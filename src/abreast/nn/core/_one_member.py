"""Taking one member out of a layer of many."""

import operator
from collections.abc import Mapping
from typing import cast

from abreast.nn.core._context import MemberTrace
from abreast.nn.core._declaring import declare
from abreast.nn.core._frames import Arrays, Collection
from abreast.nn.core._paths import is_under
from abreast.nn.core._runnable import Runnable
from abreast.trees import PyTree


def take_member(
    layer: Runnable, held: Mapping[Collection, Arrays], x: PyTree, index: int, path: str | None
) -> tuple[Runnable, Arrays, Arrays, PyTree]:
    """The member's layer, weights, state and input signature."""
    traces: list[MemberTrace] = []
    declare(layer, x, training=True, member_traces=traces)
    owners = sorted({trace.owner for trace in traces})
    if path is None and len(owners) == 1:
        path = owners[0]
    if path not in owners:
        raise ValueError(
            f"`path` must name a layer of many members, one of {owners}, not {path!r}."
        )
    traces = [trace for trace in traces if trace.owner == path]
    count = 1 + max(max(trace.members) for trace in traces)
    if not -count <= operator.index(index) < count:
        raise IndexError(f"`index` {index} is out of range for {count} members.")
    found = {trace.path: trace for trace in traces if index % count in trace.members}
    if len(found) > 1:
        raise ValueError(f"The blocks of {path!r} have several parts, so none is a model alone.")
    (trace,) = found.values()

    # Traced alone, the layer asks for the same arrays in the same order, under its own paths.
    alone = declare(trace.layer, trace.inputs, training=True)
    arrays: dict[str, Arrays] = {"weights": {}, "state": {}}
    sources: dict[tuple[Collection, str], str] = {}
    for ours, theirs in zip(alone.asked, trace.requests, strict=True):
        if sources.setdefault((ours.collection, ours.path), theirs.path) != theirs.path:
            raise ValueError(
                f"{ours.path!r} is both shared and the member's own, so it cannot part."
            )
        array = held[theirs.collection][theirs.path]
        if is_under(theirs.path, trace.path):
            examples = (0,) * (len(theirs.stack) - len(ours.stack) - 1)
            array = array[(*examples, trace.members.index(index % count))]
        arrays[ours.collection][ours.path] = array
    return cast(Runnable, trace.layer), arrays["weights"], arrays["state"], alone.input_signature
