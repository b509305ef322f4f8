"""Tracing an optimizer's programs: for one kind, or once for all kinds that differ in sizes."""

import contextlib
import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp

from abreast.programs import Staged, is_library_code, sizable, with_sizes
from abreast.training.state import Averages, Named
from abreast.training.trace._job import Job
from abreast.training.trace._optimizer import Optimizer
from abreast.training.trace._roles import Roles
from abreast.training.trace._update import (
    NEEDS_LOSS,
    averages_in,
    complex_weights_to_conjugate,
    first_state,
    updated,
)
from abreast.trees import PyTree, whole_type

# "init"; "update", unless that needs the loss and so depends on the batch; and `Group.averages`.
Programs = tuple[Staged, Staged | None, Averages]


def trace_init(job: Job, roles: Roles, optimizer: Optimizer, types: Named) -> tuple[Staged, PyTree]:
    """For changing arrays of those types: "init", and what `Group.optax_state` gives."""
    optax_states = []

    def init(arrays: Named, hyper: Named) -> Named:
        named, state = first_state(roles, optimizer, job.counts_steps, arrays, hyper)
        optax_states.append(state)
        return named

    hyper = {name: like for name, like in job.argument_types()[1].items() if name in job.hyper}
    return job.stage(init, types, hyper), optax_states[0]


def trace_update(
    job: Job,
    roles: Roles,
    optimizer: Optimizer,
    types: Named,
    started: tuple[Staged, PyTree],
    loss: Staged,
    batch: PyTree = None,
) -> Staged | None:
    """Without `batch` it serves batches of any size, or is None if it evaluates the loss again."""
    (init, optax_state), (key, hyper) = started, job.argument_types()
    conjugated = complex_weights_to_conjugate(roles, optimizer, job.hyper)
    fn = functools.partial(updated, roles, optimizer, optax_state, conjugated, loss)
    changed, gradient = ({n: types[n] for n in roles.named(role)} for role in ("state", "weight"))
    moments, value = jax.tree.map(whole_type, (init.result, loss.result[0]))
    loss_inputs = None if batch is None else (roles.types, batch, key)
    try:
        return job.stage(fn, types, changed, moments, gradient, value, hyper, loss_inputs)
    except NotImplementedError as error:
        if error.args != (NEEDS_LOSS,):
            raise
    return None


def optimizer_programs(
    job: Job, traces: dict[Hashable, PyTree], roles: Roles, optimizer: Optimizer, loss: Staged
) -> Programs:
    """Optax's own code sees a kind's paths, types and sizes. A user's might read more of it."""
    types = roles.pick(roles.types, "weight", "state")

    def traced(types: Named) -> Programs:
        started = trace_init(job, roles, optimizer, types)
        update = trace_update(job, roles, optimizer, types, started, loss)
        return started[0], update, averages_in(roles, started[1])

    if (is_own := ("is optax's own", optimizer)) not in traces:
        traces[is_own] = is_library_code(optimizer.original(job.first_member(roles)[1]))
    if not traces[is_own] or any(map(jnp.iscomplexobj, types.values())):
        return traced(types)

    # Equal sizes get one symbol, and a size of 1 stays, since code may ask for either.
    lengths = dict.fromkeys(size for like in types.values() for size in like.shape if size > 1)
    symbols = {size: f"n{number}" for number, size in enumerate(lengths)}
    shapes = {n: ",".join(str(symbols.get(i, i)) for i in like.shape) for n, like in types.items()}
    dtypes = (like.dtype for like in (*types.values(), loss.result[0]))
    form = optimizer, roles.kind.structure.paths, roles.each, *shapes.values(), *dtypes
    by_sizes = traces.setdefault(form, {})
    if by_sizes and tuple(lengths) not in by_sizes and (form, "symbolic") not in traces:
        traces[form, "symbolic"], scope = None, jax.export.SymbolicScope()
        with contextlib.suppress(Exception):  # it branches on a size, as Adafactor does
            symbolic = {n: jax.export.symbolic_shape(shapes[n], scope=scope) for n in types}
            init, update, averages = traced({n: types[n].update(shape=symbolic[n]) for n in types})
            if update and all(programs := (sizable(init), sizable(update))):
                traces[form, "symbolic"] = *programs, averages
    if tuple(lengths) not in by_sizes:
        if found := traces.get((form, "symbolic")):
            sizes = {symbol: size for size, symbol in symbols.items()}
            found = with_sizes(found[0], sizes), with_sizes(found[1], sizes), found[2]
        by_sizes[tuple(lengths)] = found or traced(types)
    chosen: Programs = by_sizes[tuple(lengths)]
    return chosen
