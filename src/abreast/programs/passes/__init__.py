"""Exact rewrites of programs, which give the same values sooner."""

from abreast.programs.passes._convolution import run_with_fast_convolutions, with_convolutions_as
from abreast.programs.passes._convolution_forms import (
    SMALL_PATCH_ELEMENTS,
    WIDE_FEATURES,
    Form,
    suits_strips,
)
from abreast.programs.passes._equivalents import with_derivative_from
from abreast.programs.passes._hoisting import hoist_shared_work
from abreast.programs.passes._host_draws import Sampler, fold_in_each, run_on_host_keys
from abreast.programs.passes._host_runs import drawing_on_host
from abreast.programs.passes._kept_rules import (
    run_with_rules_kept,
    with_rules_aligned,
    with_rules_kept,
)
from abreast.programs.passes._random_bits import (
    bits_at,
    draws_by_position,
    keys_at,
    run_with_fast_random_bits,
    with_fast_random_bits,
)
from abreast.programs.passes._undoing import changes, is_only_written, run_with_log, undone
from abreast.programs.passes._unfused import unfused
from abreast.programs.passes._weight_gradients import with_fast_weight_gradients
