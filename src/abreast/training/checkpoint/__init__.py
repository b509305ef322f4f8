"""Saving a run in a folder, and resuming it."""

from abreast.training.checkpoint._description import Description
from abreast.training.checkpoint._fit import describe_fit
from abreast.training.checkpoint._folder import Checkpoints, checked_folder, was_saved_without_hyper
from abreast.training.checkpoint._iterate import describe_iterate
