"""Writing and reading a flat dict of arrays with Orbax."""

import logging
from pathlib import Path

import numpy as np

from abreast.support import needs_extra
from abreast.training.checkpoint._format_2 import Saved
from abreast.trees import PyTree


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
        self._checkpointer.save(path, args=self._ocp.args.PyTreeSave(arrays))

    def read(self, path: Path) -> Saved:
        names = self._checkpointer.metadata(path).item_metadata.tree
        on_host = dict.fromkeys(names, self._ocp.RestoreArgs(restore_type=np.ndarray))
        args = self._ocp.args.PyTreeRestore(restore_args=on_host)
        return {name: np.asarray(x) for name, x in self._checkpointer.restore(path, args).items()}

    def wait(self) -> None:
        self._checkpointer.wait_until_finished()

    def close(self) -> None:
        self._checkpointer.close()


def _is_not_about_the_default_store(record: logging.LogRecord) -> bool:
    return "Skipping merge of OCDBT" not in str(record.msg)
