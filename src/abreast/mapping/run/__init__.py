"""From a `Job` and its schedules to the results."""

from abreast.mapping.run._chunk_loop import ChunkLoop, ChunkResult, checkpointed, only_if
from abreast.mapping.run._runner import run_job
from abreast.mapping.run._sharding import on_auto_axes, tracing_for
