"""The third stage: from a pack to compiled calls that advance a block of members.

It knows nothing of members as objects.
"""

from abreast.training.compile._compiled import CompiledPack, compile_packs, needs_host
