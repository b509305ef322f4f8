"""Many Haiku modules as one computation, inside `hk.transform`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from abreast import mapping
from abreast.mapping import member_type, split_by_prefix
from abreast.nn.core import shapes_only
from abreast.programs import stage
from abreast.support import checked_count, needs_extra
from abreast.trees import (
    NodeRules,
    PyTree,
    describe,
    is_array,
    listed,
    register_node,
    stack,
    unstack,
)

with needs_extra("haiku", "abreast.interop.haiku"):
    import haiku as hk

__all__ = ["ensemble", "fast_eval_shape", "map", "stack_params", "unstack_params"]

Params = Mapping[str, Mapping[str, Any]]
_MEMBERS = "members"


def map(
    modules: Sequence[Callable[..., PyTree]], *args: Any, in_axes: Any = 0, **kwargs: Any
) -> PyTree:
    """Calls each module on its slice of `args`, and stacks the results on axis 0.

    Parameters, state and random keys are those of a Python loop over `modules`, so its checkpoints
    load. Every module is traced, and those that prove alike run as one batch.

    Args:
        modules: Haiku modules, or functions that use Haiku.
        *args: the modules' arguments.
        in_axes: as for `jax.vmap`; None gives all modules the same value.
        **kwargs: passed to every module as they are.
    """
    modules = listed("modules", modules)
    slices = _Slices(args, in_axes, len(modules))
    calls = [functools.partial(slices.call, module, kwargs) for module in modules]
    # Parameters must be made one by one; and a module that repeats may pass state to itself.
    if hk.running_init() or len({id(module) for module in modules}) < len(modules):
        return stack([call(slices.row(i)) for i, call in enumerate(calls)])

    effects, staged, sequences = [], [], [hk.maybe_get_rng_sequence_state()]
    for call in calls:
        effects.append(_StateEffects(hk.get_current_state()))
        pure = functools.partial(_run_pure, call, effects[-1])
        staged.append(stage(pure, sequences[-1], slices.row_types))
        # Each module starts from the keys that the one before it would have left.
        sequences.append(staged[-1].part(0)(sequences[-1], slices.row_types))
    _check_independent(effects)
    if (last := sequences.pop()) is not None:
        hk.replace_rng_sequence_state(last)

    runs = [
        functools.partial(_output_and_state, run, s)
        for run, s in zip(staged, sequences, strict=True)
    ]
    y, written = mapping.map(lambda run, *row: run(list(row)), runs, *slices.mapped)
    for member_effects, values in zip(effects, written, strict=True):
        member_effects.write(values.values)
    return y


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Written:
    """State that one module wrote. As a module, it may differ between members of a map."""

    values: list[Any]


register_node(_Written, NodeRules())


def _output_and_state(run: Any, sequence: Any, row: list[Any]) -> PyTree:
    _, y, written = run(sequence, row)
    return y, _Written(written)


class _Slices:
    """The arguments of a map, with those that are mapped moved to axis 0."""

    def __init__(self, args: tuple[Any, ...], in_axes: Any, count: int) -> None:
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._prefix, entries, self._parts = split_by_prefix("in_axes", in_axes, args)
        self._axes, self.mapped = [axis for _, axis in entries], []
        for (outer, axis), part in zip(entries, self._parts, strict=True):
            for inner, x in jax.tree.leaves_with_path(None if axis is None else part):
                if not is_array(x) or not -x.ndim <= axis < x.ndim or x.shape[axis] != count:
                    raise ValueError(
                        f"args{jax.tree_util.keystr(outer + inner)} is {describe(x)}, but needs "
                        f"{count} slices on axis {axis}, one for each module. To give all modules "
                        "the same value, use None in `in_axes`."
                    )
                self.mapped.append(jnp.moveaxis(x, axis, 0))
        self.row_types = [member_type(x, 0) for x in self.mapped]

    def row(self, index: int) -> list[Any]:
        return [x[index] for x in self.mapped]

    def call(self, module: Callable[..., PyTree], kwargs: Any, row: Sequence[Any]) -> PyTree:
        given = iter(row)
        parts = [
            part if axis is None else jax.tree.map(lambda _: next(given), part)
            for axis, part in zip(self._axes, self._parts, strict=True)
        ]
        return module(*self._prefix.unflatten(parts), **kwargs)


class _StateEffects:
    """Holds back a traced module's writes to Haiku's state, where they would leak its tracers."""

    def __init__(self, before: Params) -> None:
        self._before = before
        self.pending: dict[str, Any] = {}
        self.read: set[str] = set()

    def getter(self, next_getter: Any, value: Any, context: Any) -> Any:
        self.read.add(context.full_name)
        return next_getter(self.pending.get(context.full_name, value))

    def setter(self, next_setter: Any, value: Any, context: Any) -> Any:
        self.pending[context.full_name] = next_setter(value)
        module, _, name = context.full_name.rpartition("/")
        return self._before.get(module, {}).get(name)

    def write(self, values: Sequence[Any]) -> None:
        for full_name, value in zip(self.pending, values, strict=True):
            module, _, name = full_name.rpartition("/")
            if module == hk.current_name():
                hk.set_state(name, value)
            else:
                _StateWriter(name=hk.force_name(module))(name, value)


class _StateWriter(hk.Module):
    def __call__(self, name: str, value: Any) -> None:
        hk.set_state(name, value)


def _run_pure(call: Any, effects: _StateEffects, sequence: Any, row: list[Any]) -> Any:
    """The key sequence afterwards, the module's output, and the state that it wrote."""
    outer = hk.maybe_get_rng_sequence_state()
    try:
        if sequence is not None:
            hk.replace_rng_sequence_state(sequence)
        getter = hk.custom_getter(effects.getter, params=False, state=True)
        with getter, hk.custom_setter(effects.setter):
            y = call(row)
        return hk.maybe_get_rng_sequence_state(), y, list(effects.pending.values())
    finally:
        effects.pending = dict.fromkeys(effects.pending)
        if outer is not None:
            hk.replace_rng_sequence_state(outer)


