"""What `fit` gives the driver: a step that learns, and the measures of an epoch."""

from abreast.training.learning._course import FitCourse
from abreast.training.learning._examiner import Predict
from abreast.training.learning._hyper import (
    Hyper,
    accepted_names,
    check_hyper_size,
    checked_hyper,
    explaining_traces,
)
from abreast.training.learning._loss import LossFunction
from abreast.training.learning._metrics import Metric, Predictions, score
from abreast.training.learning._optimizer import (
    OptimizerLike,
    checked_optimizer,
    for_optax,
    is_transformation,
)
from abreast.training.learning._returned import arrays_after
from abreast.training.learning._setup import Request, Setup
from abreast.training.learning._update import Update, offers
