"""The mapping engine and its maps. Internal: the public names are those `abreast` exports."""

from abreast.mapping._analysis import own_outputs
from abreast.mapping._arguments import split_by_prefix
from abreast.mapping._blocks import Blocks, plan_blocks
from abreast.mapping._budget import OverBudget, scratch_budget
from abreast.mapping._convolution import run_with_fast_convolutions
from abreast.mapping._engine import current_backend
from abreast.mapping._explain import explain
from abreast.mapping._jaxprs import evaluate, inline_jits, trace
from abreast.mapping._maps import map, vmap
from abreast.mapping._multihead import check_multihead_limits, chunked_multihead_map
from abreast.mapping._options import Options, Strategy, checked_count, checked_options
from abreast.mapping._plan import Plan, format_table, summarize
from abreast.mapping._random_bits import fold_in_each, run_with_fast_random_bits
from abreast.mapping._repeated import RepeatedMap
from abreast.mapping._route import route
from abreast.mapping._samplers import Sampler, run_on_host_keys
from abreast.mapping._sharding import on_auto_axes, tracing_for
from abreast.mapping._sizes import format_bytes, parse_bytes
from abreast.mapping._staging import Staged, call_compiled, stage
from abreast.mapping._tracing import member_type

__all__ = [
    "Blocks",
    "Options",
    "OverBudget",
    "Plan",
    "RepeatedMap",
    "Sampler",
    "Staged",
    "Strategy",
    "call_compiled",
    "check_multihead_limits",
    "checked_count",
    "checked_options",
    "chunked_multihead_map",
    "current_backend",
    "evaluate",
    "explain",
    "fold_in_each",
    "format_bytes",
    "format_table",
    "inline_jits",
    "map",
    "member_type",
    "on_auto_axes",
    "own_outputs",
    "parse_bytes",
    "plan_blocks",
    "route",
    "run_on_host_keys",
    "run_with_fast_convolutions",
    "run_with_fast_random_bits",
    "scratch_budget",
    "split_by_prefix",
    "stage",
    "summarize",
    "trace",
    "tracing_for",
    "vmap",
]
