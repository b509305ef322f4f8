"""The last stage: from the state of a run to what the user gets."""

from abreast.training.results._figures import finish_figure, panels
from abreast.training.results._run import Run, finished
