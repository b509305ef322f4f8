"""The names of the types that all folders use."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

PyTree = Any
ArrayValue = jax.Array | np.ndarray | np.generic
ArrayOrShape = ArrayValue | jax.ShapeDtypeStruct
PathPredicate = Callable[[str], bool]
