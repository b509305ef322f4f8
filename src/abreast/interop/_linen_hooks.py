"""Linen layers inside a map or a loss. Loaded once Linen has been imported."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from flax import linen
from flax.linen import module

from abreast.trees import NAMES_LAYERS_IN_TURN, STATE_WATCHERS, PyTree


def _watching_variables(found: dict[str, str | None]) -> AbstractContextManager[object]:
    """Notes the variables outside "params", which Linen's users do not train."""

    def intercept(
        method: Callable[..., PyTree],
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        context: module.InterceptorContext,
    ) -> PyTree:
        result = method(*args, **kwargs)
        if (scope := context.module.scope) is None:
            return result
        # The root is handed the whole member, in which anything may stand beside its variables.
        held = [(c, *scope.path) for c in scope.variables()] if scope.path else []
        declared = [(c, *scope.path, n) for n, each in scope.reservations.items() for c in each]
        for keys in held + declared:
            if keys[0] not in ("params", None):
                found["".join(f"[{key!r}]" for key in keys)] = keys[0]
        return result

    return linen.intercept_methods(intercept)


NAMES_LAYERS_IN_TURN.append(lambda: module._context.module_stack[-1] is not None)
STATE_WATCHERS.append(_watching_variables)
