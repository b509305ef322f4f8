"""What tracing gives: the members in groups, each with its programs."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import Members, Options, tracing_for
from abreast.programs import Staged, stage
from abreast.programs.passes import fold_in_each
from abreast.training.data import Dataset, RowTable
from abreast.training.state import Averages, Constants, Goal, Named, Placement, State, stored
from abreast.training.trace._evaluation import Metric, Predict
from abreast.training.trace._loss import Loss
from abreast.training.trace._optimizer import Optimizer
from abreast.training.trace._roles import Roles
from abreast.trees import (
    PyTree,
    as_key,
    as_weak,
    from_host,
    is_array,
    is_key,
    member_devices,
    take_rows,
    to_host,
    type_of_a_row,
    whole_type,
)

# A seed, a key, or one key a member.
Seeds = int | jax.Array | Sequence[jax.Array]


class Batches(NamedTuple):
    """How a pass over a member's examples is cut.

    Attributes:
        examples: how many it trains on. A batch of a stream counts as a whole pass.
        size: those in a full batch.
        steps: the batches in a pass.
        last: the examples in the last of those.
    """

    examples: int
    size: int
    steps: int
    last: int

    @classmethod
    def of(cls, examples: int, size: int | None = None, drop_last: bool = False) -> "Batches":
        size = min(size or examples, examples)
        full, rest = divmod(examples, size)
        has_short = rest > 0 and not drop_last
        return cls(examples, size, full + has_short, rest if has_short else size)


class Program(NamedTuple):
    """One function of one member, traced.

    Attributes:
        variants: its trace for a full batch, and then any other for a short last one.
        runs: how often each of those runs in an epoch, or for `iterate` in a step.
        is_differentiated: whether its gradient is taken.
    """

    variants: tuple[Staged, ...]
    runs: tuple[float, ...] = (1,)
    is_differentiated: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    """The members of one kind that have the same functions and batches, and so the same programs.

    Attributes:
        arrays: those that change, as the members begin, with a row for each.
        constants: likewise.
        types: of one member.
        programs: for `fit`, "loss" and "update", and any of "init", "validate" and "predict". For
            `iterate`, "step" and any "evaluate". With no "init", the optimizer's state starts as
            zeros.
        optax_state: gives the optimizer's state, with the name of each leaf in its place.
        needs_loss: whether "update" evaluates the loss again, and so takes the batch.
        for_batch: gives the programs for a batch of the stream of that name, which may have a
            shape that no earlier one had.
    """

    roles: Roles
    members: np.ndarray
    shared: Named
    arrays: Named
    constants: Constants
    types: tuple[State, Constants]
    programs: Mapping[str, Program]
    batches: Batches | None = None
    loss: Loss | None = None
    validation_loss: Loss | None = None
    optimizer: Optimizer | None = None
    optax_state: Callable[[], PyTree] = tuple
    averages: Averages = dataclasses.field(default_factory=dict)
    needs_loss: bool = False
    for_batch: Callable[[str, PyTree], Mapping[str, Program]] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """All that the later stages need to know of a run.

    Attributes:
        keys: one for each member, as are the values in `hyper`.
        reported: the names of the numbers that training gives, in order.
        unit: what the run's length is counted in, which is "epoch" or "step".
        every: the units in one row of the history.
        counts_steps: whether a loss takes `step`.
        cross_fits: whether the held-out outputs must come from epochs that other examples chose.
        check_stream: raises if a `validation` stream may not have a second batch.
    """

    members: Members
    keys: jax.Array
    hyper: Named
    options: Options
    placement: Placement
    groups: Sequence[Group] = ()
    reported: Sequence[str] = ()
    goal: Goal = dataclasses.field(default=Goal(None))
    unit: str = "epoch"
    every: int = 1
    data: Dataset | None = None
    rows: RowTable | None = None
    steps_per_epoch: int | None = None
    counts_steps: bool = False
    validation: Dataset | None = None
    validation_rows: RowTable | None = None
    predict: Predict | None = None
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    cross_fits: bool = False
    check_stream: Callable[[], None] = lambda: None
    _placed: dict[int, tuple[jax.Array, jax.Array]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls, members: Members, rng: Seeds, hyper: Named, options: Options, data: PyTree = ()
    ) -> "Job":
        """One with no groups yet. It runs where the members or `data` are."""
        if isinstance(rng, list | tuple) and rng and all(map(is_array, rng)):
            rng = jnp.stack(rng)
        keys = as_key("rng", rng, len(members))
        keys = keys if keys.shape else fold_in_each(keys, len(members))
        placement = Placement.following((members, data), options.mesh)
        return cls(members, keys, hyper, options, placement)

    @property
    def measured(self) -> list[str]:
        """The names of the numbers that are found after an epoch."""
        return ["validation"] * ("validate" in self.groups[0].programs) + list(self.metrics)

    @property
    def tables(self) -> tuple[np.ndarray | None, ...]:
        """The indices of the training rows and of the held-out ones, where those are given."""
        return tuple(None if t is None else t.indices for t in (self.rows, self.validation_rows))

    @property
    def example_axis(self) -> str | None:
        """The axis of the mesh that splits each batch, if any."""
        mesh = self.options.mesh
        return mesh.axis_names[1] if mesh and len(mesh.axis_names) > 1 else None

    def argument_types(self) -> tuple[PyTree, Named]:
        """The types of one member's key, and of the keyword arguments of its functions."""
        key, hyper = jax.tree.map(type_of_a_row, (self.keys, self.hyper))
        return key, hyper | ({"step": whole_type(np.int32(0))} if self.counts_steps else {})

    def stage(self, fn: Callable[..., PyTree], *types: PyTree) -> Staged:
        """Traces a function of one member, as it will run on its device."""
        with tracing_for(self.placement.mesh):
            return stage(fn, *types)

    def group(self, roles: Roles, places: Sequence[int]) -> Group:
        """That of those rows of a kind, with no programs or optimizer yet."""
        members = [roles.kind.members[place] for place in places]
        arrays = roles.kind.select(places, members).arrays
        changing = roles.pick(arrays, "weight", "state")
        starts: PyTree = [t and t.starts[members] for t in (self.rows, self.validation_rows)]
        keys, hyper = rows_of((self.keys, self.hyper), members)
        constants = Constants(roles.pick(arrays, "frozen"), keys, hyper, *starts)
        state = State(roles.pick(roles.types, "weight", "state"), {}, {})
        types = state, jax.tree.map(type_of_a_row, constants)
        shared = {name: self._whole(x) for name, x in roles.pick(arrays, "shared").items()}
        changing, constants = stored((changing, constants))
        return Group(roles, np.array(members), shared, changing, constants, types, {})

    def with_groups(self, groups: Sequence[Group], **changes: Any) -> "Job":
        """The finished job, whose placement counts the memory that its arrays will take."""
        devices = member_devices(self.options.mesh)
        state = sum(len(group.members) * _bytes_in(group.types) for group in groups) / devices
        data = [dataset.sample for dataset in (self.data, self.validation) if dataset]
        given = _bytes_in(self.members) / devices + _bytes_in(data)
        placement = self.placement.holding(state, given)
        return dataclasses.replace(self, groups=groups, placement=placement, **changes)

    def first_member(self, roles: Roles) -> tuple[Named, Named]:
        """The arrays and the keyword arguments of the first member of a kind, off any mesh."""
        kind = roles.kind
        triples = zip(roles.names, kind.arrays, kind.shared, strict=True)
        arrays = {name: _local(x, None if is_shared else 0) for name, x, is_shared in triples}
        hyper = {name: _local(x, kind.members[0]) for name, x in self.hyper.items()}
        return arrays, hyper | ({"step": jnp.int32(0)} if self.counts_steps else {})

    def _whole(self, array: jax.Array) -> jax.Array:
        """A shared array on every device, with one copy for all the groups that ask."""
        if id(array) not in self._placed:  # it is kept too, so that its id is not reused
            self._placed[id(array)] = array, self.placement.whole(array)
        return self._placed[id(array)][1]


def rows_of(tree: PyTree, rows: Sequence[int]) -> PyTree:
    return jax.tree.map(lambda array: take_rows(array, rows), tree)


def _bytes_in(tree: PyTree) -> float:
    arrays = filter(is_array, jax.tree.leaves(tree))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def _local(array: jax.Array, row: int | None) -> Any:
    values = np.asarray(to_host(array) if row is None else to_host(array)[row])
    if is_key(array):
        return from_host(values, array)
    return as_weak(jax.device_put(values)) if getattr(array, "weak_type", False) else values
