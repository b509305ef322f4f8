"""Cutting the members of a repeated map into equal blocks, which cores take in turn.

The size never depends on the number of cores, so neither do the results.
"""

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr

from abreast.mapping._options import Options
from abreast.mapping.plan._planner import LARGE_CONVOLUTIONS
from abreast.programs import BYTES_A_SECOND, FLOPS_A_SECOND, Profile, profile

_CALL_SECONDS = 5e-3  # beside which the Python around a call is small
_OPERATION_BYTES = 12 << 10  # likewise, for the start of one operation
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
    program: Jaxpr, own: int, members: int, repeats: int, options: Options, is_packed: bool
) -> BlockLayout:
    """For a CPU. The first `own` inputs are a member's, and a call does it `repeats` times."""
    if program.effects or (options.strategy == "vmap" and options.chunk is None):
        return BlockLayout(members, False)
    if options.chunk is not None:
        size = math.ceil(members / math.ceil(members / options.chunk))
        return BlockLayout(size, False, f"a chunk of {options.chunk} was given")
    work = profile(program, [i < own for i in range(len(program.invars))])
    batched = _worth_batching(work)
    wanted = max(batched, _worth_a_call(work, repeats))
    size = _block_size(members, wanted)
    if is_packed:  # a later sweep has another number of members in this pack, and can reuse this
        size = min(2 ** math.floor(math.log2(wanted)), 2 ** math.ceil(math.log2(members)))
    # A loop over the members of a block takes half as long again to compile.
    is_one_step = options.strategy == "auto" and batched > 1 and size <= 2 * batched
    reason = "small members run at once" if is_one_step else None
    if size < members:
        reason = f"cores take blocks of {size} in turn"
    has_convolutions = 2 * work.convolution_flops > work.flops
    return BlockLayout(size, True, reason, size if is_one_step else None, has_convolutions)


def _worth_batching(work: Profile) -> int:
    if work.convolution_flops >= LARGE_CONVOLUTIONS:
        return 1
    for_operations = _OPERATION_BYTES * work.operations / max(work.value_bytes, 1)
    # Work that is the same for all members is done again for each block.
    for_shared_work = 8 * work.shared_flops / max(work.flops, 1)
    return max(1, round(for_operations), round(for_shared_work))


def _worth_a_call(work: Profile, repeats: int) -> int:
    seconds = repeats * (work.flops / FLOPS_A_SECOND + work.value_bytes / BYTES_A_SECOND)
    return round(_CALL_SECONDS / max(seconds, 1e-9))


def _block_size(members: int, wanted: int) -> int:
    """Near `wanted`, with little padding. A few blocks are a power of two, as a few cores are."""
    count = max(1, members // wanted)
    if count < _MANY_BLOCKS:
        count = 2 ** math.ceil(math.log2(count))
    return math.ceil(members / count)
