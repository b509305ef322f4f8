"""A loop over Haiku modules as one computation, with the loop's parameter names."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from abreast import mapping
from abreast.mapping import (
    checked_options,
    is_jit_disabled,
    is_mapped_specially,
    member_type,
    split_by_prefix,
)
from abreast.programs import stage
from abreast.support import needs_extra
from abreast.trees import (
    NodeRules,
    PyTree,
    describe,
    is_array,
    listed,
    register_node,
    stack,
)

with needs_extra("haiku", "abreast.interop.haiku"):
    import haiku as hk

_Row = Sequence[jax.Array]  # one module's slice of each mapped array
Next = Callable[..., PyTree]  # the rest of a chain of Haiku's getters, setters or creators
_OPTIONS = "out_axes", "chunk", "memory"


def map(
    modules: Sequence[Callable[..., PyTree]], *args: PyTree, in_axes: PyTree = 0, **kwargs: object
) -> PyTree:
    """Calls each module on its slice of `args`, and stacks the results on axis 0.

    Parameters, state and random keys are those of a Python loop over `modules`, so its checkpoints
    load. Every module is traced, and those that prove alike run as one batch.

    Args:
        modules: Haiku modules, or functions that use Haiku.
        *args: the modules' arguments.
        in_axes: as for `jax.vmap`; None gives all modules the same value.
        **kwargs: `out_axes`, `chunk` and `memory` are as for `ab.map`, unless a module takes an
            argument of that name. All others are passed to every module as they are.

    Returns:
        What one module returns, by default with each array of shape `(len(modules), ...)`.

    >>> def forward(x):
    ...     return map([hk.Linear(4), hk.Linear(4)], x, in_axes=None)
    >>> params = hk.transform(forward).init(jax.random.key(0), jnp.ones(3))
    >>> list(params)
    ['linear', 'linear_1']
    """
    modules = listed("modules", modules)
    ours = [n for n in _OPTIONS if n in kwargs and not any(_takes(m, n) for m in modules)]
    options: dict[str, Any] = {name: kwargs.pop(name) for name in ours}
    out_axes = options.pop("out_axes", 0)
    checked_options(options.get("chunk"), options.get("memory"), "auto")
    slices = _Slices(args, in_axes, len(modules))
    calls = [functools.partial(slices.call, module, kwargs) for module in modules]
    # Parameters must be made one by one; and a module that repeats may pass state to itself.
    if hk.running_init() or is_jit_disabled() or len({id(m) for m in modules}) < len(modules):
        results = stack([call(slices.row(i)) for i, call in enumerate(calls)])
        return _with_out_axes(results, out_axes, len(modules))

    effects, runs, sequence = [], [], hk.maybe_get_rng_sequence_state()
    for call in calls:
        effects.append(_StateEffects(hk.get_current_state()))
        staged = stage(functools.partial(_run_pure, call, effects[-1]), sequence, slices.row_types)
        runs.append(functools.partial(staged, sequence))
        # Each module starts from the keys that the one before it would have left.
        sequence = staged.part(0)(sequence, slices.row_types)
    _check_independent(effects)
    if sequence is not None:
        hk.replace_rng_sequence_state(sequence)

    y, written = mapping.map(
        lambda run, *row: run(list(row))[1], runs, *slices.mapped, out_axes=(out_axes, 0), **options
    )
    for member_effects, values in zip(effects, written, strict=True):
        member_effects.write(values.values)
    return y


def _takes(module: Callable[..., PyTree], name: str) -> bool:
    if isinstance(module, hk.Sequential):  # which hands its keywords to its first layer
        return any(_takes(first, name) for first in module.layers[:1])
    parameters = inspect.signature(module).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def _with_out_axes(stacked: PyTree, out_axes: PyTree, count: int) -> PyTree:
    def arranged(part: PyTree, axis: PyTree) -> PyTree:
        if axis is None and (hk.running_init() or is_jit_disabled()):  # else it is checked
            return jax.tree.map(lambda y: y[0] if is_array(y) else y, part)
        return part if axis == 0 else mapping.vmap(lambda y: y, 0, axis, axis_size=count)(part)

    prefix, entries, parts = split_by_prefix("out_axes", out_axes, stacked)
    return prefix.unflatten(arranged(p, axis) for p, (_, axis) in zip(parts, entries, strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Written:
    """State that one module wrote. As a module, it may differ between members of a map."""

    values: list[PyTree]


register_node(_Written, NodeRules())


class _Slices:
    """The arguments of a map, with those that are mapped moved to axis 0."""

    def __init__(self, args: tuple[PyTree, ...], in_axes: PyTree, count: int) -> None:
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        self._prefix, entries, self._parts = split_by_prefix("in_axes", in_axes, args)
        self._axes, self.mapped = [axis for _, axis in entries], []
        for (outer, axis), part in zip(entries, self._parts, strict=True):
            mapped = None if axis is None else part
            for inner, x in jax.tree.leaves_with_path(mapped, is_mapped_specially):
                if is_mapped_specially(x):
                    raise TypeError(
                        f"args{jax.tree_util.keystr(outer + inner)} is a {type(x).__name__}, but "
                        "only arrays can be mapped here. Pass those, or use None in `in_axes`."
                    )
                has_axis = is_array(x) and -x.ndim <= axis < x.ndim
                if not has_axis or x.shape[axis] != count:
                    raise ValueError(
                        f"args{jax.tree_util.keystr(outer + inner)} is {describe(x)}, but needs "
                        f"{count} slices on axis {axis}, one for each module. To give all modules "
                        "the same value, use None in `in_axes`."
                    )
                self.mapped.append(jnp.moveaxis(x, axis, 0))
        self.row_types = [member_type(x, 0) for x in self.mapped]

    def row(self, index: int) -> _Row:
        return [x[index] for x in self.mapped]

    def call(
        self, module: Callable[..., PyTree], kwargs: Mapping[str, object], row: _Row
    ) -> PyTree:
        given = iter(row)
        parts = [
            part if axis is None else jax.tree.map(lambda _: next(given), part)
            for axis, part in zip(self._axes, self._parts, strict=True)
        ]
        return module(*self._prefix.unflatten(parts), **kwargs)


class _StateEffects:
    """Holds back a traced module's writes to Haiku's state, where they would leak its tracers."""

    def __init__(self, before: hk.Params) -> None:
        self._before = before
        self.pending: dict[str, PyTree] = {}
        self.read: set[str] = set()

    def getter(self, next_getter: Next, value: PyTree, context: hk.GetterContext) -> PyTree:
        self.read.add(context.full_name)
        return next_getter(self.pending.get(context.full_name, value))

    def setter(self, next_setter: Next, value: PyTree, context: hk.SetterContext) -> PyTree:
        self.pending[context.full_name] = next_setter(value)
        module, _, name = context.full_name.rpartition("/")
        return self._before.get(module, {}).get(name)

    def write(self, values: Sequence[PyTree]) -> None:
        for full_name, value in zip(self.pending, values, strict=True):
            module, _, name = full_name.rpartition("/")
            if module == hk.current_name():
                hk.set_state(name, value)
            else:
                _StateWriter(name=hk.force_name(module))(name, value)


class _StateWriter(hk.Module):
    def __call__(self, name: str, value: PyTree) -> None:
        hk.set_state(name, value)


def _run_pure(
    call: Callable[[_Row], PyTree], effects: _StateEffects, sequence: PyTree, row: _Row
) -> PyTree:
    """The key sequence afterwards, and a pair of the module's output and the state it wrote."""
    outer = hk.maybe_get_rng_sequence_state()
    try:
        if sequence is not None:
            hk.replace_rng_sequence_state(sequence)
        getter = hk.custom_getter(effects.getter, params=False, state=True)
        with getter, hk.custom_setter(effects.setter):
            y = call(row)
        return hk.maybe_get_rng_sequence_state(), (y, _Written(list(effects.pending.values())))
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
