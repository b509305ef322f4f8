"""Rules for functions with a custom derivative.

A derivative rule is not in the program, and runs only at its own shapes. So when the derivative is
asked for, each kind's is traced, and those programs are packed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from abreast.programs._gradients import batch_first, moving, of_some, pull_back, push_forward
from abreast.programs._jaxprs import shape_of
from abreast.programs._tracing import Staged, stage
from abreast.programs._users_rules import caller_of, has_users_rule
from abreast.programs.packs._control import call, key_of_call, programs_in
from abreast.programs.packs._padding import Shape
from abreast.programs.packs._rule import Arrays, Rule, Site, as_it_is, exactly
from abreast.trees import PyTree, is_inexact_type


def _keeping(with_rule: Callable[[Site], Callable[..., Arrays]], site: Site) -> Arrays:
    if not site.padding.derivatives:
        return call(site)
    shapes = [*(array.shape for array in site.operands), *site.shapes]
    is_unpadded = all(shapes == list(map(shape_of, (*e.invars, *e.outvars))) for e in site.eqns)
    if is_unpadded and len(set(map(exactly, site.eqns))) == 1:
        return as_it_is(site)
    # The rule may run after this trace has ended, so it must hold none of its values.
    blank = dataclasses.replace(site.padding, kind=None)  # type: ignore[arg-type]
    fn = with_rule(dataclasses.replace(site, operands=(), padding=blank))
    return fn(site.padding.kind, *site.operands)


def _value(site: Site, kind: jax.Array, *operands: jax.Array) -> Arrays:
    return site.run_inner(0, dataclasses.replace(site.padding, kind=kind), operands, site.shapes)


def _of_each_kind(
    site: Site,
    fn: Callable[[JaxprEqn, Arrays, Arrays], Arrays],
    arrays: Arrays,
    more: Sequence[int],
    shapes: Sequence[Shape],
) -> Arrays:
    """Packs `fn(eqn, operands, others)`. `arrays` are the kind, the operands and the others.

    The others have the types of the operands and results at the positions in `more`.
    """

    def trace(eqn: JaxprEqn) -> Staged:
        types = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
        with eqn.ctx.manager:
            own = functools.partial(fn, eqn)
            return stage(own, types[: len(eqn.invars)], [types[i] for i in more])

    remaining = site.padding.derivatives - 1
    padding = dataclasses.replace(site.padding, kind=arrays[0], derivatives=remaining)
    return site.run_traced(trace, padding, arrays[1:], shapes)


def _inexact_results(site: Site) -> list[int]:
    return [i for i, var in enumerate(site.eqn.outvars) if is_inexact_type(var.aval)]


def _with_forward_rule(site: Site) -> Callable[..., Arrays]:
    inexact, count = _inexact_results(site), len(site.shapes)

    def rule(primals: Arrays, tangents: Arrays) -> tuple[Arrays, PyTree]:
        moved = moving(tangents[1:])

        def derivative(eqn: JaxprEqn, operands: Arrays, directions: Arrays) -> Arrays:
            given = dict(zip(moved, directions, strict=True))
            results, changes = push_forward(caller_of(eqn), operands, given)
            return [*results, *(changes[i] for i in inexact)]

        shapes = [*site.shapes, *(site.shapes[i] for i in inexact)]
        found = _of_each_kind(site, derivative, [*primals, *moved.values()], list(moved), shapes)
        changes = dict(zip(inexact, found[count:], strict=True))
        zeros = (np.zeros(shape, jax.dtypes.float0) for shape in site.shapes)
        return batch_first(found[:count]), [changes.get(i, zero) for i, zero in enumerate(zeros)]

    def value(kind: jax.Array, *operands: jax.Array) -> Arrays:
        results = batch_first(_value(site, kind, *operands))
        if not any(map(has_users_rule, site.eqns)):
            return results
        # `jax.vmap` gives a derivative the member axis only if the value has it. Rules may differ
        # where values do not, so the value is made to depend on the kind.
        return [
            jax.lax.select(kind >= 0, y, y) if i in inexact else y for i, y in enumerate(results)
        ]

    fn = jax.custom_jvp(value)
    fn.defjvp(rule, symbolic_zeros=True)
    return fn


def _with_backward_rule(site: Site) -> Callable[..., Arrays]:
    inexact, operands = _inexact_results(site), list(enumerate(site.eqn.invars))
    first = site.eqn.params["num_consts"]  # a rule has no derivative for what it closed over
    moved = [i for i, atom in operands[first:] if is_inexact_type(atom.aval)]

    def results(eqn: JaxprEqn, operands: Arrays, _: Arrays) -> Arrays:
        fn = of_some(caller_of(eqn), operands)
        return jax.vjp(fn, {i: operands[i] for i in moved})[0]

    def gradients(eqn: JaxprEqn, operands: Arrays, cotangents: Arrays) -> Arrays:
        given = dict(zip(inexact, cotangents, strict=True))
        return pull_back(caller_of(eqn), operands, moved, given)[1]

    def forward(*arrays: jax.Array) -> tuple[Arrays, Arrays]:
        return _of_each_kind(site, results, arrays, [], site.shapes), arrays

    def backward(arrays: Arrays, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
        given = [*arrays, *(cotangents[i] for i in inexact)]
        more, shapes = [len(operands) + i for i in inexact], [arrays[1 + i].shape for i in moved]
        found = dict(zip(moved, _of_each_kind(site, gradients, given, more, shapes), strict=True))
        return None, *(found.get(i) for i, _ in operands)

    fn = jax.custom_vjp(lambda *arrays: _value(site, *arrays))
    fn.defvjp(forward, backward)
    return fn


def _rule(with_rule: Callable[[Site], Callable[..., Arrays]]) -> Rule:
    return Rule(
        lambda eqn: key_of_call(eqn, eqn.params["num_consts"]),
        functools.partial(_keeping, with_rule),
        programs_in,
    )


RULES = {
    "custom_jvp_call": _rule(_with_forward_rule),
    "custom_vjp_call": _rule(_with_backward_rule),
}
