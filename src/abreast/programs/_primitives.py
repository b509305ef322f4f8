"""The primitives and effects whose meaning we know. All others get the safe treatment."""

import enum
from collections.abc import Iterator

from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.linear_util import WrappedFun

from abreast.programs._jax_versions import operation_name
from abreast.programs._jaxprs import inner_jaxprs

# Each runs its one program on its own operands.
WITHOUT_DERIVATIVE = frozenset({"stop_gradient", "sign", "floor", "ceil", "round"})
ELEMENTWISE = WITHOUT_DERIVATIVE | {
    *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "clamp", "pow"),
    *("integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p"),
    *("logistic", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma", "nextafter"),
    *("eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "eq_to", "is_finite", "select_n"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"),
    *("population_count", "clz", "real", "imag", "complex", "conj", "one_minus_square", "log2"),
    *("convert_element_type", "reduce_precision", "copy", "name"),
}
CALLS = frozenset(
    {"jit", "call", "closed_call", "eval_jaxpr", "remat2", "remat_opt", "shard_map"}
    | {"custom_jvp_call", "custom_vjp_call"}
)
_CONTROL_FLOW = frozenset({"scan", "while", "cond"})
# Their programs combine scalars, or solve a linear system.
_WITH_HELPERS = frozenset(
    {"reduce", "reduce_window", "select_and_scatter", "custom_linear_solve", "scatter"}
    | {"scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"}
)
_CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback", "ffi_call"})
# Newer versions of JAX write these as classes. They hold none of the user's code.
_CLASSES = frozenset(
    {"SearchSorted", "Nonzero", "Einsum", "Ldexp", "Frexp"}
    | {"CheckpointName", "CheckpointNameFwd", "PrimalLeftTangentRight"}
)
_UNDERSTOOD = CALLS | _CONTROL_FLOW | _WITH_HELPERS | _CALLBACKS | _CLASSES


class Effect(enum.Enum):
    INTERNAL = enum.auto()  # nothing outside the program sees how often it happens
    PRINT = enum.auto()
    CALL = enum.auto()
    WRITE = enum.auto()  # to a Ref
    ORDERED = enum.auto()
    UNKNOWN = enum.auto()


_EFFECTS = {
    "NamedAxisEffect": Effect.INTERNAL,
    "ErrorEffect": Effect.INTERNAL,
    "ShapeAssertionEffect": Effect.INTERNAL,
    "NoDCEEffect": Effect.INTERNAL,
    "InternalMutableArrayEffect": Effect.INTERNAL,
    "ReadEffect": Effect.INTERNAL,
    "WriteEffect": Effect.WRITE,
    "AccumEffect": Effect.WRITE,
    "DebugEffect": Effect.PRINT,
    "IOEffect": Effect.CALL,
    "FfiEffect": Effect.CALL,
    "OrderedDebugEffect": Effect.ORDERED,
    "OrderedIOEffect": Effect.ORDERED,
}


def effects_of(part: Jaxpr | JaxprEqn) -> set[Effect]:
    """Those that reach outside it."""
    found = {_EFFECTS.get(type(effect).__name__, Effect.UNKNOWN) for effect in part.effects}
    return found - {Effect.INTERNAL}


def only_prints(part: Jaxpr | JaxprEqn) -> bool:
    """Whether it has no other effect, not even an internal one."""
    return all(_EFFECTS.get(type(effect).__name__) is Effect.PRINT for effect in part.effects)


def needs_member_order(program: Jaxpr) -> bool:
    """Whether it could tell if its members ran in another order."""
    return bool(effects_of(program) & {Effect.WRITE, Effect.ORDERED, Effect.UNKNOWN})


def has_checks(program: Jaxpr) -> bool:
    """Whether it calls `checkify.check`, and so compiles only under `checkify`."""
    return any(type(effect).__name__ == "ErrorEffect" for effect in program.effects)


def is_debug_output(eqn: JaxprEqn) -> bool:
    """Whether it is a `jax.debug.print` or a `jax.debug.callback`, which have no results."""
    return eqn.primitive.name in ("debug_print", "debug_callback")


def is_callback(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLBACKS


def is_code(value: object) -> bool:
    return isinstance(value, WrappedFun) or (callable(value) and not isinstance(value, type))


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether it holds a program or a function, and we do not know how it runs that."""
    return operation_name(eqn) not in _UNDERSTOOD and any(True for _ in _code_in(eqn))


def _code_in(eqn: JaxprEqn) -> Iterator[object]:
    yield from inner_jaxprs(eqn)
    yield from filter(is_code, eqn.params.values())
