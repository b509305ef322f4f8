"""What a layer, a model and a scope are, and how a layer runs."""

from abreast.nn.core._declaring import declare_for_creation
from abreast.nn.core._frames import Arrays, Initializer
from abreast.nn.core._initializing import create
from abreast.nn.core._layer import Layer, Transformed, checked_layer, pack, unpack
from abreast.nn.core._lift import Lifted, ScopeFunction, lift
from abreast.nn.core._model import Model
from abreast.nn.core._paths import is_under, join
from abreast.nn.core._runnable import BALANCE_LOSS, Runnable
from abreast.nn.core._scope import Scope
from abreast.nn.core._settings import _Freezing
from abreast.nn.core._shapes import eval_shape, fast_eval_shape, shapes_only
