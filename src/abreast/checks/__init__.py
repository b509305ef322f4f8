"""What stops a run from giving a wrong result without an error. Nothing here trains."""

from abreast.checks._batching import mixes_examples, nudged
from abreast.checks._broadcasting import (
    check_loss_pairs_examples,
    check_metric_pairs_examples,
    compares_pairs,
)
from abreast.checks._data import (
    check_gaps_are_masked,
    check_metric_masks_gaps,
    check_rows_are_held_out,
    rows_with_gaps,
)
from abreast.checks._means import is_a_mean, with_count
from abreast.checks._modes import (
    batch_statistics,
    check_layers_train,
    check_scores_in_inference_mode,
    check_statistics_are_kept,
    layers_in_training_mode,
)
from abreast.checks._ranking import Mode, default_monitor, mode_of
from abreast.checks._traces import LossTrace, trace_loss
from abreast.checks._weights import Role, may_train, warn_of_copies
