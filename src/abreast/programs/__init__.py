"""Traced programs: tracing, editing, comparing and caching them."""

from abreast.programs._cache import cached, cached_for, call_compiled, clear_caches
from abreast.programs._costs import STORED_SHARE, Product, Profile, Window, profile, size_in_bytes
from abreast.programs._dependence import members_part_ways, only_calls, own_outputs, own_results
from abreast.programs._fingerprint import Fingerprint
from abreast.programs._fixed_draws import refusing_draws
from abreast.programs._gradients import (
    FlatFunction,
    Tangents,
    moving,
    of_some,
    pull_back,
    push_forward,
)
from abreast.programs._hardware import Hardware, count_cores, hardware_of
from abreast.programs._jax_versions import (
    HAS_PRODUCT_LIBRARY,
    THREAD_SETTINGS,
    callers,
    has_batching_rule,
    is_checking_values,
    operation_name,
    types_with_vmap_rule,
)
from abreast.programs._jaxprs import (
    LOWERED_AS,
    constants_in,
    equations_under,
    inline_jits,
    inner_jaxprs,
    rewrite,
    shape_of,
    type_of,
    zero_outputs,
)
from abreast.programs._primitives import (
    CALLS,
    ELEMENTWISE,
    Effect,
    effects_of,
    has_checks,
    is_callback,
    is_debug_output,
    is_opaque,
    needs_member_order,
    only_prints,
)
from abreast.programs._rule_state import LIBRARIES
from abreast.programs._sizing import sizable, with_sizes
from abreast.programs._tracing import Staged, evaluate, stage, trace
from abreast.programs._users_rules import (
    derivative_by_users_rule,
    has_users_rule,
    is_library_code,
    programs_in_rule,
)
