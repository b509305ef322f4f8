"""One trace for the configs whose function differs only in floats, where that changes no result."""

from abreast.searching.floats._checking import reached_from
from abreast.searching.floats._column import Unlike
from abreast.searching.floats._family import Family, families_of
