"""`Trainer`: holds a run, and hands its blocks to the compiled calls."""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future

import jax
import numpy as np

from abreast.mapping import BlockCall, Plan, scratch_budget, summarize
from abreast.training.compile import CompiledPack
from abreast.training.data import Dataset, HeldArrays
from abreast.training.pack import Block, Store
from abreast.training.run._history import History
from abreast.training.state import ROW_OF, Named, Status, ThreadPool
from abreast.training.trace import Group, Job
from abreast.trees import PyTree

# The earlier stages as one function: from `hyper` to a job, its compiled packs, and what keeps
# those apart.
Build = Callable[[Named, ThreadPool], tuple[Job, list[CompiledPack], str]]
# Work on a block: the members that it is for, their rows, and its outcome.
Started = tuple[np.ndarray, np.ndarray, Future[PyTree]]


@dataclasses.dataclass
class Trainer:
    """It runs once; to go on afterwards, take a `copy`.

    Attributes:
        data: what is read for training, and `validation` what is read for scores.
        tables: the indices of the training rows and of the held-out ones, on the devices.
        replaced: the groups, by their first member, that have been given other frozen arrays.
        stride: the most epochs in its next call.
    """

    build: Build
    job: Job
    packs: list[CompiledPack]
    apart: str
    store: Store
    history: History
    threads: ThreadPool
    data: Dataset | None
    validation: Dataset | None
    tables: tuple[jax.Array | None, jax.Array | None]
    replaced: frozenset[int] = frozenset()
    has_trained: bool = False
    stride: int = 1

    @classmethod
    def of(cls, build: Build, hyper: Named, threads: ThreadPool) -> "Trainer":
        job, packs, apart = build(hyper, threads)
        history = History.empty(len(job.members), job.reported, job.measured)
        data = job.data, job.validation, job.placement.whole(job.tables)
        return cls(build, job, packs, apart, _new_store(job, packs), history, threads, *data)

    @property
    def is_past_best(self) -> np.ndarray:
        """For each member, whether it will end with other arrays than those that it has now."""
        return np.asarray(~self.history.is_best & (self.job.goal.patience is not None))

    def blocks_of(
        self, is_chosen: np.ndarray
    ) -> Iterator[tuple[CompiledPack, Block, np.ndarray, int]]:
        """Each block with chosen members that are equally far: their rows, and their units done."""
        lag = self.history.lag
        for pack, blocks in zip(self.packs, self.store.blocks, strict=True):
            members = pack.pack.members
            chosen: np.ndarray = members[is_chosen[members]]  # nested further, mypy takes minutes
            for behind in np.unique(lag[chosen]):
                is_level = is_chosen & (lag == behind)
                for block in blocks:
                    if (rows := block.among(is_level)).any():
                        yield pack, block, rows, self.history.done - int(behind)

    def status_of(self, pack: CompiledPack, block: Block, is_active: np.ndarray) -> Status:
        """What the history knows of a block's members, for a call that trains those rows."""
        history, status, rows = self.history, pack.first_status(len(is_active)), block.members
        known: PyTree = {"has_failed": history.failed[rows], "is_best": history.is_best[rows]}
        if status.best_score is not None:
            best = history.best_scores(self.job.goal)[rows].astype(status.best_score.dtype)
            known |= {"best_score": best, "waited": history.waited[rows].astype(np.int32)}
        status = status._replace(**known | {"is_active": is_active})
        return status if self.job.placement.is_default else Status(*self.job.placement.rows(status))

    def start(self, call: BlockCall, block: Block, work: Callable[[], PyTree]) -> Future[PyTree]:
        """Starts `work`, which makes that call on the block, after any earlier work on it.

        On a CPU, threads take the blocks in turn. Otherwise it is called here, and JAX returns
        while the device still works.
        """
        if self.is_parallel and not call.has_effects:
            budget = scratch_budget(self.job.options, self.job.placement.hardware)
            block.latest = self.threads.compute(work, call.bytes, budget, block.latest)
            return block.latest
        if block.latest is not None:
            block.latest.result()
        outcome: Future[PyTree] = Future()
        outcome.set_result(work())
        return outcome

    def read(self, calls: Sequence[Started], others: PyTree = ()) -> tuple[list[PyTree], PyTree]:
        """Each call's outcome for its members, and `others`. This is where the host waits."""
        outcomes = [outcome.result() for *_, outcome in calls]
        found, others = self.job.placement.read((outcomes, others))
        picks = [operator.itemgetter(rows) for _, rows, _ in calls]
        return list(map(jax.tree.map, picks, found)), others

    def advance(self, units: int) -> tuple[np.ndarray, np.ndarray]:
        """Trains the active members without the host, in one call for each block.

        For each member it gives its new rows of the history, and the units that it completed.
        """
        calls, is_active = [], self.history.is_active
        datasets = self.data, self.validation
        data, held_out = (x.placed if isinstance(x, HeldArrays) else None for x in datasets)

        def work(call: BlockCall, block: Block, *args: PyTree) -> PyTree:
            block.state, *report = call(block.state, block.constants, *args)
            return report

        for pack, block, rows, done in self.blocks_of(is_active):
            call, validates = pack.train(), "validation" in self.job.measured
            inputs = pack.inputs(data, self.tables[0], (done, 0))
            scored = pack.inputs(held_out, self.tables[1]) if validates else None
            given = self.status_of(pack, block, rows), inputs, scored, np.uint32(units)
            outcome = self.start(call, block, functools.partial(work, call, block, *given))
            calls.append((block.members[rows], rows, outcome))
        self.has_trained = True
        epochs = math.ceil(units / self.job.every)
        values = np.full((len(is_active), epochs, len(self.history.values)), np.nan)
        reached = np.full(len(is_active), units)
        for (members, *_), (found, completed) in zip(calls, self.read(calls)[0], strict=True):
            values[members], reached[members] = found[:, :epochs], completed
        return values, reached

    def regroup(self, seconds_left: float) -> None:
        """Spares the work of stopped members, if `seconds_left` of epochs repays any compiling."""
        is_active = self.history.is_active
        for number, pack in enumerate(self.packs):
            members = pack.pack.members
            if smaller := pack.smaller_size(int(is_active[members].sum())):
                size, cost = smaller
                saved = (1 - size / pack.layout.size) * seconds_left * len(members) / len(is_active)
                if self.job.placement.on_any_host(saved > cost)[0]:
                    pack = CompiledPack(self.job, pack.pack, pack.layout._replace(size=size))
                    self.packs[number] = pack
            self.store.regroup(number, is_active, pack.layout.size)

    def hyper(self) -> dict[str, np.ndarray]:
        """Each member's hyperparameters, as they are now."""
        parts = self.store.take(self.mask("", None), lambda _, state, constants: constants.hyper)
        order = np.argsort(np.concatenate([members for members, _ in parts]))
        trees = self.job.placement.read([hyper for _, hyper in parts])
        hyper = jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *trees)
        return {name: x for name, x in hyper.items() if not name.startswith(ROW_OF)}

    def widen(self, names: Iterable[str]) -> None:
        """Makes floats of those hyperparameters, which were whole numbers. It compiles again."""
        floats = {name: self.job.hyper[name].astype(float) for name in names}
        parts = self.store.take(self.mask("", None))
        self.job, self.packs, self.apart = self.build(self.job.hyper | floats, self.threads)
        self.store = _new_store(self.job, self.packs)
        self.store.put(parts)

    def group_of(self, argument: str, index: int) -> Group:
        if operator.index(index) not in range(count := len(self.job.members)):
            raise IndexError(f"`{argument}` {index} is out of range for {count} members.")
        return self.store.home_of(index)[1]

    def member_state(self, index: int) -> PyTree:
        """One member's `State` and `Constants`, on the host."""
        ((_, arrays),) = self.store.take(self.mask("index", index))
        return jax.tree.map(lambda x: x[0], self.job.placement.read(arrays))

    def mask(self, argument: str, indices: int | Iterable[int] | None) -> np.ndarray:
        """For each member, whether one index, many, a mask, or None for all selects it."""
        count = len(self.job.members)
        if indices is None:
            return np.ones(count, bool)
        if isinstance(indices, Iterable) and not hasattr(indices, "__array__"):
            chosen = np.asarray(list(indices))
        else:
            chosen = np.atleast_1d(np.asarray(indices))
        if chosen.dtype == bool and chosen.shape == (count,):
            return chosen.copy()
        if chosen.size and (chosen.dtype.kind not in "iu" or chosen.ndim > 1):
            raise TypeError(
                f"`{argument}` must be indices of members, or a mask of {count}, not {indices!r}."
            )
        for index in chosen[(chosen < 0) | (chosen >= count)]:
            raise IndexError(f"`{argument}` {index} is out of range for {count} members.")
        return np.isin(np.arange(count), chosen)

    def plan(self) -> Plan | None:
        if not self.has_trained:
            return None
        threads = self.threads.count if self.is_parallel else 1
        whole = summarize([pack.summary(threads) for pack in self.packs])
        size = min(whole.bytes, self.job.options.memory or whole.bytes)  # packs take turns
        return dataclasses.replace(whole, kinds=len(self.job.groups), bytes=size, apart=self.apart)

    def copy(self) -> "Trainer":
        """One with the same programs, whose training leaves this one as it is."""
        other = copy.copy(self)
        other.store, other.history = self.store.copy(), copy.deepcopy(self.history)
        other.packs, other.threads = list(self.packs), ThreadPool()
        other.stride = 1 if self.history.paused.any() else self.stride  # more members may follow
        return other

    @functools.cached_property
    def is_parallel(self) -> bool:
        """Whether threads take the blocks."""
        is_many = sum(pack.blocks for pack in self.packs) > 1
        return is_many and all(pack.layout.is_parallel for pack in self.packs)


def _new_store(job: Job, packs: Sequence[CompiledPack]) -> Store:
    sizes = [each.layout.size for each in packs]
    store = Store([each.pack for each in packs], sizes, job.placement)
    for pack, blocks in zip(packs, store.blocks, strict=True):
        if init := pack.init():
            for block in blocks:
                optimizer = init(block.state.arrays, block.constants)
                block.state = block.state._replace(optimizer=optimizer)
    return store
