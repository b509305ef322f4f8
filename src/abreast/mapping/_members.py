"""`Members`: many pytrees or modules as one pytree, which can be called."""

from collections.abc import Callable, Iterable

import jax

from abreast.mapping._engine import run_map
from abreast.mapping._options import Options
from abreast.mapping.describe import Call, sequence_argument, unmapped_argument
from abreast.programs import cached, hardware_of, is_checking_values
from abreast.support import check_integers_fit
from abreast.trees import BaseMembers, PyTree, _Layout, is_array, package_of, rules_for


@jax.tree_util.register_pytree_with_keys_class
class Members(BaseMembers):
    """A sequence of pytrees or modules, stored stacked, that is itself a pytree.

    Only arrays are its leaves. Members that differ in anything else (an activation, a flag, a
    Python number) or in a shape or dtype are of different kinds, and each kind is stacked apart.

    Args:
        items: the members.
        shared: a predicate on a leaf's path, as `jax.tree_util.keystr` prints it. The leaves it
            selects must be equal in all members, and are stored once.

    >>> import jax.numpy as jnp
    >>> members = Members([{"w": jnp.ones(2)}, {"w": jnp.zeros(3)}, {"w": jnp.zeros(2)}])
    >>> members
    Members(3 of 2 kinds)
    >>> members[1]["w"].shape
    (3,)
    """

    @classmethod
    def tree_unflatten(cls, layout: _Layout, leaves: Iterable[jax.Array]) -> "Members":
        return super(Members, Members).tree_unflatten(layout, leaves)  # a subclass is no pytree

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        """Calls every member on the same arguments, and stacks the results on axis 0.

        Args:
            *args: passed whole to every member.
            **kwargs: likewise.

        Returns:
            As for `map`: where one member gives shape `(...)`, this has `(members, ...)`.

        >>> Members([jax.nn.relu, abs])(jax.numpy.array([-1, 2])).tolist()
        [[0, 2], [1, 2]]
        """
        arrays = jax.tree.leaves((args, kwargs))
        is_plain = type(self) is Members and not is_checking_values()
        if is_plain and all(map(_is_concrete, [*self._leaves, *arrays])):
            device = hardware_of([*self._leaves, *arrays]).device
            if jitted := cached(_jitted_if_closed, self._layout, device):
                for array in arrays:
                    check_integers_fit("An argument of the members", array)
                return jitted(self, args, kwargs)
        return _call_all(self, args, kwargs)


def _is_concrete(value: object) -> bool:
    return is_array(value) and not isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)


def _jitted_if_closed(layout: _Layout, device: jax.Device | None) -> Callable[..., PyTree] | None:
    """Members that can read no global of the user's need not be traced at every call."""
    for kind in layout.kinds:
        cls, static = kind.structure.treedef.node_data() or (object, None)
        if package_of(cls) != "abreast" or not rules_for(cls).is_closed(static):
            return None

    def abreast_members(members: Members, args: PyTree, kwargs: PyTree) -> PyTree:
        with jax.default_device(device):  # traced arrays do not say where they are
            return _call_all(members, args, kwargs)

    return jax.jit(abreast_members)


def _call_all(members: Members, args: PyTree, kwargs: PyTree) -> PyTree:
    shared = unmapped_argument("args", args), unmapped_argument("kwargs", kwargs)
    arguments = [sequence_argument("members", members), *shared]
    return run_map(Call(_call_member, arguments, 0), len(members), Options(), Members)


def _call_member(values: list[PyTree]) -> PyTree:
    member, args, kwargs = values
    if not callable(member):
        raise TypeError(
            f"The members are of type {type(member).__name__}, which cannot be called. "
            "Apply a function to them with ab.map(fn, members)."
        )
    return member(*args, **kwargs)
