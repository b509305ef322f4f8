"""Which members a layer of many has, how they sort into kinds, and what they share."""

from collections.abc import Hashable
from typing import NamedTuple, cast

from abreast.nn.combinators import LayerLike, Wrapper, as_layer
from abreast.nn.core import Layer, Scope
from abreast.support import checked_count
from abreast.trees import PyTree, positions_of_equals


class Shared(Wrapper):
    """Makes all members of an enclosing layer, such as an `Ensemble`, share one copy of `layer`.

    It crosses the innermost such layer. On an input that all members share, it runs once.

    Args:
        layer: a layer, or a list for a `Serial`.

    Input:
        As for `layer`.

    Output:
        As for `layer`.

    Weights:
        Those of `layer`, with no member axis, under `shared` in the layer of many members. Outside
        any such layer, they are under `layer`.

    >>> from abreast import nn
    >>> import jax
    >>> net = nn.Ensemble([Shared(nn.Dense(4)), nn.Dense(2)], n=3)
    >>> weights = net.init(jax.numpy.ones(5)).weights
    >>> {path: w.shape for path, w in weights.items() if path.endswith("w")}
    {'layer/1/w': (3, 4, 2), 'shared/layer/0/w': (5, 4)}
    """

    has_members = True

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return scope.run_shared(self.layer, x)


class LayerKind(NamedTuple):
    """Equal layers, whose arrays are stacked under one name."""

    name: str
    layer: Layer
    members: tuple[int, ...]


def as_members(argument: str, layers: LayerLike, n: int | None) -> Layer | tuple[Layer, ...]:
    """One layer to be copied `n` times, or with no `n`, one layer for each member."""
    if n is not None:
        checked_count("n", n)
        return as_layer(argument, layers)
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"Give `{argument}` as one layer and `n`, or as a list of at least one.")
    members = tuple(as_layer(argument, layer) for layer in layers)
    for i, layer in enumerate(members):
        if (layer.n_in, layer.n_out) != (members[0].n_in, members[0].n_out):
            raise ValueError(
                f"Member {i} has (n_in, n_out) of {layer.n_in, layer.n_out}, but member 0 has "
                f"{members[0].n_in, members[0].n_out}. All must agree."
            )
    return members


def layer_kinds(owner: Layer, n: int | None) -> list[LayerKind]:
    """The kinds among the sublayers of `owner`; with `n`, each sublayer is a kind of n members."""
    children = [(name.removeprefix("layer/"), cast(Layer, x)) for name, x in owner._children]
    if n is not None:
        kinds = [LayerKind(name, layer, tuple(range(n))) for name, layer in children]
    else:
        alike = positions_of_equals(_with_its_ties(layer) for _, layer in children)
        kinds = [LayerKind(*children[members[0]], members) for members in alike]
    names = ["shared", *(kind.name for kind in kinds)]
    if len(set(names)) < len(names):
        raise ValueError(
            f"Members that differ need different names, other than 'shared': {names[1:]}."
        )
    return kinds


def _with_its_ties(layer: Layer) -> Hashable:
    """Equal layers are of one kind only if what they share is the very same object."""
    return layer, *(id(held.layer) for held in layer._family if isinstance(held, Shared))
