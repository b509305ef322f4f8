"""What stops a run from giving a wrong result without an error. Nothing here trains."""

from abreast.training.checks._batching import mixes_examples
from abreast.training.checks._ranking import checked_goal, default_monitor, mode_of
