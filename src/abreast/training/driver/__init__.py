"""The driver, which advances each member's state by a pure step."""

from abreast.training.driver._arrays import array_names, cast_like, named_leaves, stored
from abreast.training.driver._block import Block, joined_rows
from abreast.training.driver._callback import Epoch
from abreast.training.driver._cohort import Cohort, Either
from abreast.training.driver._driver import Driver, Part, Started
from abreast.training.driver._lanes import Lanes, in_callers_settings
from abreast.training.driver._ledger import Goal, Ledger, Mode, lengths_in
from abreast.training.driver._pack import Call, Pack
from abreast.training.driver._placement import Placement, on_any_process
from abreast.training.driver._roles import Roles, find_roles, member_types, roles_in, trains_alone
from abreast.training.driver._roster import Roster, Seeds, rows_of
from abreast.training.driver._state import (
    Averages,
    Common,
    Constants,
    Named,
    Own,
    Rows,
    State,
    as_reported,
    mean_over_steps,
)
