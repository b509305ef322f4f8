"""From configs to a saved ensemble. Internal: the public names are those that `abreast` exports."""

from abreast.searching._blend import Blend
from abreast.searching._result import Search
from abreast.searching._search import search
from abreast.searching._sweep import sweep
