"""The first stage: from the user's functions and members to a `Job` of traced programs.

It knows nothing of packs or blocks.
"""

from abreast.training.trace._evaluation import Metric, Predict, outputs_of
from abreast.training.trace._fit import trace_fit
from abreast.training.trace._hyper import Hyper, check_hyper_size, checked_hyper
from abreast.training.trace._job import Batches, Group, Job, Seeds, rows_of
from abreast.training.trace._loss import LossFunction
from abreast.training.trace._optimizer import (
    Optimizer,
    OptimizerLike,
    checked_optimizer,
    is_transformation,
)
from abreast.training.trace._roles import Roles, for_optax
from abreast.training.trace._setup import Setup
from abreast.training.trace._step import (
    Evaluate,
    Functions,
    StepFunction,
    call_evaluate,
    call_step,
    evaluation_key,
    trace_iterate,
)
