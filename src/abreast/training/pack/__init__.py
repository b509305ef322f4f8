"""The second stage: from groups to padded programs, and the store of their members' arrays.

It knows nothing of losses or optimizers.
"""

from abreast.training.pack._pack import Pack, pack_groups
from abreast.training.pack._store import PADDING, Block, Store
