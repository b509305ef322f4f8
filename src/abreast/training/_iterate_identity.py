"""What makes a run of `iterate` this run, so that its checkpoint can tell it from another."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.training._stepper import Stepper, call_step
from abreast.training.checkpoint import Description, Probe
from abreast.training.driver import Driver, Named
from abreast.trees import PyTree, flatten, is_inexact, to_host

_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-6


def describe_iterate(driver: Driver, steppers: Sequence[Stepper]) -> Description:
    probes = []
    for stepper in steppers:
        arrays, hyper = driver.roster.first_member(stepper.roles)
        call = functools.partial(call_step, stepper.step, stepper.roles.kind)
        args = stepper.roles.ordered(arrays), jax.random.key(0), hyper
        probes.append(Probe(call, args, is_smooth=False))
    functions = {"step": dict(enumerate(probes))}
    repeats = functools.partial(_repeats, steppers)
    return Description(driver, "iterate", {}, {}, functions, repeats=repeats)


def _repeats(steppers: Sequence[Stepper], driver: Driver, number: int) -> bool:
    """Whether one member of that kind, run again alone, gives its saved reports and state."""
    ledger, roster, stepper = driver.ledger, driver.roster, steppers[number]
    kind = stepper.roles.kind
    is_untouched = (ledger.lengths == ledger.done) & (ledger.since == 0)
    is_untouched[ledger.changes[:, 1]] = False
    if (member := next((i for i in kind.members if is_untouched[i]), None)) is None:
        return False

    @jax.jit
    def advance(arrays: PyTree, key: jax.Array, hyper: Named, start: int, stop: int) -> PyTree:
        def step(time: jax.Array, carry: PyTree) -> PyTree:
            arrays, sums, counts = carry
            own_key = jax.random.fold_in(key, time)
            arrays, report = call_step(stepper.step, kind, arrays, own_key, hyper)
            values = jnp.array([report[name] for name in stepper.names], sums.dtype)
            return arrays, jnp.nansum(jnp.stack([sums, values]), 0), counts + ~jnp.isnan(values)

        zeros = jnp.zeros(len(stepper.names))
        arrays, sums, counts = jax.lax.fori_loop(start, stop, step, (arrays, zeros, zeros))
        return arrays, sums / counts

    arrays: PyTree = list(flatten(roster.members[member])[1])
    given = roster.keys[member], {name: values[member] for name, values in roster.hyper.items()}
    ends = [0, *ledger.ends[: ledger.epoch].tolist()]
    for epoch in range(ledger.epoch):
        arrays, means = advance(arrays, *given, ends[epoch], ends[epoch + 1])
        saved = [ledger.history[name][epoch, member] for name in stepper.names]
        if not _is_close(means, np.array(saved)):
            return False
    return all(map(_is_close, arrays, flatten(driver.members()[member])[1]))


def _is_close(one: jax.Array, other: jax.Array | np.ndarray) -> bool:
    if not is_inexact(one):
        return np.array_equal(to_host(one), to_host(other))
    new, old = (to_host(x).astype(complex) for x in (one, other))
    return np.allclose(new, old, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
