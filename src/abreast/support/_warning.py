"""Warnings that point at the user's line, from any depth."""

import itertools
import sys
import traceback
import warnings

_OURS = (__name__, "abreast.checks", "abreast.training", "abreast.searching", "contextlib")


def warn(message: str) -> None:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda name: name.startswith(_OURS), modules)
    warnings.warn(message, RuntimeWarning, stacklevel=len(list(ours)) + 1)
