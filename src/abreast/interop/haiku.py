"""Many Haiku modules as one computation, inside `hk.transform`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from abreast import mapping
from abreast.interop import _haiku_hooks  # noqa: F401
from abreast.mapping import (
    Options,
    checked_options,
    is_jit_disabled,
    is_mapped_specially,
    member_type,
    split_by_prefix,
)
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

_ByModule = dict[str, Mapping[str, jax.Array]]
_Row = Sequence[jax.Array]  # one module's slice of each mapped array
_Next = Callable[..., PyTree]  # the rest of a chain of Haiku's getters, setters or creators
_Make = Callable[[], Callable[..., PyTree]]
_MEMBERS = "members"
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

    def getter(self, next_getter: _Next, value: PyTree, context: hk.GetterContext) -> PyTree:
        self.read.add(context.full_name)
        return next_getter(self.pending.get(context.full_name, value))

    def setter(self, next_setter: _Next, value: PyTree, context: hk.SetterContext) -> PyTree:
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
    def _mapped(self, fn: _Next, args: PyTree, in_axes: PyTree, out_axes: PyTree) -> PyTree:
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
    """A module of `n` members with stacked parameters and state, which compiles as one does.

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
    >>> params = hk.transform(forward).init(jax.random.key(0), jnp.ones(3))
    >>> params["ensemble/members/linear"]["w"].shape
    (5, 3, 4)
    """
    options = checked_options(chunk, memory, "auto")
    return _Ensemble(make, checked_count("n", n), in_axes, out_axes, options, name or "ensemble")


def stack_params(
    params: hk.Params, names: Sequence[str], ensemble: str = "ensemble", member: str | None = None
) -> _ByModule:
    """Parameters or state, from the layout of a loop or `map` to that of `ensemble`.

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
    """The reverse of `stack_params`.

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


def fast_eval_shape(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """`jax.eval_shape` without running initializers, inside or outside a transform.

    It leaves parameters, state and keys untouched.

    Args:
        fn: a function, which may use Haiku modules.
        *args: its arguments, as pytrees of arrays or `jax.ShapeDtypeStruct`s.
        **kwargs: its keyword arguments, likewise.

    Returns:
        What `fn` returns, with a `jax.ShapeDtypeStruct` for each array.
    """

    def zeros(next_creator: _Next, shape: Sequence[int], dtype: DTypeLike, *_: object) -> PyTree:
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
