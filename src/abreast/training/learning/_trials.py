"""Trying the user's functions on a member's first weights, for the checks."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from abreast.programs import own_outputs, refusing_draws, stage
from abreast.training import checks
from abreast.training.data import Dataset, Stream
from abreast.training.driver import Named, Roles, Roster, member_types, roles_in
from abreast.training.learning._examiner import Examiner
from abreast.training.learning._learner import batch_type
from abreast.training.learning._loss import Loss
from abreast.training.learning._optimizer import Optimizer
from abreast.training.learning._update import Objective, Update
from abreast.trees import Kind, PathPredicate, PyTree, in_inference_mode, to_host

_LEAST_EXAMPLES, _MOST_EXAMPLES = 4, 1024  # in a trial of how a function treats a batch


class Trials:
    """What is learnt of one kind holds for all whose losses have its outline."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._outlines: dict[Roles, Hashable] = {}
        self._scored: set[Hashable] = set()
        self._means: dict[Hashable, bool] = {}
        self._mixing: dict[Hashable, bool] = {}
        self._gaps: dict[str, np.ndarray] = {}

    def objective(
        self,
        kind: Kind,
        loss: Loss,
        optimizer: Optimizer,
        batch: PyTree,
        trainable: PathPredicate | None,
    ) -> Objective:
        """Traces the loss once, tells the member's weights from the rest, and checks the trace."""
        call = refusing_draws("`loss`", functools.partial(loss.arrays_and_value, kind))
        traced = checks.trace_loss(call, kind, batch, *self._roster.types())
        roles = roles_in("loss", traced.program, kind, checks.may_train(traced, trainable))
        objective = Objective(roles, loss, tuple(checks.batch_statistics(traced, roles)))
        moving = functools.cache(lambda: self._moving(Update(objective, optimizer), batch))
        checks.check_loss_pairs_examples("loss", traced)
        checks.check_layers_train(traced, roles, moving)
        checks.check_statistics_are_kept(traced, roles, moving)
        self._outlines[roles] = traced.outline
        return objective

    def check_scoring(self, roles: Roles, loss: Loss, batch: PyTree) -> None:
        if self._outlines[roles] not in self._scored:
            self._scored.add(self._outlines[roles])
            traced = self._scoring_trace(roles, loss, batch)
            checks.check_loss_pairs_examples(loss.argument, traced)
            if loss.argument == "loss":
                checks.check_scores_in_inference_mode(traced)

    def needs_whole_set(
        self, examiner: Examiner, which: Literal["loss", "predict"], dataset: Dataset, size: int
    ) -> bool:
        """Whether that function gives another result in batches of that size than on them all."""
        roles, is_stream = examiner.roles, isinstance(dataset, Stream)
        size = size if is_stream else min(max(size, _LEAST_EXAMPLES), _MOST_EXAMPLES)
        rows = np.arange(size) % dataset.examples if size > 1 else np.zeros(2, int)
        batch = jax.tree.map(lambda x: to_host(x)[rows], dataset.sample)
        named, hyper = self._roster.first_member(roles)
        arrays, structure = list(named.values()), roles.kind.structure
        if which == "predict":
            assert examiner.predict is not None
            member = in_inference_mode(structure.build(arrays))
            return checks.mixes_examples(examiner.predict, member, batch, self._mixing)

        def score(arrays: Sequence[jax.Array], batch: PyTree) -> jax.Array:
            return examiner.score(arrays, batch, jax.random.key(0), hyper)

        assert examiner.loss is not None
        if (outline := self._outlines[roles]) not in self._means:
            # A loss that compares the examples of a batch is defined by the batches it is given.
            self._means[outline] = (
                is_stream
                and checks.compares_pairs(self._scoring_trace(roles, examiner.loss, batch))
            ) or checks.is_a_mean(score, checks.nudged(arrays, structure.is_state), batch)
        return not self._means[outline]

    def check_gaps(
        self,
        argument: str,
        data: PyTree,
        rows: np.ndarray | None,
        size: int,
        roles: Roles,
        fn: Callable[[Named, PyTree, jax.Array, Named], PyTree],
    ) -> None:
        """For a member whose `fn(arrays, batch, key, hyper)` was not finite on `rows` of `data`."""
        if argument not in self._gaps or argument.endswith("]"):  # a stream's batches may change
            self._gaps[argument] = checks.rows_with_gaps(data)
        gaps = self._gaps[argument] if rows is None else np.intersect1d(self._gaps[argument], rows)
        if len(gaps):
            (arrays, hyper), run = self._roster.first_member(roles), jax.jit(fn)
            key = jax.random.key(0)
            checks.check_gaps_are_masked(
                argument, data, gaps, size, lambda batch: run(arrays, batch, key, hyper)
            )

    def _scoring_trace(self, roles: Roles, loss: Loss, batch: PyTree) -> checks.LossTrace:
        def call(arrays: list[jax.Array], *others: PyTree) -> tuple[list[jax.Array], jax.Array]:
            return arrays, loss.value_and_member(roles.kind, arrays, *others)[0]

        batch = batch_type(batch, jax.tree.leaves(batch)[0].shape[0])
        return checks.trace_loss(call, roles.kind, batch, *self._roster.types())

    def _moving(self, update: Update, batch: PyTree) -> set[int]:
        """The positions of the weights that a gradient reaches, and the optimizer then changes."""
        roles, objective = update.roles, update.objective

        def changes(scale: jax.Array, arrays: Named, batch: PyTree, *others: PyTree) -> PyTree:
            weights, hyper = objective.weights(arrays), others[-1]
            value, backward = jax.vjp(lambda w: objective(w, arrays, batch, *others)[0], weights)
            (gradient,) = backward(scale.astype(value.dtype))
            return update.changes(gradient, update.start(arrays, hyper), weights, hyper)[0]

        named = dict(zip(roles.names, member_types(roles.kind), strict=True))
        program = stage(changes, jnp.ones(()), named, batch, *self._roster.types()).program
        flags = own_outputs(program, [i == 0 for i in range(len(program.invars))])
        weights = (i for i, role in enumerate(roles.each) if role == "weight")
        return {i for i, flag in zip(weights, flags, strict=True) if flag}
