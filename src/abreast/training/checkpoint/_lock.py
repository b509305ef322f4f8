"""Keeping two runs from writing to one folder."""

import contextlib
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from abreast.support import needs_extra
from abreast.training.state import on_any_process

LOCK = ".abreast_run.lock"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Callable[[], None]]:
    """Makes and takes the folder, and gives a function that raises if it has since been lost.

    The system lets go of a lock when its process dies. Where the file system has no locks, a run
    that was killed cannot be told from one that goes on. There the latest run writes its name in
    the lock's file, and an earlier one stops when it finds that.
    """
    with needs_extra("checkpoint", "`checkpoint`"):
        import filelock

    path, owner, is_taken = folder / LOCK, None, False

    def check() -> None:
        if on_any_process(owner is not None and path.read_text() != owner)[0]:
            raise ValueError(
                f"`checkpoint` is {folder}, which a later run has taken over. Give each run a "
                "folder of its own."
            )

    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            if _has_locks(folder):
                try:
                    stack.enter_context(filelock.FileLock(path, timeout=0))
                except filelock.Timeout:
                    is_taken = True
            else:
                path.write_text(owner := uuid.uuid4().hex)
        if on_any_process(is_taken)[0]:
            raise ValueError(
                f"`checkpoint` is {folder}, which another run is using. Wait for that to end, or "
                "give another folder."
            )
        yield check


def _has_locks(folder: Path) -> bool:
    """Some clusters have none, and there `filelock` leaves a marker that outlives a kill."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
