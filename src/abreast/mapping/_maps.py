"""`map` and `vmap`."""

import functools
from collections.abc import Callable, Hashable, Iterable

import jax

from abreast.mapping._engine import run_map
from abreast.mapping._members import Members
from abreast.mapping._options import Strategy, checked_options
from abreast.mapping.describe import (
    Call,
    axis_argument,
    common_size,
    sequence_argument,
    split_by_prefix,
)
from abreast.support import checked_count, is_symbolic
from abreast.trees import PyTree, describe


def map(
    fn: Callable[..., PyTree],
    *sequences: Iterable[PyTree],
    out_axes: PyTree = 0,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
    mesh: jax.sharding.Mesh | None = None,
    pack: bool = True,
) -> PyTree:
    """Applies a function to every member in one computation, and stacks the results in order.

    Args:
        fn: takes one member of each sequence.
        *sequences: each a list, a tuple, a NumPy object array, a `Members`, or an array whose
            first axis holds the members. Numbers that stand bare or in plain containers become
            weakly typed arrays; booleans, and numbers inside modules, stay Python values.
        out_axes: for each part of the result, the axis for the members, `"sum"` or `"mean"`.
        chunk: the most members that run at once, in the backward pass too.
        memory: a budget for the scratch of this call and of its first reverse derivative: bytes,
            or text such as `"512MiB"`.
        strategy: `"auto"` lets the planner predict the fastest way, and `"tune"` has it time the
            few best. `"vmap"`, `"scan"` and `"loop"` choose one.
        mesh: its first axis spreads the members over devices; `chunk` and `memory` hold on each.
        pack: whether members that differ in sizes, numbers or activations may share one program.

    Returns:
        The results of `fn`, stacked: by default, shape `(...)` becomes `(members, ...)`. A module
        that is returned under an axis of 0 comes back as `Members`.

    >>> map(lambda p, x: p["a"] * x, [{"a": 3}, {"a": 4}], [2, 10]).tolist()
    [6, 40]
    """
    options = checked_options(chunk, memory, strategy, mesh, pack)
    _check_callable(fn)
    if not sequences:
        raise TypeError("ab.map needs at least one sequence of members after `fn`.")
    arguments = [sequence_argument(f"sequences[{i}]", s) for i, s in enumerate(sequences)]
    size = common_size(arguments, None, " Close over a value that all members share.")
    _check_entries("out_axes", out_axes, "sum", "mean")
    return run_map(Call(lambda values: fn(*values), arguments, out_axes), size, options, Members)


def vmap(
    fn: Callable[..., PyTree],
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    *,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
    mesh: jax.sharding.Mesh | None = None,
    pack: bool = True,
) -> Callable[..., PyTree]:
    """Vectorizes a function like `jax.vmap`, but also over unlike members and in bounded memory.

    Args:
        fn: the function of one member.
        in_axes: as for `jax.vmap`; keyword arguments are mapped over axis 0. A list is a pytree.
            A `Members` or an object array is mapped member by member. An unmapped argument may be
            any Python value.
        out_axes: as for `jax.vmap`; an entry may also be `"sum"` or `"mean"`.
        axis_name: names the member axis for collectives. All members must then run in one step.
        axis_size: the number of members, if no argument is mapped.
        chunk: as for `map`.
        memory: as for `map`.
        strategy: as for `map`.
        mesh: as for `map`.
        pack: as for `map`.

    Returns:
        A function that takes the arguments of all members, and returns what `map` would.

    >>> vmap(jax.numpy.dot, (0, None), "sum", chunk=2)(jax.numpy.eye(3), jax.numpy.ones(3)).item()
    3.0
    """
    options = checked_options(chunk, memory, strategy, mesh, pack)
    _check_callable(fn)
    _check_entries("out_axes", out_axes, "sum", "mean")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    _check_entries("in_axes", in_axes)
    size = axis_size
    if size is not None and not is_symbolic(size):
        size = checked_count("axis_size", size, least=0)

    @functools.wraps(fn, updated=())
    def mapped(*args: PyTree, **kwargs: PyTree) -> PyTree:
        if isinstance(in_axes, tuple) and len(in_axes) != len(args):
            raise ValueError(
                f"`in_axes` has {len(in_axes)} entries, but the call has {len(args)} positional "
                "arguments. Give one entry for each."
            )
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        prefix, entries, subtrees = split_by_prefix("in_axes", tuple(axes), args)
        arguments = [
            axis_argument(f"args{jax.tree_util.keystr(path)}", subtree, axis)
            for (path, axis), subtree in zip(entries, subtrees, strict=True)
        ]
        arguments += [axis_argument(name, value, 0) for name, value in kwargs.items()]

        def call(values: list[PyTree]) -> PyTree:
            named = dict(zip(kwargs, values[len(entries) :], strict=True))
            return fn(*prefix.unflatten(values[: len(entries)]), **named)

        hint = " A list is a pytree here; to map over its items, use ab.map."
        has_list = any(isinstance(arg, list) for arg in args)
        members = common_size(arguments, size, hint if has_list else "")
        return run_map(Call(call, arguments, out_axes), members, options, Members, axis_name)

    return mapped


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"`fn` must be the function of one member, but is {describe(fn)}.")


def _check_entries(argument: str, axes: PyTree, *words: str) -> None:
    for entry in jax.tree.leaves(axes):
        if type(entry) is not int and not (isinstance(entry, str) and entry in words):
            allowed = ", ".join(["an integer", *(repr(word) for word in words)])
            raise TypeError(f"Each entry of `{argument}` must be {allowed} or None, not {entry!r}.")
