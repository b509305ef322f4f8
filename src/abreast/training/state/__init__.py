"""What all stages share: a member's state, where it lives, and the threads that work on it."""

from abreast.training.state._arrays import (
    array_names,
    cast_like,
    joined,
    named_leaves,
    select,
    stored,
    stored_types,
    taken,
    with_keys,
    with_rows,
)
from abreast.training.state._goal import Goal, checked_goal
from abreast.training.state._placement import Placement, aligned_empty, on_any_process
from abreast.training.state._state import (
    MASTER,
    ROW_OF,
    STEP,
    WEIGHT_SCALE,
    Averages,
    Constants,
    Inputs,
    Named,
    State,
    Status,
    added,
    as_reported,
    with_step,
)
from abreast.training.state._threads import ThreadPool, in_callers_settings
