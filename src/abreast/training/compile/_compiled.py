"""A pack's compiled calls, each of which takes one block of its members."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import BlockCall, BlockLayout, BlockMap, Plan, plan_blocks
from abreast.programs import Staged, count_cores, profile
from abreast.support import collector_paused
from abreast.training.compile import _epochs, _steps
from abreast.training.data import Stream, types_key
from abreast.training.pack import Pack
from abreast.training.state import (
    Constants,
    Inputs,
    Named,
    State,
    Status,
    stored,
    stored_types,
    with_keys,
)
from abreast.training.trace import Job
from abreast.trees import PyTree, member_devices, whole_type

_MOST_EPOCHS, _LEAST_EPOCHS, _MOST_ENTRIES = 256, 16, 1 << 16  # of the history of one call
_SCRATCH_AT_ONCE = 32 << 20  # beyond this, the planner chooses how many members to score at once


def needs_host(job: Job) -> bool:
    """Whether an epoch cannot end without the host, for a stream's batches or a Python metric."""
    is_streamed = isinstance(job.data, Stream) or isinstance(job.validation, Stream)
    return is_streamed or bool(job.metrics) or job.cross_fits


class CompiledPack:
    """Plans a pack's blocks, and makes each call when it is first asked for.

    Attributes:
        layout: how its members are cut into blocks.
        shares_cores: whether other blocks keep the other cores busy meanwhile.
    """

    def __init__(self, job: Job, pack: Pack, layout: BlockLayout | None = None) -> None:
        self.job, self.pack, self.shares_cores = job, pack, False
        self._calls: dict[Hashable, BlockCall] = {}
        self._train = self._staged_training(pack, job.data and job.data.sample)
        self.layout = layout or self._planned_layout()

    @property
    def blocks(self) -> int:
        """How many it begins with."""
        return math.ceil(len(self.pack.members) / self.layout.size)

    @property
    def capacity(self) -> int:
        """The most rows of the history that one call gives."""
        members = len(self.pack.members) if self.job.unit == "step" else self.layout.size
        return max(
            _LEAST_EPOCHS, min(_MOST_EPOCHS, 2 ** math.floor(math.log2(_MOST_ENTRIES / members)))
        )

    def first_status(self, members: int | None = None) -> Status:
        """Zeros of the types that `train` takes, for that many members or for one."""
        job, rows, floats = self.job, () if members is None else (members,), jnp.result_type(float)
        sums: tuple[int, ...] = (2, len(job.reported) + 1)
        if job.unit == "step":
            sums = (self.capacity, 2, 2 * len(job.reported))
        flags: PyTree = np.zeros(rows, bool)
        totals: PyTree = np.zeros((*rows, *sums), floats)
        status = Status(flags, flags, flags, totals)
        if members is None or needs_host(job) or job.goal.patience is None:
            return status
        stopping: PyTree = np.zeros(rows, floats), np.zeros(rows, np.int32)
        return Status(flags, flags, flags, totals, *stopping)

    def inputs(self, data: PyTree, rows: PyTree, position: Sequence[int] = (0, 0)) -> Inputs:
        return Inputs(self.pack.groups[0].shared, data, rows, np.array(position, np.uint32))

    def train(self, batch: PyTree = None) -> BlockCall:
        """The call that trains a block, and uses up its state. A stream's depends on its `batch`.

        Unless the job `needs_host`, it is `advance_epochs` or `advance_steps`, which take many
        epochs at once. Otherwise it is `train_epoch`.
        """
        if (key := ("train", types_key(batch))) not in self._calls:
            self._calls[key] = self._new_training(batch)
        return self._calls[key]

    def evaluate(self, batch: PyTree = None) -> BlockCall:
        """The call that scores a block for the host: in each epoch, or for the last predictions."""
        if (key := ("evaluate", types_key(batch))) not in self._calls:
            has_loss = needs_host(self.job) and "validation" in self.job.measured
            names = ["validate"] * has_loss + ["predict"] * (self.job.predict is not None)
            mapped, inputs = self._evaluation(names, batch)
            flags = self.first_status(self.layout.size).is_active
            self._calls[key] = self._call(_only, (), [mapped], (flags, inputs), donates=False)
        return self._calls[key]

    def init(self) -> BlockCall | None:
        """The call that gives a block its optimizer's first state; None if that is all zeros."""
        if "init" in self.pack.groups[0].programs and "init" not in self._calls:
            pack, types = self.pack, (self.pack.types[0].arrays, self.pack.types[1])

            def init(*given: PyTree) -> Named:
                arrays, constants = with_keys(given, types)
                return dict(stored(pack.call("init", constants.place, arrays, constants.hyper)))

            mapped = self._mapped(self.job.stage(init, *stored_types(types)), types)
            self._calls["init"] = BlockCall(_only, (), [mapped], self._block_types(types), False)
        return self._calls.get("init")

    def first_calls(self) -> list[BlockCall]:
        """Those that the first epoch will need."""
        job, calls = self.job, [self.init(), self.train(self._sample("data"))]
        if job.validation is not None and (needs_host(job) or job.predict is not None):
            calls.append(self.evaluate(self._sample("validation")))
        return [call for call in calls if call is not None]

    def smaller_size(self, active: int) -> tuple[int, float] | None:
        """On an accelerator, the block that would hold that many, and the seconds to compile it."""
        size = active + -active % member_devices(self.job.placement.mesh)
        if self.job.placement.hardware.is_cpu or not active or 2 * size > self.layout.size:
            return None
        return size, sum(call.compile_seconds or 0 for call in self._calls.values())

    def summary(self, threads: int) -> Plan:
        """How it trains, with up to that many blocks at once."""
        first, memory = self.train(self._sample("data")).plans[0], self.job.options.memory
        plan = dataclasses.replace(first, members=len(self.pack.members))
        # The reason stays the planner's if it overruled the layout, as for a hazard or a budget.
        if self.layout.reason and plan.chunk >= (self.layout.chunk or 0):
            plan = dataclasses.replace(plan, reason=self.layout.reason)
        if self.blocks == 1:
            return plan
        strategy = "loop" if plan.strategy == "loop" else "scan"
        size = plan.bytes * min(threads, self.blocks)
        if memory is not None and plan.bytes:
            size = min(size, memory // plan.bytes * plan.bytes)
        return dataclasses.replace(plan, strategy=strategy, bytes=size)

    def _sample(self, argument: str) -> PyTree:
        dataset = getattr(self.job, argument)
        return dataset.sample if isinstance(dataset, Stream) else None

    def _planned_layout(self) -> BlockLayout:
        job, pack, members = self.job, self.pack, len(self.pack.members)
        if not job.placement.has_threads:
            return BlockLayout(members + -members % member_devices(job.placement.mesh), False)
        repeats = job.every
        if job.unit == "epoch" and not _epochs.is_one_stretch(job, pack):
            repeats = max(int(sum(group.programs["loss"].runs)) for group in pack.groups)
        own = len(jax.tree.leaves((pack.types, self.first_status())))
        program, hardware = self._train.program, job.placement.hardware
        return plan_blocks(program, own, members, repeats, job.options, pack.is_merged, hardware)

    def _staged_training(self, pack: Pack, data: PyTree) -> Staged:
        job, status = self.job, self.first_status()
        if job.unit == "step":
            steps = functools.partial(_steps.take_steps, pack, job.every)
            return self._staged(steps, status, self.inputs(None, None))
        epoch = functools.partial(_epochs.train_epoch, job, pack)
        return self._staged(epoch, status, self.inputs(data, job.tables[0]))

    def _new_training(self, batch: PyTree) -> BlockCall:
        job, staged, status = self.job, self._train, self.first_status(self.layout.size)
        if types_key(batch) != types_key(self._sample("data")):
            staged = self._staged_training(self.pack.for_batch("data", batch), batch)
        maps = [self._mapped(staged, (self.pack.types, self.first_status()))]
        data = job.data.sample if batch is None and job.data else batch
        inputs, held_out = self.inputs(data, job.tables[0]), None
        if needs_host(job):
            return self._call(_only, (), maps, (status, inputs))
        if "validation" in job.measured:
            validate, held_out = self._evaluation(["validate"], None)
            maps.append(validate)
        given = status, inputs, held_out, np.uint32(0)
        if job.unit == "step":
            return self._call(_steps.advance_steps, (job.every,), maps, given)
        # On a mesh, asking whether any member is left would make the devices wait for each other.
        may_end_early = job.placement.mesh is None
        settings = job.goal, (*job.reported, *job.measured), self.capacity, may_end_early
        return self._call(_epochs.advance_epochs, settings, maps, given)

    def _evaluation(self, names: Sequence[str], batch: PyTree) -> tuple[BlockMap, Inputs]:
        job, pack, layout = self.job, self.pack, self.layout
        assert job.validation is not None
        if types_key(batch) != types_key(self._sample("validation")):
            pack = pack.for_batch("validation", batch)
        data = job.validation.sample if batch is None else batch
        inputs, flag = self.inputs(data, job.tables[1]), np.False_
        staged = self._staged(functools.partial(_epochs.evaluate, pack, names), flag, inputs)
        own = len(jax.tree.leaves((pack.types, flag)))
        work = profile(staged.program, [i < own for i in range(len(staged.program.invars))])
        if work.live_bytes * layout.size > _SCRATCH_AT_ONCE:
            layout = layout._replace(chunk=None)
        return self._mapped(staged, (pack.types, flag), layout), inputs

    def _staged(self, fn: Callable[..., PyTree], *others: PyTree) -> Staged:
        """The trace of `fn(state, constants, *others)` for one member, with keys as their data."""

        def call(state: State, constants: Constants, *others: PyTree) -> PyTree:
            return stored(fn(*with_keys((state, constants), self.pack.types), *others))

        types = *stored_types(self.pack.types), *jax.tree.map(whole_type, others)
        return self.job.stage(call, *types)

    def _mapped(self, staged: Staged, own: PyTree, layout: BlockLayout | None = None) -> BlockMap:
        """`own` has a leaf for each of the first inputs, which have a row for each member."""
        return BlockMap(
            staged,
            self.job.options,
            blocks=layout or self.layout,
            own=len(jax.tree.leaves(own)),
            hardware=self.job.placement.hardware,
            shares_cores=self.shares_cores,
        )

    def _block_types(self, types: PyTree) -> PyTree:
        size, types = self.layout.size, stored_types(types)
        return jax.tree.map(lambda t: jax.ShapeDtypeStruct((size, *t.shape), t.dtype), types)

    def _call(
        self,
        fn: Callable[..., PyTree],
        settings: tuple[Hashable, ...],
        maps: Sequence[BlockMap],
        others: tuple[PyTree, ...],
        donates: bool = True,
    ) -> BlockCall:
        """`fn(*settings, maps, state, constants, *others)` for a block."""
        types = *self._block_types(self.pack.types), *jax.tree.map(whole_type, others)
        return BlockCall(fn, settings, maps, types, donates)


@collector_paused()
def compile_packs(
    job: Job, packs: Sequence[Pack], start: Callable[[Callable[[], None]], object]
) -> list[CompiledPack]:
    """`start` runs a compile on another thread, while this one prepares the next pack."""
    compiled: list[CompiledPack] = []
    for number, pack in enumerate(packs):
        compiled.append(own := CompiledPack(job, pack))
        blocks = sum(each.blocks for each in compiled) + len(packs) - number - 1
        own.shares_cores = own.layout.is_parallel and blocks >= max(2, count_cores())
        for call in own.first_calls():
            if job.placement.is_default:  # if it fails, so will the first call, for the caller
                start(call.compile)
    return compiled


def _only(maps: Sequence[Callable[..., PyTree]], *args: PyTree) -> PyTree:
    return maps[0](*args)
