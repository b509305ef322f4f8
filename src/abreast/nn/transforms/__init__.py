"""JAX's transforms, for functions of a scope."""

from abreast.nn.transforms._control_flow import cond, scan, switch
from abreast.nn.transforms._functions import remat
