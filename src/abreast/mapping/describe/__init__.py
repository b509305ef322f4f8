"""From a function and its arguments to a `Job`."""

from abreast.mapping.describe._arguments import (
    RefColumn,
    axis_argument,
    common_size,
    sequence_argument,
    split_by_prefix,
    unmapped_argument,
)
from abreast.mapping.describe._builder import Input, Work, build_job
from abreast.mapping.describe._describe import describe_map
from abreast.mapping.describe._kinds import Call, member_type, naming
from abreast.mapping.describe._lost_changes import Snapshot
from abreast.mapping.describe._packing import pack_job
from abreast.mapping.describe._unusual_arguments import is_mapped_specially
