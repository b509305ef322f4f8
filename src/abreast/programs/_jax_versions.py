"""All that depends on JAX's version, or looks into what JAX does not document.

tests/programs/test_jax_versions.py checks each assumption, so that a new JAX fails there first.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import TypeGuard, cast

import jax
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn
from jax.extend.linear_util import WrappedFun

# From 0.12, the CPU hands matrix products to a library that is fast at other shapes than before.
HAS_PRODUCT_LIBRARY = jax.__version_info__ >= (0, 12)
# Parameters of an equation that follow from the derivative rule beside them.
DERIVED_PARAMS = frozenset({"out_trees"})
# Newer versions give a random draw more parameters. With these values, they change nothing.
PLAIN_DRAW_PARAMS = ("num_streams", 1), ("out_sharding", None)
# The context managers, such as `enable_x64`, that hold for one thread only.
THREAD_SETTINGS = [value for value in vars(jax).values() if isinstance(value, type(jax.enable_x64))]


def is_jaxpr(value: object) -> TypeGuard[Jaxpr | ClosedJaxpr]:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    """Older versions wrap a jaxpr together with its constants; newer ones have one class."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_equations(jaxpr: Jaxpr | ClosedJaxpr, eqns: list[JaxprEqn]) -> Jaxpr | ClosedJaxpr:
    """A copy with other equations, which is wrapped if `jaxpr` is."""
    body = opened(jaxpr).replace(eqns=eqns)
    return cast(Jaxpr, body if isinstance(jaxpr, Jaxpr) else jaxpr.replace(jaxpr=body))


def constants(jaxpr: Jaxpr | ClosedJaxpr) -> Sequence[jax.Array]:
    return getattr(jaxpr, "consts", ())


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carry, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carry)


def rules_held_by(thunk: object, depth: int = 2) -> Iterator[WrappedFun]:
    """JAX traces a custom derivative rule on demand, by a thunk that has it in its closure."""
    for cell in getattr(thunk, "__closure__", None) or ():
        if isinstance(cell.cell_contents, WrappedFun):
            yield cell.cell_contents
        elif depth > 1 and inspect.isfunction(cell.cell_contents):
            yield from rules_held_by(cell.cell_contents, depth - 1)


def wrappers_of(rule: WrappedFun) -> list[tuple[object, ...]]:
    """What JAX has put around the user's function `rule.f`: each wrapper, with its settings."""
    return [
        (wrapper, *(arg for arg in args if not _is_bookkeeping(arg)))
        for wrapper, args in rule.transforms
    ]


def _is_bookkeeping(value: object) -> bool:
    is_store = getattr(value, "__qualname__", "").startswith("transformation_with_aux")
    return is_store or type(value) is DebugInfo
