"""Tracing the programs of `fit`: for each group its loss, its update and its evaluation."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from abreast import checks
from abreast.mapping import tracing_for
from abreast.programs import (
    Staged,
    own_outputs,
    refusing_draws,
    zero_outputs,
)
from abreast.support import collector_paused
from abreast.training.data import HeldArrays, RowTable, Stream, batch_type, count_of, types_key
from abreast.training.state import Named, State
from abreast.training.trace._job import Batches, Group, Job, Program
from abreast.training.trace._loss import Loss
from abreast.training.trace._optimizer import Optimizer
from abreast.training.trace._optimizer_traces import optimizer_programs, trace_init, trace_update
from abreast.training.trace._roles import Roles, find_roles, with_outputs
from abreast.training.trace._setup import Setup
from abreast.training.trace._validation import (
    Traces,
    check_scoring,
    check_stream,
    evaluation_programs,
)
from abreast.trees import (
    Kind,
    PyTree,
    kinds_of,
    member_types,
    positions_of_equals,
    whole_type,
)


@collector_paused()
def trace_fit(setup: Setup, hyper: Named, scratch: float) -> Job:
    """The job, in which one member's evaluation should take at most `scratch` bytes."""
    job = dataclasses.replace(setup.job, hyper=hyper)
    tracer = _Tracer(setup, job, scratch)
    found = [
        (tracer.roles(kind, kind.members[places[0]]), places)
        for kind in kinds_of(job.members)
        for places in positions_of_equals(setup.functions[i][0] for i in kind.members)
    ]
    if not any("weight" in roles.each for roles, _ in found):
        raise ValueError(
            "Nothing would train: no floating weight that is not shared"
            f"{' passes `trainable`' if setup.trainable else ' was found'}. The paths are "
            f"{', '.join(found[0][0].kind.structure.paths) or 'none'}."
        )
    by_kind = {roles.kind.members: roles for roles, _ in found}
    checks.warn_of_copies((roles.kind, roles.each) for roles in by_kind.values())

    goal = setup.goal(tracer.reported)
    is_chosen = goal.patience is not None and goal.monitor not in tracer.reported
    cross_fits = is_chosen and setup.keeps_predictions
    if cross_fits and isinstance(job.validation, HeldArrays) and job.validation_rows is None:
        rows = RowTable.of_all(len(job.members), job.validation.examples)  # to score its halves by
        job = tracer.job = dataclasses.replace(job, validation_rows=rows)
    groups = [
        tracer.group(roles, [places[i] for i in alike])
        for roles, places in found
        for alike in positions_of_equals(tracer.likeness(roles.kind.members[i]) for i in places)
    ]
    check = functools.cache(functools.partial(check_stream, job, tracer.traces, groups))
    if isinstance(job.validation, Stream) and operator.length_hint(setup.validation) > 1:
        check()
    settings = {"reported": tracer.reported, "goal": goal, "cross_fits": cross_fits}
    return job.with_groups(groups, check_stream=check, **settings)


