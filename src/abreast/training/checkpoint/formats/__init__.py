"""Saves on disk, as plain arrays by name. Nothing here knows a run."""

from abreast.training.checkpoint.formats._format_1 import decode_format_1
from abreast.training.checkpoint.formats._format_2 import Arrays, Save, decode, encode
from abreast.training.checkpoint.formats._orbax import Orbax
