"""Writing and reading a flat dict of arrays with Orbax."""

import logging
import threading
from pathlib import Path

import numpy as np

from abreast.support import needs_extra
from abreast.training.checkpoint.formats._format_2 import Arrays
from abreast.trees import PyTree

# Orbax numbers each save by one counter for the whole process, which it reads again and again as
# the save starts. So two saves that start at once would wait for each other's signals.
_STARTING = threading.Lock()
_RESERVED, _ESCAPED = ".__lock", ".__lock-"  # TensorStore takes no name with the first ending


class Orbax:
    def __init__(self) -> None:
        with needs_extra("checkpoint", "`checkpoint`"):
            import orbax.checkpoint as ocp

        self._ocp = ocp
        # Orbax's default store cannot be read back from a path with brackets in it.
        self._checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
        logging.getLogger("absl").addFilter(_is_not_about_the_default_store)

    def write(self, path: Path, arrays: PyTree) -> None:
        """Goes on in the background. The folder gets its name once it is complete."""
        named = {_with_ending(name, _RESERVED, _ESCAPED): x for name, x in arrays.items()}
        with _STARTING:
            self._checkpointer.save(path, args=self._ocp.args.PyTreeSave(named))

    def read(self, path: Path) -> Arrays:
        names = self._checkpointer.metadata(path).item_metadata.tree
        on_host = dict.fromkeys(names, self._ocp.RestoreArgs(restore_type=np.ndarray))
        args = self._ocp.args.PyTreeRestore(restore_args=on_host)
        named = self._checkpointer.restore(path, args)
        return {_with_ending(name, _ESCAPED, _RESERVED): np.asarray(x) for name, x in named.items()}

    def wait(self) -> None:
        self._checkpointer.wait_until_finished()

    def close(self) -> None:
        self._checkpointer.close()


def _with_ending(name: str, old: str, new: str) -> str:
    return name.removesuffix(old) + new if name.endswith(old) else name


def _is_not_about_the_default_store(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)
