"""The protocol for modules: which types are modules, and which of their leaves are state."""

import contextlib
import dataclasses
import functools
import importlib
import re
import sys
from collections.abc import Callable, Container, Hashable

import jax

from abreast.trees._types import PyTree

# Loaded when a type from the framework is first seen, so that importing abreast imports none.
_ADAPTERS = {"equinox": "abreast.interop.equinox", "flax": "abreast.interop.flax"}
# These must be told of `Members` and of maps, whatever the members are.
_HOSTS = {
    "flax.nnx": "abreast.interop.flax",
    "flax.linen": "abreast.interop._linen_hooks",
    "haiku": "abreast.interop._haiku_hooks",
}
# Contexts that an adapter needs around the trace of every mapped function.
AROUND_TRACES: list[Callable[[], contextlib.AbstractContextManager[object]]] = []
# Each says whether we are inside a framework that names new layers at each call of a function.
NAMES_LAYERS_IN_TURN: list[Callable[[], bool]] = []
# Each is a context around the trace of a loss. It fills a dict with a part of the path of each
# array that a framework reads as state, and with the Linen collection that it is in, if any.
STATE_WATCHERS: list[
    Callable[[dict[str, str | None]], contextlib.AbstractContextManager[object]]
] = []


class Opened:
    """Base of the pytrees that stand in for modules whose own flattening would lose something."""

    def close(self) -> PyTree:
        """The module again."""
        raise NotImplementedError

    def nested(self) -> PyTree:
        """The same leaves in order, with one key for each name on the way to a leaf."""
        raise NotImplementedError

    def mutable_parts(self) -> list[object]:
        """Objects whose identity ties weights together, which no other module may hold."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class NodeRules:
    """What abreast needs to know about one type of pytree node.

    Attributes:
        is_module: whether a map returns such nodes as `Members`.
        is_state: given the key of a child, whether everything under it is state.
        open: turns the node into a faithful pytree, if it is not one already.
        counts_draws: whether it only counts random draws, so that its change may be dropped if
            no result depends on a key.
        refusal: what it is and what to use instead, if it cannot be one of a `Members`.
        is_closed: given its static data, whether a call reads only that and its leaves, and so no
            global. Then an equal one need not be traced again.
        origin: given the path of an array under it, and all paths of the tree, the path that the
            array had before an adapter was put around it.
        notes: facts about the node, fit for JSON, that a saved file keeps beside its arrays.
    """

    is_module: bool = True
    is_state: Callable[[Hashable], bool] = lambda key: False
    open: Callable[[PyTree], Opened] | None = None
    counts_draws: bool = False
    refusal: Callable[[], str | None] = lambda: None
    is_closed: Callable[[PyTree], bool] = lambda static: False
    origin: Callable[[str, Container[str]], str] = lambda path, paths: path
    notes: Callable[[PyTree], object] = lambda node: None


_PLAIN = NodeRules(is_module=False)
# Linen's variables are plain dicts, in which this collection is the state.
_BATCH_STATS = jax.tree_util.DictKey("batch_stats")
_COLLECTIONS = NodeRules(is_module=False, is_state=lambda key: key == _BATCH_STATS)
_rules: dict[type, NodeRules] = {dict: _COLLECTIONS}


def register_node(cls: type, rules: NodeRules) -> None:
    """Applies `rules` to `cls` and its subclasses."""
    _rules[cls] = rules
    rules_for.cache_clear()


@functools.lru_cache(maxsize=4096)
def rules_for(cls: type) -> NodeRules:
    for base in cls.__mro__:
        if adapter := _ADAPTERS.get(base.__module__.partition(".")[0]):
            importlib.import_module(adapter)
    return next((_rules[base] for base in cls.__mro__ if base in _rules), _PLAIN)


def load_adapters() -> None:
    """Those of the frameworks that the program has imported."""
    for host, adapter in _HOSTS.items():
        if host in sys.modules and adapter not in sys.modules:
            importlib.import_module(adapter)


def rules_of(node: object) -> NodeRules:
    cls: type = type(node)
    return rules_for(cls)


def is_adapter(name: str) -> bool:
    """Whether that weight of one of abreast's models is a factor of an `nn.LoRA`."""
    return name.rpartition("/")[2] in ("lora_a", "lora_b")


def is_in_head(name: str) -> bool:
    """Whether that weight is in a classifier's head, which trains whole beside adapters."""
    return bool(re.search(r"(^|/)classifier/lora_(logits|hidden|pooler)/", name))


def is_module(value: object) -> bool:
    """Whether `value` is a framework's module, or any other callable pytree node."""
    cls: type = type(value)
    return rules_for(cls).is_module or (callable(value) and jax.tree_util.is_tree_node(cls))
