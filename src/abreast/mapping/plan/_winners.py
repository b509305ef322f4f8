"""The times that tuning has measured, on disk. If they are lost, they are measured again."""

import contextlib
import hashlib
import json
import math
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import jax

from abreast.mapping._job import Job
from abreast.programs import Hardware

# By the label of each schedule.
Seconds = dict[str, float]


def file_for(job: Job, hardware: Hardware, question: object) -> Path:
    """Programs that print alike share a file, which can at worst choose a slower schedule."""
    (task,) = job.tasks
    program = re.sub(r"0x[0-9a-f]+", "", str(task.program))  # addresses differ between processes
    device = hardware.kind, hardware.cores, hardware.far_cache
    mesh = None if job.mesh is None else job.mesh.shape
    layout = task.sizes, [feed.axes for feed in task.feeds], task.reductions, mesh
    text = repr((program, layout, question, device, platform.machine(), jax.__version__))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("ABREAST_CACHE_DIR") or Path(home, "abreast")
    return Path(
        folder, "tuned", f"{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}.json"
    )


def recalled(file: Path, labels: Sequence[str]) -> Seconds:
    """Empty if the file is missing or damaged, as one that is still being written is."""
    try:
        found = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    is_sound = isinstance(found, dict) and all(
        label in labels and type(seconds) is float and 0 < seconds < math.inf
        for label, seconds in found.items()
    )
    return dict(found) if is_sound else {}


def remember(file: Path, seconds: Seconds) -> None:
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(seconds, indent=1))
