"""Members as pytrees. Internal: the public names are those that `abreast` exports."""

from abreast.trees._arrays import (
    as_key,
    as_weak,
    interleave,
    stack_arrays,
    take_row,
    take_rows,
    take_traced_rows,
)
from abreast.trees._base_members import (
    BaseMembers,
    check_predicate,
    check_same_shared,
    from_kinds,
    kinds_of,
    with_arrays,
)
from abreast.trees._devices import (
    checked_mesh,
    from_host,
    member_devices,
    member_sharding,
    to_host,
    with_auto_axes,
)
from abreast.trees._equality import (
    Aside,
    Identity,
    leaves_nothing_out,
    named_globals,
    package_of,
    static_key,
    whole_state,
)
from abreast.trees._from_keys import can_call_again, draws_as_in_a_loop
from abreast.trees._kinds import Kind, check_shared_equal, positions_of_equals, sort_into_kinds
from abreast.trees._layout import BARE_ARRAY, LeafKey, _KindLayout, _Layout
from abreast.trees._leaves import (
    describe,
    is_array,
    is_inexact,
    is_inexact_type,
    is_key,
    is_number,
    signature,
    unwrapped,
)
from abreast.trees._member_types import member_types, trains_alone, type_of_a_row, whole_type
from abreast.trees._modules import (
    AROUND_TRACES,
    NAMES_LAYERS_IN_TURN,
    STATE_WATCHERS,
    NodeRules,
    Opened,
    is_adapter,
    is_in_head,
    is_module,
    load_adapters,
    register_node,
    rules_for,
    rules_of,
)
from abreast.trees._partition import combine, partition
from abreast.trees._stacking import listed, stack, unstack
from abreast.trees._structure import Structure, first_difference, flatten, node_types
from abreast.trees._training_modes import (
    INFERENCE_MODES,
    LayerMode,
    ModelCall,
    in_inference_mode,
    model_call,
    note_mode,
    note_weight,
    noting_calls,
)
from abreast.trees._types import ArrayOrShape, ArrayValue, PathPredicate, PyTree
