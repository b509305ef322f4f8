"""Files. Internal: the public names are those that `abreast` exports."""

from abreast.storage._file import FilePath, Reader, open_safetensors, reading, replacing, resolve
from abreast.storage._trees import load, read_tree, save
