"""Running a function of a key, such as a model's initializer, without compiling for each shape.

JAX would compile each draw of a new shape, which takes a hundred times as long as the draw. Here
NumPy makes the random words and moves them, and elementwise work runs on pieces of one length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, primitives

from abreast.programs._jaxprs import Atom, inline_jits, pruned, shape_of, type_of, with_only
from abreast.programs._primitives import ELEMENTWISE
from abreast.programs._tracing import Staged, evaluate, stage
from abreast.programs.passes import _threefry
from abreast.programs.passes._host_draws import run_on_host_keys
from abreast.programs.passes._random_bits import draws_by_position, is_plain_threefry
from abreast.trees import ArrayValue, PyTree, as_weak, flatten, is_key, to_host

_PIECE = 1 << 14
_MOST_ENTRIES = 1 << 22  # of one value for all keys; more take longer than compiling does


def drawing_on_host(make: Callable[[jax.Array], PyTree]) -> Callable[[jax.Array], PyTree]:
    """The same function, to rounding, for a `jax.vmap` over keys outside every `jit`."""

    def call(key: jax.Array) -> PyTree:
        made = []

        def drawn(key: jax.Array) -> list[jax.Array]:
            # As under `vmap` alone, only what follows from the key is traced.
            with jax.ensure_compile_time_eval():
                made.append(flatten(make(key)))
            return list(filter(_is_traced, made[0][1]))

        staged = stage(drawn, key)
        structure, arrays = made[0]
        if any(isinstance(x, jax.Ref) for x in staged.closed_over):  # each key needs its own
            return make(key)
        if any(map(_is_traced, staged.closed_over)) or staged.program.effects:
            results = staged(key)
        else:
            on_host = functools.partial(_for_each_key, staged)
            results = run_on_host_keys(on_host, staged, key, staged.result)
        found = dict(zip(map(id, filter(_is_traced, arrays)), results, strict=True))
        return structure.build([found.get(id(x), x) for x in arrays])

    return call


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _for_each_key(staged: Staged, keys: jax.Array) -> list[ArrayValue] | None:
    if keys.ndim != 1:
        return None
    program = inline_jits(staged.program, held := list(staged.closed_over))
    values: dict[Atom, Any] = dict(zip(program.invars, [keys, *held], strict=True))
    own = {program.invars[0]}  # those with a row for each key
    for eqn in pruned(program, program.outvars).eqns:
        operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
        axes = [None if isinstance(x, Literal) or x not in own else 0 for x in eqn.invars]
        run = functools.partial(evaluate, with_only(eqn))
        if 0 not in axes:
            results: Sequence[ArrayValue] = run(*operands)
        else:
            own.update(eqn.outvars)
            makes_keys = is_key(type_of(eqn.outvars[0]))
            result = (_new_keys if makes_keys else _in_numpy)(eqn, len(keys), operands, axes)
            results = jax.vmap(run, axes)(*operands) if result is None else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    if any(isinstance(x, Literal) or x not in own for x in program.outvars):
        return None
    pairs = ((values[var], type_of(var).weak_type) for var in program.outvars)
    return [as_weak(array) if is_weak else array for array, is_weak in pairs]


def _new_keys(
    eqn: JaxprEqn, count: int, operands: Sequence[ArrayValue], axes: Sequence[int | None]
) -> jax.Array | None:
    """What a `split` or a `fold_in` gives for that many keys, or None if JAX must work it out."""
    if axes[0] is None or any(map(shape_of, eqn.invars)):
        return None
    if eqn.primitive is primitives.random_split_p and draws_by_position(eqn):
        numbers = np.arange(math.prod(eqn.params["shape"]), dtype=np.uint32)
    elif eqn.primitive is primitives.random_fold_in_p and is_plain_threefry(eqn):
        numbers = np.asarray(operands[1], np.uint32).reshape(-1, 1)
    else:
        return None
    data = _threefry.fold_in_on_host(to_host(operands[0]), numbers)
    return _threefry.as_keys(jax.device_put(data.reshape(count, *shape_of(eqn.outvars[0]), 2)))


def _in_numpy(
    eqn: JaxprEqn, count: int, operands: Sequence[ArrayValue], axes: Sequence[int | None]
) -> np.ndarray | None:
    """The equation's result for that many keys, or None if JAX must work it out."""
    aval, params, name = type_of(eqn.outvars[0]), eqn.params, eqn.primitive.name
    shape = count, *aval.shape
    if len(eqn.outvars) > 1 or not 0 < math.prod(shape) <= _MOST_ENTRIES:
        return None
    if eqn.primitive is primitives.random_bits_p:
        if params["bit_width"] != 32 or shape_of(eqn.invars[0]) or not draws_by_position(eqn):
            return None
        return _threefry.bits_on_host(to_host(operands[0]), math.prod(aval.shape)).reshape(shape)
    if any(is_key(atom.aval) for atom in eqn.invars):
        return None
    first = np.asarray(operands[0])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return first.reshape(shape)
    if name == "transpose":
        return first.transpose(0, *(axis + 1 for axis in params["permutation"]))
    is_cast = name == "bitcast_convert_type" and first.shape == shape
    if not (is_cast or name in ELEMENTWISE):
        return None
    columns = []
    for atom, operand, axis in zip(eqn.invars, operands, axes, strict=True):
        array = np.asarray(operand, type_of(atom).dtype)
        array = array.reshape(count if axis == 0 else 1, *shape_of(atom) or [1] * aval.ndim)
        columns.append(np.broadcast_to(array, shape).ravel())
    run, size = _on_pieces(eqn.primitive, *params.items()), math.prod(shape)
    pieces = (np.pad(x, (0, -size % _PIECE), "edge").reshape(-1, _PIECE) for x in columns)
    return np.concatenate(list(map(run, *pieces)))[:size].reshape(shape)


@functools.lru_cache(maxsize=256)
def _on_pieces(primitive: Primitive, *params: tuple[str, object]) -> Callable[..., jax.Array]:
    return jax.jit(functools.partial(primitive.bind, **dict(params)))