class _Tracer:
    """Traces each function once for each kind and shape, and has the checks read those traces."""

    def __init__(self, setup: Setup, job: Job, scratch: float) -> None:
        self.job, self._setup, self._scratch = job, setup, scratch
        self.reported: list[str] = []
        self.traces: Traces = {}
        self._statistics: dict[Roles, list[int]] = {}
        # What a check has learnt of one kind holds for all whose losses have its outline.
        self._outlines: dict[Roles, Hashable] = {}

    def roles(self, kind: Kind, member: int) -> Roles:
        """Tells the weights from the rest, by a trace of that member's loss."""
        (loss, optimizer, _), job = self._setup.functions[member], self.job
        assert job.data is not None
        batch = batch_type(job.data.sample, self._setup.batches(member).size)
        call = refusing_draws("`loss`", functools.partial(self._call, loss, kind))
        with tracing_for(job.placement.mesh):
            traced = checks.trace_loss(call, kind, batch, *job.argument_types())
        trains = checks.may_train(traced, self._setup.trainable)
        roles = find_roles("loss", traced.staged.program, kind, trains)
        self._outlines[roles] = traced.outline
        self._statistics[roles] = checks.batch_statistics(traced, roles.each)
        if roles.types == member_types(kind):
            key = "loss", roles, types_key(batch)
            self.traces[key] = self._as_loss(roles, traced.staged, batch)
        moving = functools.cache(lambda: self._moving(roles, loss, optimizer, batch))
        checks.check_loss_pairs_examples("loss", traced)
        checks.check_layers_train(traced, roles.each, moving)
        checks.check_statistics_are_kept(traced, roles.each, moving)
        return roles

    def likeness(self, member: int) -> Hashable:
        """What the members of a group have in common, besides their kind."""
        rows = self.job.validation_rows
        held_out = rows and rows.lengths[member]
        return self._setup.functions[member], self._setup.batches(member), held_out

    def group(self, roles: Roles, places: Sequence[int]) -> Group:
        job, member = self.job, roles.kind.members[places[0]]
        assert job.data is not None
        group, (loss, optimizer, scorer) = job.group(roles, places), self._setup.functions[member]
        batches = self._setup.batches(member)
        staged = self._loss(roles, loss, batch_type(job.data.sample, batches.size))
        if (key := ("optimizer", roles, optimizer)) not in self.traces:
            self.traces[key] = optimizer_programs(job, self.traces, roles, optimizer, staged)
        init, update, averages = self.traces[key]
        (arrays, *_), constants = group.types
        best = arrays if self._setup.patience else {}
        group = dataclasses.replace(
            group,
            types=(State(arrays, jax.tree.map(whole_type, init.result), best), constants),
            batches=batches,
            loss=loss,
            validation_loss=scorer,
            optimizer=optimizer,
            optax_state=lambda: trace_init(job, roles, optimizer, arrays)[1],
            averages=averages,
            needs_loss=update is None,
        )
        programs = self._training(group, job.data.sample, batches)
        if not all(zero_outputs(init.program)):
            programs["init"] = Program((init,), (0,))
        if (
            scorer is not None
            and (checked := ("scoring", self._outlines[roles])) not in self.traces
        ):
            check_scoring(job, group, self._setup.validation_batch_size)
            self.traces[checked] = True
        settings = self._setup, job, self._scratch, self.traces, group
        if job.validation is not None:
            programs |= evaluation_programs(*settings, job.validation.sample)

        def for_batch(argument: str, batch: PyTree) -> dict[str, Program]:
            if argument == "validation":
                return evaluation_programs(*settings, batch)
            return self._training(group, batch, Batches.of(count_of(batch)))

        return dataclasses.replace(group, programs=programs, for_batch=for_batch)

    def _call(self, loss: Loss, kind: Kind, *args: PyTree) -> PyTree:
        """The member's new arrays, the auxiliary numbers and the loss."""
        arrays, aux, value = loss.results(kind, *args)
        self.reported = self.reported or ["loss", *aux]
        if set(aux) != set(self.reported[1:]):
            raise ValueError(
                f"`loss` reports {list(aux)} for member {kind.members[0]}, but "
                f"{self.reported[1:]} for member 0. All members must report the same names."
            )
        return arrays, [aux[name] for name in self.reported[1:]], value

    def _as_loss(self, roles: Roles, staged: Staged, batch: PyTree) -> Staged:
        """From a trace of `_call`, one that gives `(loss, (new state, auxiliary numbers))`."""
        program, count = staged.program, len(roles.names)
        arrays, (*aux, value) = program.outvars[:count], program.outvars[count:]
        # A batch of one example has no variance, so it leaves the running statistics.
        for i in self._statistics[roles] if count_of(batch) == 1 else ():
            arrays = [*arrays[:i], program.invars[i], *arrays[i + 1 :]]
        return with_outputs(staged, (value, (roles.pick(arrays, "state"), aux)))

    def _loss(self, roles: Roles, loss: Loss, batch: PyTree) -> Staged:
        if (key := ("loss", roles, types_key(batch))) not in self.traces:
            call = functools.partial(self._call, loss, roles.kind)
            staged = self.job.stage(call, roles.types, batch, *self.job.argument_types())
            self.traces[key] = self._as_loss(roles, staged, batch)
        found: Staged = self.traces[key]
        return found

    def _update(self, group: Group, loss: Staged, batch: PyTree) -> Staged:
        roles, optimizer, types = group.roles, group.optimizer, group.types[0].arrays
        assert optimizer is not None
        if group.needs_loss and (roles, optimizer, loss) not in self.traces:
            started = trace_init(self.job, roles, optimizer, types)
            given = self.job, roles, optimizer, types, started, loss, batch
            self.traces[roles, optimizer, loss] = trace_update(*given)
        found: Staged = self.traces["optimizer", roles, optimizer][1]
        return found or self.traces[roles, optimizer, loss]

    def _training(self, group: Group, sample: PyTree, batches: Batches) -> dict[str, Program]:
        assert group.loss is not None
        steps = self.job.steps_per_epoch or batches.steps
        if isinstance(self.job.data, Stream):
            steps = self.job.steps_per_epoch or operator.length_hint(self._setup.data, 100)
        types = [batch_type(sample, size) for size in dict.fromkeys([batches.size, batches.last])]
        losses = tuple(self._loss(group.roles, group.loss, batch) for batch in types)
        updates = tuple(map(functools.partial(self._update, group), losses, types))
        runs = (steps - 1, 1) if len(types) > 1 else (steps,)
        return {"loss": Program(losses, runs, True), "update": Program(updates, runs)}

    def _moving(self, roles: Roles, loss: Loss, optimizer: Optimizer, batch: PyTree) -> set[int]:
        """The positions of the weights that a gradient reaches, and the optimizer then changes."""
        staged = self._loss(roles, loss, batch)

        def changes(scale: jax.Array, every: list[jax.Array], *others: PyTree) -> PyTree:
            arrays, hyper = dict(zip(roles.names, every, strict=True)), others[-1]
            weights = roles.to_optax(arrays)
            value, backward = jax.vjp(
                lambda w: staged(roles.ordered(arrays, roles.from_optax(w)), *others)[0], weights
            )
            (gradient,) = backward(scale.astype(value.dtype))
            return optimizer.step(gradient, optimizer.init(weights, hyper), weights, hyper)[0]

        given = whole_type(np.float32(1)), roles.types, batch, *self.job.argument_types()
        program = self.job.stage(changes, *given).program
        flags = own_outputs(program, [i == 0 for i in range(len(program.invars))])
        weights = (i for i, role in enumerate(roles.each) if role == "weight")
        return {i for i, flag in zip(weights, flags, strict=True) if flag}
