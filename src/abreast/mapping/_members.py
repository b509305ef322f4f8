"""`Members`: many pytrees or modules as one pytree, which can be called."""

from collections.abc import Iterable

import jax

from abreast.mapping._engine import run_map
from abreast.mapping._options import Options
from abreast.mapping.describe import Call, sequence_argument, unmapped_argument
from abreast.trees import BaseMembers, PyTree, _Layout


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
        shared = unmapped_argument("args", args), unmapped_argument("kwargs", kwargs)
        arguments = [sequence_argument("members", self), *shared]
        return run_map(Call(_call_member, arguments, 0), len(self), Options(), Members)


def _call_member(values: list[PyTree]) -> PyTree:
    member, args, kwargs = values
    if not callable(member):
        raise TypeError(
            f"The members are of type {type(member).__name__}, which cannot be called. "
            "Apply a function to them with ab.map(fn, members)."
        )
    return member(*args, **kwargs)
