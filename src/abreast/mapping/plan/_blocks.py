"""Cutting the members of a repeated map into equal blocks, which cores take in turn.

The size never depends on the number of cores.
"""

import functools
import math
from typing import NamedTuple

from jax.extend.core import Jaxpr

from abreast.mapping._options import Options
from abreast.mapping.plan._plan import Schedule
from abreast.mapping.plan._prediction import Derivative, predict_seconds
from abreast.programs import Hardware, Profile, profile

_CALL_SECONDS = 1e-2  # beside which the Python around a call is small
_NEARLY = 1.1  # as fast; small blocks share the cores more evenly, and spare stopped members
_WORTH_A_LOOP = 1.3  # one over the members of a block takes half as long again to compile
_MANY_BLOCKS = 8


class BlockLayout(NamedTuple):
    """How a repeated map is cut.

    Attributes:
        size: the members in a block.
        is_parallel: whether blocks may run side by side.
        chunk: the members that a block runs at once; None leaves that to the planner.
        has_convolutions: whether most of the arithmetic is in those.
    """

    size: int
    is_parallel: bool
    reason: str | None = None
    chunk: int | None = None
    has_convolutions: bool = False


def plan_blocks(
    program: Jaxpr,
    own: int,
    members: int,
    repeats: int,
    options: Options,
    is_packed: bool,
    hardware: Hardware,
) -> BlockLayout:
    """For a CPU. The first `own` inputs are a member's, and a call does it `repeats` times."""
    if program.effects or (options.strategy == "vmap" and options.chunk is None):
        return BlockLayout(members, False)
    if options.chunk is not None:
        size = math.ceil(members / math.ceil(members / options.chunk))
        return BlockLayout(size, False, f"a chunk of {options.chunk} was given")
    work = profile(program, [i < own for i in range(len(program.invars))])
    seconds_each = functools.partial(_seconds_each, work, hardware.for_one_core())
    most = max(1, options.memory / max(1, work.live_bytes)) if options.memory else math.inf
    by_chunk = {2**power: seconds_each(2**power) for power in range(13) if 2**power <= most}
    best = min(by_chunk.values())
    batched = min(chunk for chunk, seconds in by_chunk.items() if seconds <= _NEARLY * best)
    wanted = max(batched, round(_CALL_SECONDS / max(repeats * best, 1e-9)))
    size = _block_size(members, wanted)
    if is_packed:  # a later sweep has another number of members in this pack, and can reuse this
        size = min(2 ** math.floor(math.log2(wanted)), 2 ** math.ceil(math.log2(members)))
    has_convolutions = 2 * work.convolution_flops > work.flops
    is_free = options.strategy == "auto" and size > 1 and not has_convolutions
    is_one_step = is_free and seconds_each(size) <= _WORTH_A_LOOP * best
    reason = "small members run at once" if is_one_step else None
    if size < members:
        reason = f"cores take blocks of {size} in turn"
    return BlockLayout(size, True, reason, size if is_one_step else None, has_convolutions)


def _seconds_each(work: Profile, hardware: Hardware, size: int) -> float:
    """For a member of a block that runs in one step."""
    schedule = Schedule((size,), (size,), convolutions="fitted")
    shared = work.shared_flops / hardware.rates.flops  # done again for each block
    return (predict_seconds(work, schedule, Derivative(), hardware) + shared) / size


def _block_size(members: int, wanted: int) -> int:
    """Near `wanted`, with little padding. A few blocks are a power of two, as a few cores are."""
    count = max(1, members // wanted)
    if count < _MANY_BLOCKS:
        count = 2 ** math.ceil(math.log2(count))
    return math.ceil(members / count)
