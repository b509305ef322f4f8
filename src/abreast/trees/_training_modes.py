"""Layers with a training mode: switching it off, and noting how a traced function ran them."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax

from abreast.trees._base_members import BaseMembers, from_kinds, kinds_of
from abreast.trees._modules import load_adapters, rules_of
from abreast.trees._structure import flatten
from abreast.trees._types import PyTree

# For each framework's base class, what gives a copy of a module in inference mode.
INFERENCE_MODES: dict[type, Callable[[PyTree], PyTree]] = {}


def in_inference_mode(member: PyTree) -> PyTree:
    """`member` with its NNX and Equinox modules in inference mode. It is itself left as it is."""
    load_adapters()

    def switch_of(node: PyTree) -> Callable[[PyTree], PyTree] | None:
        rules_of(node)  # which loads its framework's adapter
        return next((fn for cls, fn in INFERENCE_MODES.items() if isinstance(node, cls)), None)

    def is_switched(node: PyTree) -> bool:
        return isinstance(node, BaseMembers) or switch_of(node) is not None

    def switched(node: PyTree) -> PyTree:
        if not isinstance(node, BaseMembers):
            return switch(node) if (switch := switch_of(node)) else node
        kinds = kinds_of(node)
        structures = (flatten(in_inference_mode(k.structure.build(k.arrays)))[0] for k in kinds)
        pairs = zip(kinds, structures, strict=True)
        return from_kinds(type(node), [dataclasses.replace(k, structure=s) for k, s in pairs])

    if not any(map(is_switched, jax.tree.leaves(member, is_switched))):
        return member
    return jax.tree.map(switched, member, is_leaf=is_switched)


class LayerMode(NamedTuple):
    """One run of a layer that has a training mode.

    Attributes:
        purpose: what needs that mode, such as "Dropout".
        weights_before: how many weights its model had asked for until then.
    """

    purpose: str
    path: str
    weights_before: int


@dataclasses.dataclass
class ModelCall:
    """One call of one of abreast's models.

    Attributes:
        training: as the caller gave it; None if the caller said nothing.
        asked_for: the path of each weight, in the order that layers asked for them.
    """

    weights: Mapping[str, jax.Array]
    training: bool | None
    asked_for: list[str] = dataclasses.field(default_factory=list)
    layers: list[LayerMode] = dataclasses.field(default_factory=list)


_calls = contextvars.ContextVar[list[ModelCall] | None]("calls", default=None)
_current = contextvars.ContextVar[ModelCall | None]("current", default=None)


@contextlib.contextmanager
def noting_calls() -> Iterator[list[ModelCall]]:
    """Collects the calls of abreast's models."""
    calls: list[ModelCall] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


@contextlib.contextmanager
def model_call(weights: Mapping[str, jax.Array], training: bool | None) -> Iterator[None]:
    if (calls := _calls.get()) is None:
        yield
        return
    calls.append(ModelCall(weights, training))
    token = _current.set(calls[-1])
    try:
        yield
    finally:
        _current.reset(token)


def note_weight(path: str) -> None:
    if call := _current.get():
        call.asked_for.append(path)


def note_mode(purpose: str, path: str) -> None:
    if call := _current.get():
        call.layers.append(LayerMode(purpose, path, len(call.asked_for)))
