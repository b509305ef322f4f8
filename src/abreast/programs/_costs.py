"""The work in one member's program: its products, and the bytes of its other values."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, primitives

from abreast.programs._dependence import Loops, only_calls, own_outputs
from abreast.programs._jax_versions import opened, scan_counts
from abreast.programs._jaxprs import Atom, inner_jaxprs, shape_of, type_of, variables
from abreast.support import guessed

# Operations whose results XLA folds into their consumers instead of storing them.
VIEWS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "iota", "stop_gradient", "copy", "transpose"}
)
# Their names begin so if each runs as a kernel of its own, into which elementwise work is fused.
_KERNELS = "reduce", "arg", "cum", "sort", "top_k", "concatenate", "gather", "scatter", "dynamic"
_DRAWS, _KERNELS_A_DRAW = ("random_bits", "random_split", "random_fold_in"), 8
STORED_SHARE = 0.2  # of a program's values; XLA fuses the others into what reads them

# For each shape, the flops or bytes for one of its elements. Loops come first, as axes.
_ByShape = collections.Counter[tuple[int, ...]]


class Window(NamedTuple):
    """What a convolution has beside the sizes of a product. All shapes are those of one group.

    Attributes:
        images: its input, as `(examples, *space, features)`.
        taps: the space of its kernel.
        positions: that of its result.
        outputs: the features of that.
        is_plain: whether it has no strides and no dilation.
    """

    images: tuple[int, ...]
    taps: tuple[int, ...]
    positions: tuple[int, ...]
    outputs: int
    groups: int
    is_plain: bool
    itemsize: int

    @property
    def patch_elements(self) -> int:
        """Of its input, with the view of every tap stored."""
        return math.prod((self.images[0], *self.positions, *self.taps, self.images[-1]))

    @property
    def patch_bytes(self) -> int:
        """Of all groups."""
        return self.groups * self.patch_elements * self.itemsize


class Product(NamedTuple):
    """A matrix product or a convolution that has an own operand.

    Attributes:
        flops: of one run, as are the bytes.
        repeats: how often the loops around it run it.
        own_bytes: of its own operands.
        shared_bytes: of its shared operand, if it has one. Batching then makes one wide product.
        result_bytes: of its result.
        is_transposed: whether the shared operand is the first, so that the members' axis comes to
            stand inside the other and the result.
    """

    flops: int
    repeats: int
    own_bytes: int
    shared_bytes: int
    result_bytes: int
    is_transposed: bool
    window: Window | None


@dataclasses.dataclass
class Profile:
    """The work of one member. "Own" values differ between members; "shared" ones do not.

    Attributes:
        products: those that have an own operand.
        shared_flops: in products that are the same for every member.
        value_bytes: written to own intermediate values, counting loop iterations.
        step_bytes: the same, counting each loop body once.
        elementwise_bytes: the part of `value_bytes` that needs no kernel of its own.
        unwritten_bytes: the rest of the arrays that are updated in place, counting loop
            iterations. A gradient may have to keep every version of them.
        live_bytes: the most own values that are needed at one time, if no gradient is taken.
        operations: how many own operations give those values, counting loop iterations.
        kernels: how many of those are started apart.
        input_bytes: of its own inputs.
        flops_by_shape: `flops`, split by the axes that they grow with.
        bytes_by_shape: likewise, `value_bytes`.
    """

    products: list[Product] = dataclasses.field(default_factory=list)
    shared_flops: int = 0
    value_bytes: int = 0
    step_bytes: int = 0
    elementwise_bytes: int = 0
    unwritten_bytes: int = 0
    live_bytes: int = 0
    operations: int = 0
    kernels: int = 0
    input_bytes: int = 0
    flops_by_shape: _ByShape = dataclasses.field(default_factory=collections.Counter)
    bytes_by_shape: _ByShape = dataclasses.field(default_factory=collections.Counter)

    @property
    def flops(self) -> int:
        return sum(product.flops * product.repeats for product in self.products)

    @property
    def convolution_flops(self) -> int:
        return sum(product.flops * product.repeats for product in self.products if product.window)

    def resized(self, lengths: Mapping[int, int]) -> tuple[int, int]:
        """Its `flops` and `value_bytes` if each length in `lengths` became the one given there."""

        def total(by_shape: _ByShape) -> int:
            return sum(
                each * math.prod(map(lengths.get, shape, shape)) for shape, each in by_shape.items()
            )

        return total(self.flops_by_shape), total(self.bytes_by_shape)


def size_in_bytes(atom: Atom) -> int:
    aval = type_of(atom)  # a token has no dtype
    return (
        int(math.prod(guessed(aval.shape)) * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0
    )


def profile(jaxpr: Jaxpr, own_inputs: Sequence[bool]) -> Profile:
    pairs = zip(jaxpr.invars, own_inputs, strict=True)
    found = Profile(input_bytes=sum(size_in_bytes(var) for var, own in pairs if own))
    own_values: set[Var] = set()
    own_outputs(jaxpr, own_inputs, functools.partial(_count, found, own_values))
    found.live_bytes = _live_bytes(jaxpr, own_values, ())
    return found


def _live_bytes(jaxpr: Jaxpr, own_values: set[Var], carried: Sequence[Var]) -> int:
    """A value lives from its equation to the last that reads it.

    An update takes over the memory of an array that nothing reads later, if the program made that
    array or a loop carries it. Any other input is the caller's, and has to be copied.
    """
    last_reader = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in variables(eqn.invars)}
    last_reader |= dict.fromkeys(variables(jaxpr.outvars), len(jaxpr.eqns))
    held = dict.fromkeys(own_values.intersection(carried), 0)  # the loop's results count them
    freed, live, most = [0] * (len(jaxpr.eqns) + 1), 0, 0
    for i, eqn in enumerate(jaxpr.eqns):
        bodies = (_live_bytes(body, own_values, _carried(eqn, body)) for body in inner_jaxprs(eqn))
        inside = max(bodies, default=0)
        old = eqn.invars[0] if _update_in(eqn) is not None else None
        for var in own_values.intersection(eqn.outvars):
            if isinstance(old, Var) and old in held and last_reader[old] == i:
                held[var] = held[old]
                freed[i] -= held[old]
            else:
                held[var] = size_in_bytes(var)
                live += held[var]
            freed[last_reader.get(var, i)] += held[var]
        most = max(most, live + inside)
        live -= freed[i]
    return most


def _carried(eqn: JaxprEqn, body: Jaxpr) -> Sequence[Var]:
    """The inputs of `body` that a loop passes from one turn to the next."""
    if eqn.primitive is primitives.scan_p:
        consts, carried = scan_counts(eqn)
        return body.invars[consts : consts + carried]
    if eqn.primitive is primitives.while_p and body.eqns is opened(eqn.params["body_jaxpr"]).eqns:
        return body.invars[eqn.params["body_nconsts"] :]
    return ()


def _update_in(eqn: JaxprEqn) -> Atom | None:
    """What it writes into its first operand, if it is an update of part of an array."""
    if eqn.primitive is primitives.dynamic_update_slice_p:
        return eqn.invars[1]
    return eqn.invars[2] if eqn.primitive.name.startswith("scatter") else None


def _count(
    found: Profile, own_values: set[Var], eqn: JaxprEqn, own: list[bool], loops: Loops
) -> None:
    own_values.update(eqn.outvars if any(own) else ())
    if _update_in(eqn) is not None and own[0]:
        own_values.update(variables(eqn.invars[:1]))  # which may be an input of a loop's body
    if only_calls(eqn):
        return
    terms, repeats = _product_shape(eqn), math.prod(loops)
    flops = 0 if terms is None else 2 * math.prod(terms)
    if not any(own):
        found.shared_flops += repeats * flops
        return
    if terms is not None and flops:
        found.products.append(_product(eqn, own, flops, repeats))
        found.flops_by_shape[*loops, *terms] += 2
    if eqn.primitive.name in VIEWS:
        return
    # Each member needs a whole copy of a shared array before it can update that.
    update = _update_in(eqn) if own[0] else None
    size = 0
    for aval in map(type_of, eqn.outvars if update is None else [update]):
        if hasattr(aval, "dtype"):
            shape = guessed(aval.shape)
            found.bytes_by_shape[*loops, *shape] += aval.dtype.itemsize
            size += aval.dtype.itemsize * math.prod(shape)
    if update is not None:
        found.unwritten_bytes += repeats * max(0, size_in_bytes(eqn.outvars[0]) - size)
    kernels = _kernels(eqn.primitive.name, bool(flops))
    found.value_bytes += repeats * size
    found.step_bytes += size
    found.elementwise_bytes += 0 if kernels else repeats * size
    found.operations += repeats
    found.kernels += repeats * kernels


def _kernels(name: str, is_product: bool) -> int:
    return _KERNELS_A_DRAW if name in _DRAWS else is_product or name.startswith(_KERNELS)


def _product(eqn: JaxprEqn, own: list[bool], flops: int, repeats: int) -> Product:
    window = None if eqn.primitive is primitives.dot_general_p else _window(eqn)
    sizes = list(map(size_in_bytes, eqn.invars))
    shared = 0 if all(own) else sizes[own.index(False)]
    result = size_in_bytes(eqn.outvars[0])
    return Product(flops, repeats, sum(sizes) - shared, shared, result, not own[0], window)


def _window(eqn: JaxprEqn) -> Window:
    params, atoms = eqn.params, (*eqn.invars, *eqn.outvars)
    (examples, _, *space), (outputs, features, *taps), (_, _, *positions) = (
        guessed(shape_of(atom)[axis] for axis in layout)
        for atom, layout in zip(atoms, params["dimension_numbers"], strict=True)
    )
    groups = params["feature_group_count"] * params["batch_group_count"]
    gaps = *params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]
    return Window(
        images=(examples // params["batch_group_count"], *space, features),
        taps=tuple(taps),
        positions=tuple(positions),
        outputs=outputs // groups,
        groups=groups,
        is_plain=max(gaps, default=1) == 1,
        itemsize=type_of(atoms[0]).dtype.itemsize,
    )


def _product_shape(eqn: JaxprEqn) -> tuple[int, ...] | None:
    """For a product or a convolution, the axes of its result and those that it sums over."""
    if eqn.primitive is primitives.dot_general_p:
        (contracted, _), _ = eqn.params["dimension_numbers"]
        terms = [shape_of(eqn.invars[0])[axis] for axis in contracted]
    elif "window_strides" in eqn.params and "feature_group_count" in eqn.params:
        kernel = shape_of(eqn.invars[1])
        terms = [kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:]]
    else:
        return None
    return tuple(guessed([*shape_of(eqn.outvars[0]), *terms]))
