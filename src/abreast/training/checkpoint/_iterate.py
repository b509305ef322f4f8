"""What makes a run of `iterate` this run, so that its checkpoint can tell it from another."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint._description import Description
from abreast.training.checkpoint._probes import Probe
from abreast.training.run import Trainer, members_of
from abreast.training.state import Named
from abreast.training.trace import StepFunction, call_step
from abreast.trees import PyTree, flatten, is_inexact, to_host

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-6


def describe_iterate(step: StepFunction, trainer: Trainer) -> Description:
    probes = []
    for roles in (group.roles for group in trainer.job.groups):
        arrays, hyper = trainer.job.first_member(roles)
        call = functools.partial(call_step, step, roles.kind)
        probes.append(Probe(call, (roles.ordered(arrays), jax.random.key(0), hyper), False))
    functions, repeats = {"step": dict(enumerate(probes))}, functools.partial(_repeats, step)
    return Description(trainer, "iterate", {}, {}, functions, repeats=repeats)


def _repeats(fn: StepFunction, trainer: Trainer, number: int) -> bool:
    """Whether one member of that kind, run again alone, gives its saved reports and state."""
    history, job = trainer.history, trainer.job
    kind = job.groups[number].roles.kind
    is_untouched = (history.lengths == history.done) & (history.since == 0)
    is_untouched[history.changes[:, 1]] = False
    if (member := next((i for i in kind.members if is_untouched[i]), None)) is None:
        return False

    @jax.jit
    def advance(arrays: PyTree, key: jax.Array, hyper: Named, start: int, stop: int) -> PyTree:
        def step(time: jax.Array, carry: PyTree) -> PyTree:
            arrays, sums, counts = carry
            own_key = jax.random.fold_in(key, time)
            arrays, report = call_step(fn, kind, arrays, own_key, hyper)
            values = jnp.array([report[name] for name in job.reported], sums.dtype)
            return arrays, jnp.nansum(jnp.stack([sums, values]), 0), counts + ~jnp.isnan(values)

        zeros = jnp.zeros(len(job.reported))
        arrays, sums, counts = jax.lax.fori_loop(start, stop, step, (arrays, zeros, zeros))
        return arrays, sums / counts

    arrays: PyTree = list(flatten(job.members[member])[1])
    given = job.keys[member], {name: values[member] for name, values in job.hyper.items()}
    ends = [0, *history.ends[: history.epoch].tolist()]
    for epoch in range(history.epoch):
        arrays, means = advance(arrays, *given, ends[epoch], ends[epoch + 1])
        saved = [history.values[name][epoch, member] for name in job.reported]
        if not _is_close(means, np.array(saved)):
            return False
    return all(map(_is_close, arrays, flatten(members_of(trainer)[member])[1]))


def _is_close(one: jax.Array, other: jax.Array | np.ndarray) -> bool:
    if not is_inexact(one):
        return np.array_equal(to_host(one), to_host(other))
    new, old = (to_host(x).astype(complex) for x in (one, other))
    return np.allclose(new, old, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
