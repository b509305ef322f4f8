"""Merging programs that differ in sizes, numbers and elementwise work into one padded program."""

from abreast.programs.packs._classes import Candidate, SizeClass, sort_into_packs
from abreast.programs.packs._padding import (
    Bounds,
    looked_up,
    padded_shape,
    resized,
    resized_on_host,
)
from abreast.programs.packs._sketch import (
    Sketch,
    can_pack_now,
    in_turns,
    own_number,
    run_sketches,
    without_padding,
)
