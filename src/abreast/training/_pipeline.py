"""The stages in their order: trace, pack, compile, run, results."""

import contextlib
from collections.abc import Callable

from abreast.mapping import OverBudget, scratch_budget
from abreast.programs.packs import can_pack_now
from abreast.support import collector_paused
from abreast.training.checkpoint import Checkpoints, Description, checked_folder
from abreast.training.compile import CompiledPack, compile_packs
from abreast.training.pack import pack_groups
from abreast.training.results import Run, finished
from abreast.training.run import (
    Predictions,
    Snapshots,
    Trainer,
    Watch,
    predictions_of,
    run_until,
    snapshots_of,
    try_metrics,
)
from abreast.training.state import Named, ThreadPool
from abreast.training.trace import Job

_CAUTION = 16  # how much less scratch evaluation aims for, if the estimate proved too low


def run_pipeline(
    bare: Job,
    trace: Callable[[Named, float], Job],
    total: int,
    watch: Watch,
    describe: Callable[[Trainer, dict[str, list[float]]], Description],
    keeps_predictions: bool = False,
) -> tuple[Run, list[Predictions], Snapshots]:
    """Runs `total` units, from the last checkpoint if there is one.

    Args:
        bare: the job before it is traced.
        trace: gives the traced job for some `hyper`, and the scratch that one member may take.
        describe: says what makes the run this run, given its metrics before any training.
        keeps_predictions: whether to give each member's held-out predictions in the end.
    """

    expected = total * watch.share_run

    @collector_paused()
    def build(hyper: Named, threads: ThreadPool) -> tuple[Job, list[CompiledPack], str]:
        """If that does not fit `memory`, it tries without padding, and with smaller batches."""
        budget = scratch_budget(bare.options, bare.placement.hardware)
        for scratch in budget, budget / _CAUTION:
            job = trace(hyper, scratch)
            packs, apart = pack_groups(job, expected, job.options.pack and can_pack_now())
            try:
                if any(pack.is_merged for pack in packs):
                    with contextlib.suppress(OverBudget):
                        return job, compile_packs(job, packs, threads.start), apart
                    packs, _ = pack_groups(job, expected, False)
                    apart = "padded members would not fit `memory`"
                return job, compile_packs(job, packs, threads.start), apart
            except OverBudget as error:
                if job.validation is None:
                    raise
                refusal = error
        refusal.add_note(
            "A `validation` set is cut to fit only for a mean over examples, and a `predict` that "
            "takes each by itself."
        )
        raise refusal

    if watch.checkpoint is not None:
        checked_folder(watch.checkpoint)
    with contextlib.closing(ThreadPool()) as threads:
        trainer = Trainer.of(build, bare.hyper, threads)
        first_scores = try_metrics(trainer)
        if watch.checkpoint is not None:
            watch.saves = Checkpoints(watch.checkpoint, describe(trainer, first_scores))
        run_until(total, trainer, watch)
        predictions = predictions_of(trainer) if keeps_predictions else []
    run = finished(trainer, watch)
    return run, predictions, snapshots_of(trainer, watch.snapshots, run.members, predictions)
