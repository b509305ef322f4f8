"""From a function and its arguments to a `Job`."""

from abreast.mapping.describe._arguments import (
    Argument,
    axis_argument,
    common_size,
    sequence_argument,
    split_by_prefix,
    unmapped_argument,
)
from abreast.mapping.describe._builder import Input, Work, build_job
from abreast.mapping.describe._describe import describe_map
from abreast.mapping.describe._kinds import member_type
from abreast.mapping.describe._lost_changes import Snapshot
