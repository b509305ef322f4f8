"""Proving that two traces are the same program. In doubt, their fingerprints differ."""

import weakref
from collections.abc import Hashable

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from abreast.programs import _jax_versions
from abreast.programs._jaxprs import LOWERED_AS, Atom, holds_large_arrays
from abreast.programs._primitives import is_callback, is_code
from abreast.programs._rule_state import RuleState
from abreast.trees import ArrayValue, Identity, is_array, is_key, is_number, package_of, static_key

_PLAIN_PACKAGES = frozenset({"builtins", "jax", "jaxlib", "numpy"})
_DERIVED = _jax_versions.DERIVED_PARAMS | {LOWERED_AS}


class Fingerprint:
    """Equal for jaxprs with equal equations, constants, callbacks and derivative rules.

    Attributes:
        doubt: why it equals no other, if so.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.doubt: str | None = None
        # What the jaxpr holds by reference, and was like when it was read.
        self._arrays: list[tuple[np.ndarray, bytes]] = []
        self._rules: list[tuple[object, Hashable]] = []
        self._inner: dict[Jaxpr, Fingerprint] = {}
        names = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return atom.aval, self._constant_key(atom.val)
            return names[atom]

        parts: list[Hashable] = [tuple(var.aval for var in names)]
        for eqn in jaxpr.eqns:
            given = (name for name in eqn.params if name not in _DERIVED)
            params = tuple((name, self._param_key(eqn.params[name], eqn)) for name in given)
            parts.append((eqn.primitive, tuple(map(read, eqn.invars)), params, eqn.ctx))
            for var in eqn.outvars:
                names[var] = len(names)
        self._parts = (*parts, tuple(map(read, jaxpr.outvars)))
        self._hash = hash(self._parts)
        self._inner.clear()

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Fingerprint):
            return self is other
        return self.doubt is None and other.doubt is None and self._parts == other._parts

    def is_current(self) -> bool:
        """Whether it still describes its jaxpr, whose NumPy arrays and rules may have changed."""
        if any(array.tobytes() != content for array, content in self._arrays):
            return False
        return all(read_rule(rule).key == key for rule, key in self._rules)

    def _constant_key(self, value: ArrayValue) -> Hashable:
        if isinstance(value, np.ndarray):
            self._arrays.append((value, value.tobytes()))
        is_plain_scalar = not np.ndim(value) and not (is_array(value) and is_key(value))
        return np.asarray(value).tobytes() if is_plain_scalar else static_key(value)

    def _param_key(self, value: object, eqn: JaxprEqn) -> Hashable:
        if _jax_versions.is_jaxpr(value):
            return self._inner_key(value)
        if isinstance(value, tuple | list):
            return type(value), *(self._param_key(item, eqn) for item in value)
        if is_array(value) or is_number(value):
            return static_key(value)
        has_state = is_code(value) or package_of(type(value)) not in _PLAIN_PACKAGES
        if has_state and not is_callback(eqn):  # a callback is not traced, and equals itself
            return self._rule_key(value)
        try:
            hash(value)
        except TypeError:
            return Identity(value)
        return type(value), value

    def _inner_key(self, closed: Jaxpr | ClosedJaxpr) -> Hashable:
        body = _jax_versions.opened(closed)
        if body not in self._inner:
            inner = self._inner[body] = _inner_fingerprints.get(body) or Fingerprint(body)
            if not inner._rules and inner.doubt is None:
                _inner_fingerprints[body] = inner
            self._arrays += inner._arrays
            self._rules += inner._rules
            self.doubt = self.doubt or inner.doubt
        if holds_large_arrays(closed):  # which a key must not keep alive
            return self._inner[body], weakref.ref(closed)
        return self._inner[body], *map(self._constant_key, _jax_versions.constants(closed))

    def _rule_key(self, rule: object) -> Hashable:
        state = read_rule(rule)
        self.doubt = self.doubt or state.doubt
        if state.can_change:
            self._rules.append((rule, state.key))
        return state.key


# JAX hands out one jaxpr object for repeated calls of a jitted function.
_inner_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def read_rule(rule: object, any_shape: bool = False) -> RuleState:
    return RuleState(rule, _key_of_jaxpr, any_shape)


def _key_of_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Hashable:
    constants = tuple(map(static_key, _jax_versions.constants(jaxpr)))
    return Fingerprint(_jax_versions.opened(jaxpr)), constants
