"""Training many members. Internal: the public names are those that `abreast` exports."""

from abreast.training._fit import fit, train
from abreast.training._isolate import isolate
from abreast.training._iterate import checked_lengths, iterate, run_steps
from abreast.training.results import Run, finish_figure, panels
from abreast.training.run import Epoch, Watch
