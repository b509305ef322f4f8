"""Cutting the members of a repeated map into equal blocks, which cores take in turn.

A block runs a chunk of members at a time. The chunk, which decides the arithmetic, never depends on
the number of cores, so neither do the results.
"""

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr

from abreast.mapping._analysis import Profile, profile
from abreast.mapping._options import Options
from abreast.mapping._planner import LARGE_CONVOLUTIONS

_SHORTEST_CALL = 1e-3  # seconds; beside less, the Python around a call is no longer small
_LONGEST_CALL = 0.05  # more gains nothing, and holds more scratch
_BLOCKS_A_CORE = 4  # so that the cores end together, and stopped members soon free a block
_OPERATION_BYTES = 12 << 10  # beside which the start of one operation is small
_FLOPS, _BYTES = 6e10, 4e10  # a second, on one core


class Blocks(NamedTuple):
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
    program: Jaxpr, own: int, members: int, repeats: int, cores: int, options: Options
) -> Blocks:
    """For a CPU. The first `own` inputs are a member's, and a call does it `repeats` times."""
    if program.effects or (options.strategy == "vmap" and options.chunk is None):
        return Blocks(members, False)
    if options.chunk is not None:
        return Blocks(_even(members, options.chunk), False, f"a chunk of {options.chunk} was given")
    work = profile(program, [i < own for i in range(len(program.invars))])
    is_free = options.strategy == "auto"
    chunk = _even(members, _smallest_efficient(work)) if is_free else 1
    seconds = chunk * repeats * (work.flops / _FLOPS + work.value_bytes / _BYTES)
    size = min(members, chunk * _chunks_in_a_block(math.ceil(members / chunk), seconds, cores))
    reason = f"cores take blocks of {size} in turn" if size < members else "one block is enough"
    has_convolutions = 2 * work.convolution_flops > work.flops
    return Blocks(size, True, reason, chunk if is_free else None, has_convolutions)


def _smallest_efficient(work: Profile) -> int:
    if work.convolution_flops >= LARGE_CONVOLUTIONS:
        return 1
    for_operations = _OPERATION_BYTES * work.operations / max(work.value_bytes, 1)
    # Work that is the same for all members is done again for each chunk.
    for_shared_work = 8 * work.shared_flops / max(work.flops, 1)
    return max(1, round(for_operations), round(for_shared_work))


def _chunks_in_a_block(chunks: int, seconds: float, cores: int) -> int:
    """`seconds` is a guess at one chunk's time."""
    seconds = max(seconds, 1e-9)
    most = min(chunks // (_BLOCKS_A_CORE * cores), int(_LONGEST_CALL / seconds))
    most = min(chunks, max(1, most, round(_SHORTEST_CALL / seconds)))

    def busiest_core(count: int) -> int:
        return count * math.ceil(math.ceil(chunks / count) / cores)

    return chunks if most == chunks else min(range(most, most // 2, -1), key=busiest_core)


def _even(members: int, most: int) -> int:
    """The size, up to `most`, that leaves the last part the least padding."""
    return math.ceil(members / math.ceil(members / most))
