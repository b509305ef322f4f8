"""Rules for loops, branches and calls, whose inner programs are packed in turn."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from abreast.programs._gradients import FlatFunction
from abreast.programs._jax_versions import constants, is_jaxpr, opened, scan_counts
from abreast.programs._jaxprs import inner_jaxprs, shape_of, type_of
from abreast.programs.packs._padding import is_ragged
from abreast.programs.packs._rule import Arrays, Rule, Site
from abreast.trees import static_key

_Carry = list[jax.Array]


def programs_in(eqn: JaxprEqn) -> list[Jaxpr]:
    return list(inner_jaxprs(eqn))


def key_of_call(eqn: JaxprEqn, *settings: Hashable) -> Hashable:
    """None if an inner program holds arrays of its own, which are no operands."""
    values = (v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else (p,)))
    return None if any(is_jaxpr(value) and constants(value) for value in values) else settings


def _inner(site: Site, number: int, *arrays: jax.Array) -> list[jax.Array]:
    return site.run_inner(number, site.padding, arrays, None)


def call(site: Site) -> Arrays:
    return site.run_inner(0, site.padding, site.operands, site.shapes)


def _scan_key(eqn: JaxprEqn) -> Hashable:
    return key_of_call(eqn, scan_counts(eqn), eqn.params["reverse"], eqn.params["unroll"])


def _scan(site: Site) -> Arrays:
    (fixed, carried), params = scan_counts(site.eqn), site.eqn.params
    consts, rest = site.operands[:fixed], list(site.operands[fixed:])
    lengths = tuple(eqn.params["length"] for eqn in site.eqns)
    (length,) = site.padding.shape([lengths])

    def step(carry: _Carry, rows: _Carry) -> tuple[_Carry, _Carry]:
        results = _inner(site, 0, *consts, *carry, *rows)
        return results[:carried], results[carried:]

    def skip(carry: _Carry, rows: _Carry) -> tuple[_Carry, _Carry]:
        types = map(type_of, site.eqn.outvars[carried:])
        pairs = zip(types, site.shapes[carried:], strict=True)
        return carry, [jnp.zeros_like(aval, shape=shape[1:]) for aval, shape in pairs]

    def step_if_real(carry: _Carry, rows: _Carry) -> tuple[_Carry, _Carry]:
        is_real = rows[-1] < site.padding.own(lengths)
        results: tuple[_Carry, _Carry] = lax.cond(is_real, step, skip, carry, rows[:-1])
        return results

    body, rows = step, rest[carried:]
    if is_ragged(lengths):
        body, rows = step_if_real, [*rows, lax.iota(np.int32, length)]
    last, stacked = lax.scan(
        body, rest[:carried], rows, length, params["reverse"], params["unroll"]
    )
    return [*last, *stacked]


def _while_key(eqn: JaxprEqn) -> Hashable:
    if shape_of(_test_and_body(eqn)[0].outvars[0]):  # from a `vmap`; the padding might never end
        return None
    return key_of_call(eqn, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def _test_and_body(eqn: JaxprEqn) -> list[Jaxpr]:
    return [opened(eqn.params["cond_jaxpr"]), opened(eqn.params["body_jaxpr"])]


def _while(site: Site) -> Arrays:
    split, operands = site.eqn.params["cond_nconsts"], site.operands
    end = split + site.eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: _inner(site, 0, *operands[:split], *carry)[0],
        lambda carry: _inner(site, 1, *operands[split:end], *carry),
        list(operands[end:]),
    )


def _cond_key(eqn: JaxprEqn) -> Hashable:
    return None if eqn.params.get("branches_platforms") else key_of_call(eqn)


def _cond(site: Site) -> Arrays:
    count = len(site.eqn.params["branches"])
    branches = [functools.partial(_inner, site, number) for number in range(count)]
    results: Arrays = lax.switch(site.operands[0], branches, *site.operands[1:])
    return results


def _checkpoint_key(eqn: JaxprEqn) -> Hashable:
    params = eqn.params
    flags = params["prevent_cse"], params["differentiated"]
    return key_of_call(eqn, *flags, static_key(params["policy"]))


def _checkpoint(site: Site) -> Arrays:
    params, operands = site.eqn.params, list(site.operands)
    if params["differentiated"] and params["prevent_cse"]:  # or XLA would keep the first results
        operands = lax.optimization_barrier(operands)
    body: FlatFunction = functools.partial(_inner, site, 0)
    if site.padding.derivatives:
        is_kept_apart = bool(params["prevent_cse"])
        body = jax.checkpoint(body, prevent_cse=is_kept_apart, policy=params["policy"])
    return body(*operands)


RULES = {
    "scan": Rule(_scan_key, _scan, programs_in),
    "while": Rule(_while_key, _while, _test_and_body),
    "cond": Rule(_cond_key, _cond, programs_in),
    "remat2": Rule(_checkpoint_key, _checkpoint, programs_in),
    **dict.fromkeys(["call", "closed_call", "eval_jaxpr"], Rule(key_of_call, call, programs_in)),
}
