"""Drawing small random arrays of any shape without compiling for each shape.

Most initializers take one random word for each element, and do the same arithmetic on each. So
NumPy makes the words, and one program turns a batch of them into values, whatever their shape.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, primitives
from jax.interpreters import batching, mlir

from abreast.programs._cache import compiled
from abreast.programs._jaxprs import Atom, inline_jits, pruned, shape_of, type_of, variables
from abreast.programs._tracing import stage, trace
from abreast.programs.passes import _threefry
from abreast.programs.passes._random_bits import is_plain_threefry
from abreast.trees import ArrayValue, to_host

_BATCH = 1 << 15  # the words that the one program takes at a time
_ELEMENTWISE = {
    *("add", "div", "erf", "erf_inv", "max", "min", "mul", "neg", "nextafter", "sqrt", "sub"),
    *("bitcast_convert_type", "convert_element_type", "or", "shift_right_logical", "stop_gradient"),
}

OfKeys = Callable[[jax.Array], list[jax.Array]]
OnHost = Callable[[jax.Array], Sequence[ArrayValue] | None]
Types = Sequence[jax.core.ShapedArray]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A function of a key, split into its random words and the arithmetic that follows."""

    words: Var
    arithmetic: Jaxpr

    @classmethod
    def of(cls, draw: Callable[[jax.Array], jax.Array], key: jax.Array) -> "Sampler | None":
        """None unless `draw` is of that kind. It gets the stream that is not partitionable."""
        with jax.threefry_partitionable(False):
            jaxpr, closed_over = trace(draw, [jax.ShapeDtypeStruct((), key.dtype)])
        jaxpr = inline_jits(jaxpr)
        users = [eqn for eqn in jaxpr.eqns if jaxpr.invars[0] in variables(eqn.invars)]
        if closed_over or len(users) != 1 or not _draws_words(users[0]):
            return None
        (words,) = users[0].outvars
        random, rest = {words}, [eqn for eqn in jaxpr.eqns if eqn is not users[0]]
        for eqn in rest:
            is_random = not random.isdisjoint(variables(eqn.invars))
            if not _is_elementwise(eqn, shape_of(words) if is_random else None):
                return None
            random.update(eqn.outvars if is_random else ())
        is_drawn = not random.isdisjoint(variables(jaxpr.outvars))
        return cls(words, jaxpr.replace(eqns=rest)) if is_drawn else None

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        """One array for each key, given as data of shape `(..., 2)`."""
        shape = shape_of(self.words)
        words = _threefry.words_on_host(keys.reshape(-1, 2), math.prod(shape)).ravel()
        batches = np.pad(words, (0, -len(words) % _BATCH)).reshape(-1, _BATCH)
        scale = self._scale_literals()
        numbers = [np.asarray(literal.val, type_of(literal).dtype) for literal in scale]
        run = compiled(stage(functools.partial(self._on_batch, scale), batches[0], numbers).program)
        values = np.concatenate([np.asarray(run(batch, *numbers)[0]) for batch in batches])
        return values[: len(words)].reshape((*keys.shape[:-1], *shape))

    def _scale_literals(self) -> list[Literal]:
        """What the last factor is made of. It follows the shape, so it must not be compiled in."""
        last = self.arithmetic.eqns[-1] if self.arithmetic.eqns else None
        if last is None or last.primitive is not primitives.mul_p:
            return []
        eqns = pruned(self.arithmetic, last.invars[1:]).eqns
        atoms = [*last.invars[1:], *(atom for eqn in eqns for atom in eqn.invars)]
        return [atom for atom in atoms if isinstance(atom, Literal)]

    def _on_batch(
        self, scale: Sequence[Literal], words: jax.Array, numbers: Sequence[jax.Array]
    ) -> jax.Array:
        values = {id(self.words): words} | dict(zip(map(id, scale), numbers, strict=True))

        def read(atom: Atom) -> jax.Array:
            if isinstance(atom, Literal):
                values.setdefault(id(atom), atom.val)
            return values[id(atom)]

        for eqn in self.arithmetic.eqns:
            operands = list(map(read, eqn.invars))
            is_repeat = eqn.primitive is primitives.broadcast_in_dim_p  # of a scalar: keep that
            result = operands[0] if is_repeat else eqn.primitive.bind(*operands, **eqn.params)
            values[id(eqn.outvars[0])] = result
        return values[id(self.arithmetic.outvars[0])]


def _draws_words(eqn: JaxprEqn) -> bool:
    with eqn.ctx.manager:
        is_partitionable = jax.threefry_partitionable.value
    return (
        eqn.primitive is primitives.random_bits_p
        and is_plain_threefry(eqn)
        and eqn.params["bit_width"] == 32
        and math.prod(eqn.params["shape"]) > 0
        and not is_partitionable
    )


def _is_elementwise(eqn: JaxprEqn, random_shape: tuple[int, ...] | None) -> bool:
    if any(isinstance(atom, Literal) and shape_of(atom) for atom in eqn.invars):
        return False
    if eqn.primitive is primitives.broadcast_in_dim_p:
        return random_shape is None
    if eqn.primitive.name not in _ELEMENTWISE:
        return False
    shape, operands = shape_of(eqn.outvars[0]), map(shape_of, eqn.invars)
    # A cast between widths adds or drops an axis, and one random number may meet a whole array.
    return len(shape) == max(map(len, operands)) and random_shape in (None, shape)


def fold_in_each(key: jax.Array, count: int) -> jax.Array:
    """`fold_in(key, i)` for each `i` below `count`. For JAX's default keys, nothing compiles."""
    numbers = np.arange(count, dtype=np.uint32)
    if key.dtype != jax.random.key_dtype(_threefry.IMPL):
        return cast(jax.Array, jax.lax.map(functools.partial(jax.random.fold_in, key), numbers))
    return _threefry.as_keys(jax.device_put(_threefry.fold_in_on_host(to_host(key), numbers)))


def run_on_host_keys(
    on_host: OnHost, of_key: OfKeys, key: jax.Array, types: Types
) -> list[jax.Array]:
    """`of_key(key)`, which closes over no tracer, by way of `on_host` if that can serve.

    `on_host` gets all the keys that `vmap`s have put together, and may decline. `types` are those
    of the results for one key.
    """
    return list(_of_keys_p.bind(key, on_host=on_host, of_keys=of_key, types=tuple(types)))


def _run(keys: jax.Array, *, on_host: OnHost, of_keys: OfKeys, types: Types) -> list[jax.Array]:
    device, *others = keys.devices()
    if others or (arrays := on_host(keys)) is None:
        return of_keys(keys)
    return list(jax.device_put(arrays, device if keys.committed else None))


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int], *, of_keys: OfKeys, **params: object
) -> tuple[list[jax.Array], list[int]]:
    keys = jax.numpy.moveaxis(operands[0], axes[0], 0) if axes[0] else operands[0]
    arrays = _of_keys_p.bind(keys, of_keys=jax.vmap(of_keys), **params)
    return arrays, [0] * len(arrays)


def _result_types(keys: jax.core.ShapedArray, *, types: Types, **_: object) -> Types:
    return [each.update(shape=(*keys.shape, *each.shape)) for each in types]


# A primitive, since only a batching rule sees the keys that an eager `vmap` holds.
_of_keys_p = Primitive("abreast_of_keys")
_of_keys_p.multiple_results = True
_of_keys_p.def_impl(_run)
_of_keys_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_of_keys_p] = _batch
mlir.register_lowering(_of_keys_p, mlir.lower_fun(lambda keys, *, of_keys, **_: of_keys(keys)))
