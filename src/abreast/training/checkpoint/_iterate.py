"""What makes a run of `iterate` this run, so that its checkpoint can tell it from another."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training.checkpoint._description import Description
from abreast.training.checkpoint._probes import Probe
from abreast.training.run import Trainer, members_of
from abreast.training.state import ROW_OF, Named
from abreast.training.trace import Functions, call_evaluate, call_step, evaluation_key
from abreast.trees import PyTree, flatten, is_inexact, to_host

_CALLS: dict[str, Callable[..., object]] = {"step": call_step, "evaluate": call_evaluate}
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-6


def describe_iterate(functions: Sequence[Functions], trainer: Trainer) -> Description:
    probes: dict[str, dict[int, Probe]] = {}
    for number, group in enumerate(trainer.job.groups):
        arrays, hyper = trainer.job.first_member(group.roles)
        given = group.roles.ordered(arrays), jax.random.key(0), hyper
        for (name, call), fn in zip(_CALLS.items(), functions[group.members[0]], strict=False):
            probe = Probe(functools.partial(call, fn, group.roles.kind), given, False)
            probes.setdefault(name, {})[number] = probe.for_configs(
                trainer.job, group.members.tolist()
            )
    repeats = functools.partial(_repeats, functions)
    return Description(trainer, "iterate", {}, {}, probes, repeats=repeats)


def _repeats(functions: Sequence[Functions], trainer: Trainer, number: int) -> bool:
    """Whether one member of that group, run again alone, gives its saved reports and state."""
    history, job = trainer.history, trainer.job
    kind, members = job.groups[number].roles.kind, job.groups[number].members.tolist()
    for name in (name for name in job.hyper if name.startswith(ROW_OF)):
        members.sort(key=(-to_host(job.hyper[name])).__getitem__)  # the last row has fewest zeros
    fn, *evaluate = functions[members[0]]
    is_untouched = (history.lengths == history.done) & (history.since == 0)
    is_untouched[history.changes[:, 1]] = False
    if (member := next((i for i in members if is_untouched[i]), None)) is None:
        return False

    @jax.jit
    def advance(
        arrays: PyTree, key: jax.Array, hyper: Named, start: jax.Array, stop: jax.Array
    ) -> PyTree:
        def step(time: jax.Array, carry: PyTree) -> PyTree:
            arrays, sums, counts = carry
            own_key = jax.random.fold_in(key, time)
            arrays, report = call_step(fn, kind, arrays, own_key, hyper)
            values = jnp.array([report.get(name, np.nan) for name in job.reported], sums.dtype)
            return arrays, jnp.nansum(jnp.stack([sums, values]), 0), counts + ~jnp.isnan(values)

        zeros = jnp.zeros(len(job.reported))
        arrays, sums, counts = jax.lax.fori_loop(start, stop, step, (arrays, zeros, zeros))
        means = dict(zip(job.reported, sums / counts, strict=True))
        for each in evaluate:
            means |= call_evaluate(each, kind, arrays, evaluation_key(key, stop), hyper)
        return arrays, jnp.array(list(means.values()))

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