def _check_independent(effects: Sequence[_StateEffects]) -> None:
    writers: dict[str, int] = {}
    for i, member in enumerate(effects):
        for name in writers.keys() & (member.read | member.pending.keys()):
            raise ValueError(
                f"Module {i} uses the state {name!r}, which module {writers[name]} changes, so "
                "they cannot run side by side. Give each its own, or call them in a loop."
            )
        writers.update(dict.fromkeys(member.pending, i))


class _Ensemble(hk.Module):
    def __init__(self, make: Callable[[], Any], n: int, in_axes: Any, name: str) -> None:
        super().__init__(name=name)
        self._make, self._n, self._in_axes = make, n, in_axes

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        member = hk.transform_with_state(lambda args: self._make()(*args, **kwargs))
        axes = tuple(self._in_axes) if isinstance(self._in_axes, list) else self._in_axes

        def keys() -> Any:
            key = hk.maybe_next_rng_key()
            return key if key is None else jax.random.split(key, self._n)

        init_all = mapping.vmap(member.init, (0, axes), axis_size=self._n)
        init, updater = hk.lift_with_state(init_all, allow_reuse=True, name=_MEMBERS)
        try:
            params, state = init(keys() if hk.running_init() else None, args)
            apply = mapping.vmap(member.apply, (0, 0, 0, axes), axis_size=self._n)
            y, state = apply(params, state, keys(), args)
        except BaseException:
            updater.ignore_update()
            raise
        updater.update(state)
        return y


def ensemble(
    make: Callable[[], Callable[..., PyTree]], n: int, in_axes: Any = 0, name: str | None = None
) -> Callable[..., PyTree]:
    """A module of `n` members with stacked parameters and state, which compiles as one does.

    Args:
        make: builds one member.
        n: the number of members.
        in_axes: as for `jax.vmap`. Keyword arguments go to every member as they are.
        name: the module's name, by default "ensemble".
    """
    return _Ensemble(make, checked_count("n", n), in_axes, name or "ensemble")


def stack_params(
    params: Params, names: Sequence[str], ensemble: str = "ensemble", member: str | None = None
) -> dict[str, Any]:
    """Parameters or state, from the layout of a loop or `map` to that of `ensemble`.

    Args:
        params: other modules' entries are kept as they are.
        names: the loop's modules in order, such as `["lstm", "lstm_1"]`.
        ensemble: the full name of the ensemble.
        member: the name of the module that `make` builds; by default, the last part of `names[0]`.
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
    params: Params, names: Sequence[str], ensemble: str = "ensemble"
) -> dict[str, Any]:
    """The reverse of `stack_params`."""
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


def _under(params: Params, name: str) -> dict[str, Any]:
    """The entries of a module and its submodules, by what follows its name."""
    inside = (module for module in params if module == name or module.startswith(name + "/"))
    return {module[len(name) :]: params[module] for module in inside}


def fast_eval_shape(fn: Callable[..., PyTree], /, *args: Any, **kwargs: Any) -> PyTree:
    """`jax.eval_shape` without running initializers, inside or outside a transform.

    It leaves parameters, state and keys untouched.
    """

    def zeros(next_creator: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Any:
        return next_creator(shape, dtype, jnp.zeros)

    shapes = []

    def find_shapes() -> None:
        with hk.custom_creator(zeros, params=True, state=True), shapes_only(True):
            shapes.append(hk.eval_shape(lambda a, k: fn(*a, **k), args, kwargs))

    try:
        hk.running_init()
    except ValueError:  # Haiku takes a creator only inside a transform
        hk.transform_with_state(find_shapes).init(None)
    else:
        find_shapes()
    return shapes[0]
