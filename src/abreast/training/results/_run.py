"""What `fit` and `iterate` return."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax
import numpy as np
import optax

from abreast.mapping import Members
from abreast.storage import FilePath
from abreast.support import checked_count, warn
from abreast.training.results import _reports
from abreast.training.results._reports import Results
from abreast.training.run import Trainer, Watch, members_of, run_until
from abreast.training.state import with_keys

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclasses.dataclass(frozen=True, repr=False)
class Run(Results):
    """The outcome of `fit` or `iterate`. It prints as a table of the best members.

    Attributes:
        members: the trained members, with `patience` each at its best; or the last states.
        history: arrays of shape `(epochs, members)`, with NaN once a member has failed or stopped.
            If all stop with millions of entries to come, it ends with the last epoch that ran.
            From `fit`: `"loss"`, the mean over each epoch's examples, and likewise the numbers of
            `has_aux`; any `"validation"`; and the metrics.
            From `iterate`: the mean of each reported number, with a row for each report,
            over the steps in which it is not NaN.
        failed: the members that stopped being finite.
        stopped: the members that ran out of patience, or that a callback stopped.
        hyper: for each name, an array with a row for each member, after any changes by a callback.
        scores: for each member, `monitor` in its last epoch, or with `patience` in its best. From
            `iterate`, its last report that has a value. NaN if it has none.
        plan: how the epochs ran; None if none did.
        monitor: the entry of `history` that ranks members, if any does.
        mode: whether its "min" or its "max" is best.
        metrics: each metric, and any other entry of `history` beside the training loss and
            `scores`, in the epoch of each member's score. From `iterate`, one that has no value
            there gives its own last report that has.
        steps: from `iterate`, the steps done at each report.
        lengths: for each member, the epochs that it has completed, or from `iterate` the steps.
        former_hyper: each change of `hyper` by a callback, in order: the first epoch after it, the
            member, and the values that the member had before.
    """

    def __post_init__(self) -> None:
        if self.monitor is None and self.steps is None:
            measure = "validation" if "validation" in self.history else "loss"
            object.__setattr__(self, "monitor", measure)

    @property
    def ranking(self) -> list[int]:
        """The indices of the members, ordered from the best score to the worst.

        Members with no score come last, and ties keep their order.
        """
        scores = -self.scores if self.mode == "max" else self.scores
        return [int(i) for i in np.argsort(scores, kind="stable")]

    def best(self, k: int = 1) -> Members:
        """The `k` members with the best scores, best first.

        Args:
            k: how many; at most the number of members that have a score.

        Returns:
            A `Members` of length `k`.
        """
        if self.monitor is None:
            raise ValueError(
                f"Nothing ranks these members. Give `iterate` one of {list(self.history)} as "
                "`monitor`."
            )
        scored = int((~np.isnan(self.scores)).sum())
        if checked_count("k", k) > scored:
            raise ValueError(f"`k` is {k}, but only {scored} members have a score.")
        return self.members[self.ranking[:k]]

    def table(self, k: int | None = None) -> str:
        """A text table of all members or the best `k`, with their hyperparameters and scores.

        Args:
            k: how many members to show; by default all.

        Returns:
            Text with a heading and a line for each member, best first.
        """
        return _reports.table(self, self.ranking[: None if k is None else checked_count("k", k)])

    def plot(self, path: FilePath | None = None) -> "Figure":
        """Plots the history of every member, and saves the figure if `path` is given.

        Args:
            path: a file, whose suffix gives the format. Missing folders are made.

        Returns:
            A Matplotlib figure with a panel for each entry of `history`, and in each a line for
            each member.
        """
        return _reports.plot(self, path)

    def to_frame(self) -> "DataFrame":
        """A pandas table of `hyper` and `history`, with a row for each member and epoch.

        Returns:
            A DataFrame with the columns "member" and "epoch" (from 0), or from `iterate` "step"
            (the steps done), and then one for each name. A name that clashes gets the prefix
            "hyper." or "history.". Each row has the `hyper` that its epoch ran with.
        """
        return _reports.frame(self)

    def optimizer_state(self, index: int) -> optax.OptState:
        """The optax state of one member after its last step.

        Args:
            index: which member, from 0.

        Returns:
            The state as its optimizer holds it for one member, with no member axis.
        """
        trainer, _, is_x64 = self._paused("optimizer_state")
        if self.steps is not None:
            raise ValueError("`iterate` has no optimizer of its own. Look in run.members.")
        with jax.enable_x64(is_x64):
            group, (state, _) = trainer.group_of("index", index), trainer.member_state(index)
            leaves = with_keys(jax.device_put(state.optimizer), group.types[0].optimizer)
            return jax.tree.map(leaves.__getitem__, group.optax_state())

    def resume(self, epochs: int, only: int | Iterable[int] | None = None) -> "Run":
        """Trains for longer, as if the run had never paused, and returns a new `Run`.

        It keeps the callback and the checkpoint folder, and skips epochs that the folder holds.

        Args:
            epochs: how many more; for a run of `iterate`, how many more reports.
            only: the members to go on with, by index or by a mask. The rest stay as they were, and
                so do those that have failed or stopped.

        Returns:
            A new `Run` with the whole history. This one is unchanged.
        """
        trainer, watch, is_x64 = self._paused("resume")
        epochs = checked_count("epochs", epochs, least=0)
        with jax.enable_x64(is_x64):
            trainer = trainer.copy()
            history = trainer.history
            history.paused = ~trainer.mask("only", only)
            if epochs and not history.is_active.any():
                warn("Nothing is left to resume: the chosen members have all failed or stopped.")
            trainer.regroup(0)
            watch = dataclasses.replace(watch, saves=watch.saves and watch.saves.resuming(trainer))
            with contextlib.closing(trainer.threads):
                run_until(history.done + epochs * trainer.job.every, trainer, watch)
            return finished(trainer, watch)

    def __repr__(self) -> str:
        return self.table(20)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_rest"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"metrics": {}, "former_hyper": [], **state})
        self.__post_init__()

    def _paused(self, method: str) -> tuple[Trainer, Watch, bool]:
        """What the run needs to go on, and whether it was in 64 bits."""
        paused: tuple[Trainer, Watch, bool] | None = vars(self).get("_rest")
        if paused is None:
            raise ValueError(
                f"`{method}` needs the very Run that `fit` or `iterate` returned, not a copy. To "
                "go on in another process, use `checkpoint`."
            )
        return paused


def finished(trainer: Trainer, watch: Watch) -> Run:
    history, (monitor, mode, _) = trainer.history, trainer.job.goal
    is_fit = trainer.job.unit == "epoch"
    hidden = ("loss", *["validation"] * (monitor == "validation")) if is_fit else (monitor,)

    def scores(name: str) -> np.ndarray:
        return history.scores(name) if is_fit else history.last_reports(name, monitor)

    run = Run(
        members=members_of(trainer, is_final=True),
        history={name: rows.copy() for name, rows in history.values.items()},
        failed=np.flatnonzero(history.failed).tolist(),
        stopped=np.flatnonzero(history.stopped).tolist(),
        hyper=trainer.hyper(),
        scores=np.full(len(history.failed), np.nan) if monitor is None else scores(monitor),
        plan=trainer.plan(),
        monitor=monitor,
        mode=mode,
        metrics={name: scores(name) for name in history.values if name not in hidden},
        steps=None if is_fit else history.ends.copy(),
        lengths=history.lengths.copy(),
        former_hyper=[
            (epoch, member, {name: values[i] for name, values in history.former_hyper.items()})
            for i, (epoch, member) in enumerate(history.changes.tolist())
        ],
    )
    # Not a field, so that a Run still pickles and converts to a dict.
    vars(run)["_rest"] = trainer, watch, jax.enable_x64.value
    return run
