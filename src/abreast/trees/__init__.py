"""Members as pytrees. Internal: the public names are those that `abreast` exports."""

from abreast.trees._arrays import (
    as_key,
    as_weak,
    interleave,
    is_key,
    stack_arrays,
    take_row,
    take_rows,
)
from abreast.trees._creation import draws_as_in_a_loop
from abreast.trees._devices import (
    checked_mesh,
    from_host,
    member_devices,
    member_sharding,
    to_host,
    with_auto_axes,
)
from abreast.trees._equality import Identity, named_globals, static_key
from abreast.trees._inference import note_mode, noting_modes
from abreast.trees._kinds import Kind, PathPredicate, check_shared_equal, sort_into_kinds
from abreast.trees._members import (
    LeafKey,
    Members,
    check_predicate,
    from_kinds,
    kinds_of,
    with_arrays,
)
from abreast.trees._modules import (
    COLLECTIONS,
    NodeRules,
    Opened,
    PyTree,
    is_module,
    register_node,
    rules_for,
)
from abreast.trees._partition import combine, partition
from abreast.trees._stacking import listed, stack, unstack
from abreast.trees._structure import (
    Structure,
    describe,
    first_difference,
    flatten,
    is_array,
    is_inexact,
    is_number,
    node_types,
    signature,
)

__all__ = [
    "COLLECTIONS",
    "Identity",
    "Kind",
    "LeafKey",
    "Members",
    "NodeRules",
    "Opened",
    "PathPredicate",
    "PyTree",
    "Structure",
    "as_key",
    "as_weak",
    "check_predicate",
    "check_shared_equal",
    "checked_mesh",
    "combine",
    "describe",
    "draws_as_in_a_loop",
    "first_difference",
    "flatten",
    "from_host",
    "from_kinds",
    "interleave",
    "is_array",
    "is_inexact",
    "is_key",
    "is_module",
    "is_number",
    "kinds_of",
    "listed",
    "member_devices",
    "member_sharding",
    "named_globals",
    "node_types",
    "note_mode",
    "noting_modes",
    "partition",
    "register_node",
    "rules_for",
    "signature",
    "sort_into_kinds",
    "stack",
    "stack_arrays",
    "static_key",
    "take_row",
    "take_rows",
    "to_host",
    "unstack",
    "with_arrays",
    "with_auto_axes",
]
