"""Proving that two traces are the same program. In doubt, their fingerprints differ."""

import inspect
import weakref
from collections.abc import Hashable

import numpy as np
from jax.extend.core import Jaxpr, Literal
from jax.extend.linear_util import WrappedFun

from abreast.programs import _jax_versions
from abreast.programs._jaxprs import Atom
from abreast.trees import Identity, is_array, is_number, named_globals, static_key

_LIBRARIES = ("jax.", "numpy.")  # whose globals do not change


class Fingerprint:
    """Equal for jaxprs with equal equations, constants, callbacks and derivative rules."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        names = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def read(atom: Atom) -> Hashable:
            return (atom.aval, _literal_key(atom)) if isinstance(atom, Literal) else names[atom]

        parts: list[Hashable] = [tuple(var.aval for var in names)]
        for eqn in jaxpr.eqns:
            given = (name for name in eqn.params if name not in _jax_versions.DERIVED_PARAMS)
            params = tuple((name, _param_key(eqn.params[name])) for name in given)
            parts.append((eqn.primitive, tuple(map(read, eqn.invars)), params, eqn.ctx))
            for var in eqn.outvars:
                names[var] = len(names)
        self._parts = (*parts, tuple(map(read, jaxpr.outvars)))
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Fingerprint) and self._parts == other._parts)


# JAX hands out one jaxpr object for repeated calls of a jitted function.
_inner_fingerprints: weakref.WeakKeyDictionary[Jaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def _literal_key(literal: Literal) -> Hashable:
    return static_key(literal.val) if np.ndim(literal.val) else np.asarray(literal.val).tobytes()


def _param_key(value: object) -> Hashable:
    if _jax_versions.is_jaxpr(value):
        body = _jax_versions.opened(value)
        if body not in _inner_fingerprints:
            _inner_fingerprints[body] = Fingerprint(body)
        return _inner_fingerprints[body], tuple(map(static_key, _jax_versions.constants(value)))
    if isinstance(value, WrappedFun):
        return _rule_key(value)
    if isinstance(value, tuple | list):
        return type(value), *map(_param_key, value)
    if is_array(value) or is_number(value):
        return static_key(value)
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return type(value), value  # so a callback equals only itself


def _rule_key(rule: WrappedFun) -> Hashable:
    """Identifies a custom derivative rule by the user's function, since its name proves nothing."""
    if wrappers := _jax_versions.wrappers_of(rule):
        return _with_globals(rule.f), static_key(wrappers)
    return tuple(map(_rule_key, _jax_versions.rules_held_by(rule.f))) or Identity(rule)


def _with_globals(rule: object) -> Hashable:
    """Rules are traced late, so the globals that they and their helpers read are in no jaxpr."""
    pending, visited = [rule], set()

    def note_globals(value: object) -> None:
        if not inspect.isfunction(value) or str(value.__module__).startswith(_LIBRARIES):
            return
        if id(value) not in visited:
            visited.add(id(value))
            pending.extend(named_globals(value))

    return tuple(static_key(value, note_globals) for value in pending)  # which grows meanwhile
