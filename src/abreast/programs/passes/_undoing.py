"""Running a program so that its writes into parts of large arrays can be checked and undone.

Both cost as much as the writes, whatever the size of the arrays. An array qualifies if the program
only passes it from write to write, through any calls, scans and branches.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, primitives

from abreast.programs._jax_versions import constants, opened, scan_counts
from abreast.programs._jaxprs import Atom, scattered_sizes, shape_of, with_only
from abreast.programs._tracing import evaluate, stage
from abreast.programs.passes._unfused import unfused

Arrays = Sequence[jax.Array]
# The arrays that are followed, by the position of the output that gives each.
Followed = Mapping[int, str]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Write:
    """One write into the array of that name.

    Attributes:
        indices: the operands of `eqn` that say where.
        old: what was there.
        is_made: False in a branch that was not taken.
    """

    name: str = dataclasses.field(metadata={"static": True})
    eqn: JaxprEqn = dataclasses.field(metadata={"static": True})
    indices: list[jax.Array]
    old: jax.Array
    is_made: jax.Array


# Writes in order. An inner list holds those of a scan, with a row for each of its turns.
Log = list["Write | Log"]


def is_only_written(program: Jaxpr, source: int, output: int) -> bool:
    """Whether that output is that input, after any writes into parts of it."""
    return _lineage(program, output)[-1:] == [program.invars[source]]


def run_with_log(
    program: Jaxpr | ClosedJaxpr, followed: Followed, *arrays: jax.Array
) -> tuple[list[jax.Array], Log]:
    """The outputs, and the writes into the followed ones, for which `is_only_written` holds."""
    body = opened(program)
    names = {var: name for output, name in followed.items() for var in _lineage(body, output)}
    values = dict(zip([*body.constvars, *body.invars], [*constants(program), *arrays], strict=True))
    log: Log = []

    def read(atom: Atom) -> jax.Array:
        return jnp.asarray(atom.val) if isinstance(atom, Literal) else values[atom]

    for eqn in body.eqns:
        operands = [x.val if isinstance(x, Literal) else values[x] for x in eqn.invars]
        own = {i: names[var] for i, var in enumerate(eqn.outvars) if var in names}
        results, writes = _run_equation(eqn, own, operands)
        values.update(zip(eqn.outvars, results, strict=True))
        log += writes
    return list(map(read, body.outvars)), log


def changes(arrays: Mapping[str, jax.Array], log: Log) -> Iterator[tuple[jax.Array, jax.Array]]:
    """For each write, what was there before it, and what is there in `arrays`."""
    for entry in log:
        if isinstance(entry, Write):
            new = _read(entry.eqn, arrays[entry.name], *entry.indices)
            yield entry.old, lax.select(entry.is_made, new, entry.old)
        else:
            yield from jax.vmap(lambda turn: list(changes(arrays, turn)))(entry)


def undone(is_wanted: jax.Array, arrays: dict[str, jax.Array], log: Log) -> dict[str, jax.Array]:
    """`arrays` as they were before those writes, or else as they are.

    It writes either way, since under `vmap` a branch would be a selection between whole arrays.
    """
    for entry in reversed(log):
        if isinstance(entry, Write):
            array = arrays[entry.name]
            new = _read(entry.eqn, array, *entry.indices)
            rows = lax.select(is_wanted & entry.is_made, entry.old, new)
            arrays = arrays | {entry.name: _written(entry.eqn, array, entry.indices, rows)}
        else:
            arrays, _ = lax.scan(
                lambda arrays, turn: (undone(is_wanted, arrays, turn), None),
                arrays,
                entry,
                reverse=True,
            )
    return arrays


def _is_write(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name.startswith(("scatter", "dynamic_update_slice"))


def _lineage(program: Jaxpr, output: int) -> list[Var]:
    """The variables that hold an array, from that output back to where it is not just written."""
    atom = program.outvars[output]
    found = [atom] if isinstance(atom, Var) else []
    for eqn in reversed(program.eqns):
        if found and found[-1] in eqn.outvars:
            operand = _operand_for(eqn, eqn.outvars.index(found[-1]))
            if operand is None or not isinstance(atom := eqn.invars[operand], Var):
                break
            found.append(atom)
    return found


def _operand_for(eqn: JaxprEqn, result: int) -> int | None:
    """The position of the operand that becomes that result by writes alone, if any does."""

    def source(inner: ClosedJaxpr) -> int | None:
        inputs, last = opened(inner).invars, _lineage(opened(inner), result)[-1:]
        return inputs.index(last[0]) if last and last[0] in inputs else None

    if _is_write(eqn):
        return 0
    if eqn.primitive is primitives.jit_p:
        return source(eqn.params["jaxpr"])
    if eqn.primitive is primitives.scan_p:
        fixed, carried = scan_counts(eqn)
        is_carried = result < carried and source(eqn.params["jaxpr"]) == fixed + result
        return fixed + result if is_carried else None
    if eqn.primitive is primitives.cond_p and not eqn.params.get("branches_platforms"):
        first, *others = set(map(source, eqn.params["branches"]))
        return None if others or first is None else 1 + first
    return None


def _run_equation(eqn: JaxprEqn, followed: Followed, operands: Arrays) -> tuple[Arrays, Log]:
    if followed and eqn.primitive is primitives.jit_p:
        return run_with_log(eqn.params["jaxpr"], followed, *operands)
    if followed and eqn.primitive is primitives.scan_p:
        return _scan(eqn, followed, operands)
    if followed and eqn.primitive is primitives.cond_p:
        return _switch(eqn, followed, operands)
    if not followed:
        return evaluate(with_only(eqn), *operands), []
    is_scatter = "dimension_numbers" in eqn.params
    array, indices = operands[0], list(operands[1:2] if is_scatter else operands[2:])

    # XLA writes in place only if the write waits for this read, and nothing later repeats it.
    def read_first(array: jax.Array, update: jax.Array, *indices: jax.Array) -> Arrays:
        pair: Arrays = lax.optimization_barrier([_read(eqn, array, *indices), update])
        return pair

    old, update = unfused(read_first)(array, operands[2 if is_scatter else 1], *indices)
    operands = [array, *indices, update] if is_scatter else [array, update, *indices]
    write = Write(followed[0], eqn, indices, old, jnp.array(True))
    return evaluate(with_only(eqn), *operands), [write]


def _scan(eqn: JaxprEqn, followed: Followed, operands: Arrays) -> tuple[Arrays, Log]:
    (fixed, carried), params = scan_counts(eqn), eqn.params
    consts, first, rows = operands[:fixed], operands[fixed:][:carried], operands[fixed + carried :]

    def turn(carry: list[jax.Array], row: list[jax.Array]) -> tuple[list[jax.Array], Any]:
        results, log = run_with_log(params["jaxpr"], followed, *consts, *carry, *row)
        return results[:carried], (results[carried:], log)

    settings = params["length"], params["reverse"], params["unroll"]
    last, (stacked, log) = lax.scan(turn, list(first), list(rows), *settings)
    if params["reverse"]:
        log = jax.tree.map(lambda x: x[::-1], log)
    return [*last, *stacked], [log] if log else []


def _switch(eqn: JaxprEqn, followed: Followed, operands: Arrays) -> tuple[Arrays, Log]:
    """Each branch gives the logs of all, with zeros for the others'."""
    runs = [functools.partial(run_with_log, each, followed) for each in eqn.params["branches"]]
    traces = [stage(run, *operands[1:]) for run in runs]

    def branch(number: int, *arrays: jax.Array) -> tuple[Arrays, Log]:
        logs = [jax.tree.map(jnp.zeros_like, each.result[1]) for each in traces]
        results, logs[number] = traces[number](*arrays)
        return results, [entry for log in logs for entry in log]

    branches = [functools.partial(branch, number) for number in range(len(traces))]
    found: tuple[Arrays, Log] = lax.switch(operands[0], branches, *operands[1:])
    return found


def _read(eqn: JaxprEqn, array: jax.Array, *indices: jax.Array) -> jax.Array:
    """The part of `array` that the equation writes, in the shape of its update."""
    if (numbers := eqn.params.get("dimension_numbers")) is None:
        sizes = shape_of(eqn.invars[1])
        return lax.dynamic_slice(array, indices, sizes, allow_negative_indices=False)
    axes = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(array, indices[0], axes, scattered_sizes(eqn), mode="clip")


def _written(eqn: JaxprEqn, array: jax.Array, indices: Arrays, rows: jax.Array) -> jax.Array:
    if (numbers := eqn.params.get("dimension_numbers")) is None:
        return lax.dynamic_update_slice(array, rows, indices, allow_negative_indices=False)
    return lax.scatter(array, indices[0], rows, numbers, mode=eqn.params["mode"])
