"""Showing that a function does with columns just what it does with plain floats."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from abreast.programs import (
    LIBRARIES,
    Staged,
    equations_under,
    inner_jaxprs,
    shape_of,
    stage,
    type_of,
)
from abreast.searching.floats._column import Call, Unlike
from abreast.trees import (
    PyTree,
    flatten,
    is_array,
    is_inexact_type,
    is_number,
    named_globals,
    static_key,
)

# Takes what stands in for the floats that differ, and then the function's own arguments.
WithFloats = Callable[..., PyTree]
_MARK = "abreast column "
_KEEPS_A_NUMBER = "convert_element_type", "copy", "stage"


def check_columns(
    family: object,
    columns: Sequence[list[float]],
    fn: WithFloats,
    plain: Mapping[int, WithFloats],
    args: PyTree,
) -> None:
    """Raises `Unlike` unless one trace of `fn` gives the programs that some configs have alone.

    `plain` has the function of each of those, by its row of `columns`. Their errors are the user's.
    """

    def alone(row: int) -> Hashable:
        floats = [values[row] * 1 for values in columns]  # new objects, which nothing else holds
        holders = list(map(sys.getrefcount, floats))
        contents = _contents(_staged(plain[row], floats, args), [])
        # A function that keeps a value, as in a log, must get each config's own.
        if _even_so(lambda: list(map(sys.getrefcount, floats)) != holders):
            raise Unlike(family)
        return contents

    expected = {row: alone(row) for row in plain}
    used: list[list[float]] = []

    def marked(values: list[float]) -> jax.Array:
        used.append(values)
        array: jax.Array = checkpoint_name(values[0], f"{_MARK}{len(used) - 1}")
        return array

    call, results = Call(family, marked), list[PyTree]()

    def with_columns(_: object, *given: PyTree) -> PyTree:
        # The result is kept, so that any column which is still in it counts as held.
        results.append(fn(list(map(call.column, columns)), *given))
        return results[0]

    try:
        staged = _staged(with_columns, [], args)
    except Exception:
        raise call.refusal or Unlike(family) from None
    finally:
        call.traced = None
    # One that is still held may be read later, as by a derivative rule.
    is_held = _even_so(lambda: any(column() is not None for column in call.columns))
    if call.refusal or is_held or staged.program.effects or _rounds_twice(staged.program, used):
        raise call.refusal or Unlike(family)
    if any(_contents(staged, [values[row] for values in used]) != expected[row] for row in plain):
        raise Unlike(family)


def asks_for_types(*roots: object) -> bool:
    """Whether the user's functions that those reach use `type`, which no column can answer."""
    return any(_is_users(x) and _names_type(x.__code__) for x in reached_from(*roots))


def reached_from(*roots: object) -> Iterator[Any]:
    """The values in the closures of those functions, and the globals that the user's code names."""
    seen, waiting = set(), list(roots)
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, types.FunctionType):
            waiting += gc.get_referents(*value.__closure__ or ())
            waiting += named_globals(value) if _is_users(value) else []
        elif isinstance(value, functools.partial):
            waiting.append(value.func)
        elif isinstance(value, tuple):
            waiting += filter(callable, value)


def _is_users(value: object) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] not in LIBRARIES


def _names_type(code: types.CodeType) -> bool:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return "type" in code.co_names or any(map(_names_type, nested))


def _rounds_twice(program: Jaxpr, columns: Sequence[list[float]]) -> bool:
    """Whether a cast differs for being made from 32 bits, as that of 28.999999999999996 does."""
    equations = [eqn for outer in program.eqns for eqn in equations_under(outer)]
    marked = {eqn.outvars[0]: columns[i] for eqn in equations if (i := _column_of(eqn)) is not None}
    for eqn in (eqn for eqn in equations if eqn.primitive.name in _KEEPS_A_NUMBER):
        if isinstance(source := eqn.invars[0], Var) and source in marked:
            values = marked[eqn.outvars[0]] = marked[source]
            stored = _number(values, source)
            if not np.array_equal(_number(values, eqn.outvars[0]), _number(stored, eqn.outvars[0])):
                return True
    return False


def _column_of(eqn: JaxprEqn) -> int | None:
    name = str(eqn.params.get("name"))
    return int(name.removeprefix(_MARK)) if name.startswith(_MARK) else None


def _even_so(is_held: Callable[[], bool]) -> bool:
    """Whether it holds once the cycles that a trace leaves are freed, the youngest first."""
    for generation in 0, 2:
        if not is_held():
            return False
        gc.collect(generation)
    return is_held()


def _staged(fn: WithFloats, floats: Sequence[float], args: PyTree) -> Staged:
    """On copies of the arguments, since a module may be changed in place."""
    structure, arrays = flatten(args)

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        result = fn(floats, *structure.build(arrays))
        return flatten(result, lambda leaf: is_array(leaf) or is_number(leaf))[1]

    return stage(flat, *arrays)


def _contents(staged: Staged, numbers: Sequence[float]) -> Hashable:
    """Equal for traces that differ only in how their numbers got there."""
    program, held = staged.program, staged.closed_over
    pairs = zip(program.invars[len(program.invars) - len(held) :], held, strict=True)
    known = {var: static_key(x) if _is_opaque(var, x) else _number(x, var) for var, x in pairs}
    return _operations(program, known, numbers)


def _is_opaque(var: Var, value: object) -> bool:
    is_float = is_inexact_type(var.aval) and not shape_of(var)
    return not is_float or isinstance(value, jax.core.Tracer)


def _operations(program: Jaxpr, known: Mapping[Var, object], numbers: Sequence[float]) -> Hashable:
    names: dict[Var, object] = {var: i for i, var in enumerate(program.invars)} | dict(known)
    found: list[object] = []

    def read(atom: Var | Literal) -> object:
        if not isinstance(atom, Literal):
            return names.get(atom)
        return static_key(atom.val) if shape_of(atom) else _number(atom.val, atom)

    for eqn in program.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if (column := _column_of(eqn)) is not None:
            names[eqn.outvars[0]] = _number(numbers[column], eqn.outvars[0])
        elif name in _KEEPS_A_NUMBER and isinstance(operands[0], np.generic):
            names[eqn.outvars[0]] = _number(operands[0], eqn.outvars[0])
        else:
            names |= {var: (len(found), i) for i, var in enumerate(eqn.outvars)}
            results = [(shape_of(var), type_of(var).dtype) for var in eqn.outvars]
            inner = [_operations(body, {}, numbers) for body in inner_jaxprs(eqn)]
            found.append((name, *map(_comparable, operands), *results, *inner))
    return *found, *(_comparable(read(atom)) for atom in program.outvars)


def _comparable(operand: object) -> object:
    return (operand.dtype, operand.tobytes()) if isinstance(operand, np.generic) else operand


def _number(value: object, atom: Var | Literal) -> Any:
    if not jax.dtypes.issubdtype(dtype := type_of(atom).dtype, np.number):
        return repr(value)
    with jax.core.eval_context(), np.errstate(all="ignore"):
        return np.asarray(value).astype(dtype)[()]
