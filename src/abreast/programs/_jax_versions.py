"""All that depends on JAX's version, or looks into what JAX does not document.

tests/programs/test_jax_versions.py checks each assumption, so that a new JAX fails there first.
"""

import inspect
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard, cast

import jax
from jax.experimental import checkify
from jax.extend.core import ClosedJaxpr, DebugInfo, Jaxpr, JaxprEqn
from jax.extend.linear_util import WrappedFun
from jax.interpreters import batching

# From 0.12, the CPU hands matrix products to a library that is fast at other shapes than before.
HAS_PRODUCT_LIBRARY = jax.__version_info__ >= (0, 12)
# Before 0.12, the reverse derivative of a scan inlines the `custom_jvp` calls of its forward pass.
SCAN_DROPS_RULES = jax.__version_info__ < (0, 12)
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


class Caller(NamedTuple):
    """A Python function, by its file and its qualified name."""

    file: Path
    name: str


def callers(eqn: JaxprEqn) -> Iterator[Caller]:
    """The functions that were running when the equation was traced, innermost first."""
    if traceback := eqn.source_info.traceback:
        yield from (Caller(Path(f.file_name), f.function_name) for f in traceback.frames)


def has_batching_rule(eqn: JaxprEqn) -> bool:
    is_refused = "vmap_method" in eqn.params and eqn.params["vmap_method"] is None
    return eqn.primitive in batching.fancy_primitive_batchers and not is_refused


def operation_name(eqn: JaxprEqn) -> str:
    """That of its primitive; or of JAX's own class, for what JAX writes as a class of rules."""
    operation = eqn.params.get("_prim")
    while type(operation).__name__ == "VmapOf":
        operation = getattr(operation, "prim", None)
    is_jaxs = type(operation).__module__.startswith("jax.")
    return type(operation).__name__ if is_jaxs else eqn.primitive.name


def types_with_vmap_rule() -> Collection[type]:
    """Those that `jax.vmap` slices by a registered rule, such as sparse matrices."""
    return cast(Collection[type], batching.register_vmappable.__globals__["vmappables"])


def is_checking_values() -> bool:
    """Whether `checkify` is tracing the caller, to check every operation's floats or indices.

    It edits the trace only once that has ended, so nothing but the call stack shows it.
    """
    frame, module = inspect.currentframe(), checkify.checkify.__globals__
    while frame := frame and frame.f_back:
        is_checkify = frame.f_globals is module and frame.f_code.co_name == "checked_fun"
        if is_checkify and set(frame.f_locals["errors"]) - checkify.user_checks:
            return True
    return False


def rule_parts(rule: WrappedFun) -> tuple[object, ...]:
    """The user's function in a derivative rule, and all else that decides what it traces to."""
    if wrappers := wrappers_of(rule):
        return rule.f, wrappers
    return tuple(rules_held_by(rule.f)) or (rule.f,)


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
