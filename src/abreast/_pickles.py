"""The names that pickles give to abreast's classes, which stay the same when a file moves.

Pickle would name the file that defines a class. Setting `__module__` would change that, but it
would also hide the class from doctest, `inspect.getsource` and `typing.get_type_hints`. So each
class gets a reducer instead, which stores its name in `_BY_NAME`.
"""

import copyreg
import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from abreast import models, nn
from abreast.mapping import Members, Plan, Plans
from abreast.mapping.plan._plan import Timing
from abreast.models._bert import Embeddings, Encoder, FirstToken
from abreast.models._checkpoints import Checkpoints, _remembered
from abreast.models._llama import FeedForward, Llama, SelfAttention, TiedEmbedding
from abreast.nn.core import Transformed, _Freezing, fast_eval_shape
from abreast.nn.core._errors import _Text
from abreast.nn.core._settings import _Default
from abreast.searching import Blend, Search
from abreast.searching._folds import Fold
from abreast.searching._form import Form
from abreast.searching._held_out import HeldOut
from abreast.searching._result import Blending
from abreast.training import Run
from abreast.trees import Aside, Identity, LeafKey, Structure, _KindLayout, _Layout
from abreast.trees._layout import _NamedKey

_LAYERS = {name: value for name in nn.__all__ if isinstance(value := getattr(nn, name), _Freezing)}
# Pickles hold these keys, so a key never changes or goes, even if its class is renamed.
_BY_NAME: dict[str, Callable[..., object]] = {
    "abreast.Blend": Blend,
    "abreast.Members": Members,
    "abreast.Plan": Plan,
    "abreast.Run": Run,
    "abreast.Search": Search,
    "abreast.models.Generated": models.Generated,
    "abreast.nn.KVCache": nn.KVCache,
    "abreast.nn.Model": nn.Model,
    **{f"abreast.nn.{name}": layer for name, layer in _LAYERS.items()},
    # What those hold.
    "Aside": Aside,
    "Blending": Blending,
    "Embeddings": Embeddings,
    "Encoder": Encoder,
    "FeedForward": FeedForward,
    "FirstToken": FirstToken,
    "Fold": Fold,
    "Form": Form,
    "HeldOut": HeldOut,
    "LeafKey": LeafKey,
    "Llama": Llama,
    "Plans": Plans,
    "SelfAttention": SelfAttention,
    "Structure": Structure,
    "TiedEmbedding": TiedEmbedding,
    "Timing": Timing,
    "Transformed": Transformed,
    "_Default": _Default,
    "_KindLayout": _KindLayout,
    "_Layout": _Layout,
    "_remembered": _remembered,  # which rebuilds a `Checkpoints`
}
_NAMES = {value: name for name, value in _BY_NAME.items()}

# The files that pickles of releases 0.1.0 and 0.2.0 name, by folder. Later releases add none.
_RELEASED_FILES = {
    "mapping": "_members _plan",
    "mapping/plan": "_plan",
    "models": "_bert _llama",
    "nn": "_activations _attention _combinators _control_flow _control_layers _description _errors "
    "_layer _lift _linear _lora _many _member_kinds _model _normalization _pooling _recurrent "
    "_reversible _scope _shapes _stack_layers _transforms",
    "nn/combinators": "_composition _control _stack",
    "nn/core": "_errors _layer _lift _model _scope _settings _shapes",
    "nn/layers": "_activations _attention _linear _lora _normalization _pooling _recurrent",
    "nn/many": "_ensemble _experts _members _mixed_lora _multihead _repeat _reversible",
    "nn/transforms": "_control_flow _functions",
    "searching": "_blend _folds _held_out _result",
    "training": "_run",
    "trees": "_equality _layout _members _structure",
}
# What those pickles may look for in them.
_RELEASED_NAMES = {
    **{name.rpartition(".")[2]: value for name, value in _BY_NAME.items()},
    **{name: getattr(nn, name) for name in nn.__all__},
    "_Freezing": _Freezing,  # cloudpickle names it for a layer that a notebook defines
    "_NamedKey": _NamedKey,
    "_Text": _Text,
    "_Unhashable": Identity,  # a key for comparisons, which is dropped on loading
    "fast_eval_shape": fast_eval_shape,
    "load_bert": models.load_bert,
    "next_token_loss": models.next_token_loss,
}


def _pickled_class(name: str) -> Callable[..., object]:
    if name not in _BY_NAME:
        raise ValueError(
            f"This pickle holds a {name}, which this version of abreast does not have. Upgrade "
            "abreast to the version that wrote it."
        )
    return _BY_NAME[name]


def _pickled_object(name: str, *args: object) -> object:
    """The object before pickle gives it its state, so no `__init__` runs."""
    maker: Any = _pickled_class(name)
    return maker.__new__(maker, *args) if isinstance(maker, type) else maker(*args)


# These two are all that a pickle imports, and it finds them in the package itself.
_pickled_class.__module__ = _pickled_object.__module__ = "abreast"


def _reduce_object(value: object) -> tuple[Any, ...]:
    """What pickle would store anyway, with a name in place of the class."""
    reduced = value.__reduce_ex__(2)
    assert isinstance(reduced, tuple)
    maker, args, *rest = reduced
    if maker not in _NAMES:  # it is the usual `__newobj__`, which takes the class first
        maker, *args = args
    return _pickled_object, (_NAMES[maker], *args), *rest


def _reduce_layer_class(cls: type) -> str | tuple[Any, ...]:
    """A string leaves a layer of the user's to pickle's own way of naming classes."""
    return (_pickled_class, (_NAMES[cls],)) if cls in _NAMES else cls.__qualname__


def _released(name: str) -> object:
    """The `__getattr__` of each released file, for what has left it."""
    if name not in _RELEASED_NAMES:
        raise AttributeError(f"This module of abreast has no attribute {name!r}.")
    return _RELEASED_NAMES[name]


def register_pickled_names() -> None:
    """Makes new pickles hold the stable names, and lets those of the releases find their files."""
    # Reducing the class of a layer serves its instances, and a config that holds the class too.
    copyreg.pickle(_Freezing, _reduce_layer_class)
    for cls in (*_NAMES, Checkpoints):
        if type(cls) is not _Freezing and isinstance(cls, type):
            copyreg.pickle(cls, _reduce_object)
    for folder, files in _RELEASED_FILES.items():
        for file in files.split():
            # An import needs each package on the way, even one that is gone.
            for path in itertools.accumulate(["abreast", *folder.split("/"), file], "{}.{}".format):
                module = sys.modules.setdefault(path, ModuleType(path))
            vars(module)["__getattr__"] = _released
