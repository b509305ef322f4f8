"""A Haiku module of many members with stacked parameters, and converting to that layout."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from abreast import mapping
from abreast.mapping import (
    Options,
    checked_options,
)
from abreast.support import checked_count, needs_extra
from abreast.trees import (
    PyTree,
    listed,
    stack,
    unstack,
)

with needs_extra("haiku", "abreast.interop.haiku"):
    import haiku as hk

_ByModule = dict[str, Mapping[str, jax.Array]]
_Make = Callable[[], Callable[..., PyTree]]
_MEMBERS = "members"


class _Ensemble(hk.Module):
    def __init__(
        self, make: _Make, n: int, in_axes: PyTree, out_axes: PyTree, options: Options, name: str
    ) -> None:
        super().__init__(name=name)
        self._make, self._n, self._options = make, n, options
        self._in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._out_axes = out_axes

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self._mapped(
            lambda args: self._make()(*args, **kwargs), args, self._in_axes, self._out_axes
        )

    @hk.name_like("__call__")  # so that a learned state stands among the members' parameters
    def initial_state(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """That of each recurrent core, stacked on axis 0. All get the same arguments."""

        def of_one(_: None) -> PyTree:
            core: Any = self._make()
            return core.initial_state(*args, **kwargs)

        return self._mapped(of_one, None, None, 0)

    @hk.transparent
    def _mapped(
        self, fn: Callable[..., PyTree], args: PyTree, in_axes: PyTree, out_axes: PyTree
    ) -> PyTree:
        member, chunk, memory = (
            hk.transform_with_state(fn),
            self._options.chunk,
            self._options.memory,
        )

        def keys() -> jax.Array | None:
            key = hk.maybe_next_rng_key()
            return key if key is None else jax.random.split(key, self._n)

        init_all = mapping.vmap(member.init, (0, in_axes), axis_size=self._n, chunk=chunk)
        init, updater = hk.lift_with_state(init_all, allow_reuse=True, name=_MEMBERS)
        try:
            params, state = init(keys() if hk.running_init() else None, args)
            axes = (0, 0, 0, in_axes), (out_axes, 0)
            apply = mapping.vmap(member.apply, *axes, axis_size=self._n, chunk=chunk, memory=memory)
            y, state = apply(params, state, keys(), args)
        except BaseException:
            updater.ignore_update()
            raise
        updater.update(state)
        return y


def ensemble(
    make: _Make,
    n: int,
    in_axes: PyTree = 0,
    name: str | None = None,
    *,
    out_axes: PyTree = 0,
    chunk: int | None = None,
    memory: int | float | str | None = None,
) -> Callable[..., PyTree]:
    """Creates a Haiku module that runs `n` members, and stores their parameters stacked.

    Args:
        make: builds one member.
        n: the number of members.
        in_axes: as for `jax.vmap`. Keyword arguments go to every member as they are.
        name: the module's name, by default "ensemble".
        out_axes: as for `ab.map`.
        chunk: as for `ab.map`.
        memory: as for `ab.map`.

    Returns:
        A Haiku module. Each array of its parameters, its state and by default its output has shape
        `(n, ...)`. Of recurrent cores, it has their `initial_state`, stacked likewise.

    >>> def forward(x):
    ...     return ensemble(lambda: hk.Linear(4), 5, in_axes=None)(x)
    >>> params = hk.transform(forward).init(jax.random.key(0), jax.numpy.ones(3))
    >>> params["ensemble/members/linear"]["w"].shape
    (5, 3, 4)
    """
    options = checked_options(chunk, memory, "auto")
    return _Ensemble(make, checked_count("n", n), in_axes, out_axes, options, name or "ensemble")


def stack_params(
    params: hk.Params, names: Sequence[str], ensemble: str = "ensemble", member: str | None = None
) -> _ByModule:
    """Converts parameters or state from the layout of a loop or `map` to that of `ensemble`.

    Args:
        params: other modules' entries are kept as they are.
        names: the loop's modules in order, such as `["lstm", "lstm_1"]`.
        ensemble: the full name of the ensemble.
        member: the name of the module that `make` builds; by default, the last part of `names[0]`.

    Returns:
        A new dict, in which those modules and their submodules have become one of each, under
        `"{ensemble}/members/{member}"`, with arrays of shape `(len(names), ...)`.
    """
    inside = [_under(params, name) for name in listed("names", names)]
    if any(inside) and not all(inside):
        missing = names[inside.index({})]
        raise ValueError(f"`params` has no module {missing!r}; it has {sorted(params)}.")
    prefix = f"{ensemble}/{_MEMBERS}/{member or names[0].rpartition('/')[2]}"
    moved = {name + suffix for name, found in zip(names, inside, strict=True) for suffix in found}
    rest = {module: values for module, values in params.items() if module not in moved}
    return rest | {prefix + suffix: values for suffix, values in stack(inside).items()}


def unstack_params(
    params: hk.Params, names: Sequence[str], ensemble: str = "ensemble"
) -> _ByModule:
    """Converts parameters or state from the layout of `ensemble` to that of a loop or `map`.

    Args:
        params: parameters or state. Other modules' entries are kept as they are.
        names: the full name to give each member's module, in order.
        ensemble: the full name of the ensemble.

    Returns:
        A new dict, with entries under each of `names` in place of those of the ensemble.
    """
    prefix = f"{ensemble}/{_MEMBERS}"
    inside = _under(params, prefix)
    members = unstack(inside) if inside else [{}] * len(names)
    if len(members) != len(names) or len({suffix.split("/")[1] for suffix in inside}) > 1:
        raise ValueError(
            f"{ensemble!r} has {len(members)} members with the modules {sorted(inside)}, but needs "
            f"one top-level module for each of the {len(names)} `names`."
        )
    found = {module: v for module, v in params.items() if not module.startswith(prefix + "/")}
    for name, member in zip(names, members, strict=True):
        found |= {"/".join([name, *suffix.split("/")[2:]]): v for suffix, v in member.items()}
    return found


def _under(params: hk.Params, name: str) -> _ByModule:
    """The entries of a module and its submodules, by what follows its name."""
    inside = (module for module in params if module == name or module.startswith(name + "/"))
    return {module[len(name) :]: params[module] for module in inside}
