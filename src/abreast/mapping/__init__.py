"""The mapping engine and its maps. Internal: the public names are those `abreast` exports."""

from abreast.mapping._block_map import BlockCall, BlockMap
from abreast.mapping._engine import is_jit_disabled
from abreast.mapping._explain import explain
from abreast.mapping._maps import map, vmap
from abreast.mapping._members import Members
from abreast.mapping._multihead import check_multihead_limits, chunked_multihead_map
from abreast.mapping._options import Options, Strategy, checked_options
from abreast.mapping._route import checked_examples, checked_index, route
from abreast.mapping.describe import is_mapped_specially, member_type, split_by_prefix
from abreast.mapping.plan import (
    BlockLayout,
    OverBudget,
    Plan,
    Plans,
    plan_blocks,
    scratch_budget,
    summarize,
)
from abreast.mapping.run import ChunkLoop, ChunkResult, on_auto_axes, tracing_for
