"""The driver, which advances each member's state by a pure step."""

from abreast.training.driver._block import Block, joined, rows_in_order
from abreast.training.driver._cohort import Call, Cohort
from abreast.training.driver._driver import Driver, Part, Started
from abreast.training.driver._epoch import Epoch
from abreast.training.driver._keys import member_keys
from abreast.training.driver._lanes import Lanes, in_callers_settings
from abreast.training.driver._ledger import Goal, Ledger, Mode, checked_goal
from abreast.training.driver._placement import Placement
from abreast.training.driver._roles import (
    Roles,
    arrays_after,
    find_roles,
    trains_alone,
    type_of_a_row,
)
from abreast.training.driver._state import (
    Common,
    Constants,
    Named,
    State,
    array_names,
    as_reported,
    cast_like,
    mean_over_steps,
    named_leaves,
    select,
    stored,
)
from abreast.training.driver._warning import warn
