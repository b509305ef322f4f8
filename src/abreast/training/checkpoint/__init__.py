"""Saving a run in a folder, and resuming it."""

from abreast.training.checkpoint._folder import Checkpoints
from abreast.training.checkpoint._format_1 import identity_in_format_1
from abreast.training.checkpoint._identity import Description, digest
from abreast.training.checkpoint._probes import Probe
