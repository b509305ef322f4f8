"""What `fit` and `iterate` tell a checkpoint about their run."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from abreast.training.checkpoint._probes import Probe
from abreast.training.checkpoint._schedules import Schedule
from abreast.training.checkpoint._streams import WatchedStream
from abreast.training.run import Trainer
from abreast.training.state import MASTER, STEP, Named
from abreast.training.trace import Group, Job
from abreast.trees import PyTree

# A JSON object.
Record = dict[str, Any]
_LABELS = {
    "call": "the function called",
    "entries": "`configs`",
    "members": "the number of members",
    "shapes": "the shapes of the members or of their optimizer",
    "weights": "the initial weights",
    "history": "the names in the history",
    "data_shapes": "the shapes of `data`",
    "validation_shapes": "the shapes of `validation`",
    "weight_decay": "weight decay",
}


@dataclasses.dataclass(frozen=True)
class Description:
    """All that makes a run this run.

    Attributes:
        settings: plain values, which are compared exactly.
        arrays: the data that is held as arrays, by argument.
        functions: each with its probes, by kind. A kind may rely on an earlier one's.
        metrics: their values before any training.
        in_format_1: makes the identity of that format, if it could have held this run.
        streams: the data that is read in batches, by argument.
        schedules: for some of the kinds in `functions["optimizer"]`, its updates over the run.
        repeats: says whether `step` leads a member of a kind to the state that was restored.
    """

    trainer: Trainer
    call: str
    settings: Mapping[str, object]
    arrays: Mapping[str, PyTree]
    functions: Mapping[str, Mapping[int, Probe]]
    metrics: Mapping[str, list[float]] = dataclasses.field(default_factory=dict)
    in_format_1: Callable[[], Record] | None = None
    streams: Mapping[str, WatchedStream] = dataclasses.field(default_factory=dict)
    schedules: Mapping[int, Schedule] = dataclasses.field(default_factory=dict)
    repeats: Callable[[Trainer, int], bool] | None = None


class Doubt(NamedTuple):
    """A function whose program has changed for one kind, although its probe gives the same.

    Attributes:
        is_reworded: whether its numbers and branches are still the same.
    """

    name: str
    kind: int
    is_reworded: bool


class Comparison(NamedTuple):
    """How a run compares with the one in a manifest.

    Attributes:
        changes: the labels of what differs.
        doubts: what only the saved steps can settle.
        is_here: whether the backend and the version of JAX are the same.
        is_outdated: whether the manifest should be written anew, if the run resumes.
    """

    changes: list[str]
    doubts: tuple[Doubt, ...] = ()
    is_here: bool = False
    is_outdated: bool = True


def label(name: str) -> str:
    return _LABELS.get(name, f"`{name}`")


def optimizer_types(job: Job, group: Group) -> Named:
    """Those of optax's state for the weights in their own types, by which a manifest knows it."""
    state, (_, hyper) = group.types[0], job.argument_types()
    if group.optimizer is None or not any(name.startswith(MASTER) for name in state.optimizer):
        return {name: like for name, like in state.optimizer.items() if name != STEP}
    narrow = jax.eval_shape(group.optimizer.start, group.roles.to_optax(state.arrays), hyper)
    return dict(zip(*map(jax.tree.leaves, (group.optax_state(), narrow)), strict=True))
