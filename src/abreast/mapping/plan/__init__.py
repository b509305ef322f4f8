"""From a `Job` to the schedule of each of its tasks."""

from abreast.mapping.plan._blocks import BlockLayout, plan_blocks
from abreast.mapping.plan._budget import OverBudget, hold_to_budget, needs_probe, scratch_budget
from abreast.mapping.plan._hazards import can_stand_in_a_rule, copies_leave_a_trace
from abreast.mapping.plan._plan import Plan, Plans, Schedule, summarize
from abreast.mapping.plan._planner import Planner
from abreast.mapping.plan._tuning import tuned
