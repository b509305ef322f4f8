"""What a layer, a model and a scope are, and how a layer runs."""

from abreast.nn.core._initializing import create, declare_for_creation
from abreast.nn.core._layer import BALANCE_LOSS, Layer, Transformed, checked_layer, pack, unpack
from abreast.nn.core._lift import lift
from abreast.nn.core._model import Model
from abreast.nn.core._paths import Paths, is_under, join
from abreast.nn.core._scope import Arrays, Initializer, Level, MemberTrace, Scope
from abreast.nn.core._settings import Description
from abreast.nn.core._shapes import eval_shape, fast_eval_shape, shapes_only
