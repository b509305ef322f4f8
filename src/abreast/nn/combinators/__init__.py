"""Layers that arrange other layers."""

from abreast.nn.combinators._composition import LayerLike, as_layer
from abreast.nn.combinators._control import Wrapper
