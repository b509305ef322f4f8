"""Cutting the members of a repeated map into equal blocks, which cores take in turn.

The size never depends on the number of cores, so neither do the results.
"""

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr

from abreast.mapping._analysis import Profile, profile
from abreast.mapping._options import Options

_CALL_SECONDS = 1e-3  # beside which the Python around a call is small
_OPERATION_BYTES = 4 << 10  # likewise, for the start of one operation
_FLOPS, _BYTES = 6e10, 4e10  # a second, on one core


class Blocks(NamedTuple):
    """The members in a block, whether blocks may run side by side, and why."""

    size: int
    is_parallel: bool
    reason: str | None = None


def plan_blocks(program: Jaxpr, own: int, members: int, repeats: int, options: Options) -> Blocks:
    """For a CPU. The first `own` inputs are a member's, and a call does it `repeats` times."""
    if program.effects or (options.strategy == "vmap" and options.chunk is None):
        return Blocks(members, False)
    if options.chunk is not None:
        return Blocks(_even(members, options.chunk), False, f"a chunk of {options.chunk} was given")
    work = profile(program, [i < own for i in range(len(program.invars))])
    size = _even(members, _smallest_efficient(work, repeats))
    if size == members:
        return Blocks(size, True)
    return Blocks(size, True, f"each core takes blocks of {size} in turn")


def _smallest_efficient(work: Profile, repeats: int) -> int:
    seconds = repeats * (work.flops / _FLOPS + work.value_bytes / _BYTES)
    for_the_call = _CALL_SECONDS / max(seconds, 1e-9)
    for_operations = _OPERATION_BYTES * work.operations / max(work.value_bytes, 1)
    # Work that is the same for all members is done again for each block.
    for_shared_work = 8 * work.shared_flops / max(work.flops, 1)
    return max(1, round(for_the_call), round(for_operations), round(for_shared_work))


def _even(members: int, most: int) -> int:
    """The size, up to `most`, that leaves the last block the least padding."""
    return math.ceil(members / math.ceil(members / most))
