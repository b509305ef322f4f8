"""Saving a run in a folder, and resuming it."""

from abreast.training.checkpoint._description import Description
from abreast.training.checkpoint._digests import digest
from abreast.training.checkpoint._folder import Checkpoints, checked_folder
from abreast.training.checkpoint._format_1 import identity_in_format_1
from abreast.training.checkpoint._probes import Probe
from abreast.training.checkpoint._schedules import Schedule
from abreast.training.checkpoint._streams import WatchedStream
