"""Keeping XLA's CPU compiler from fusing work into its neighbours."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import ArrayLike

from abreast.programs._hardware import hardware_of

T = TypeVar("T")


def unfused(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn` as a call that is never inlined, so that its inputs and result are stored.

    XLA would otherwise repeat cheap-looking work in each consumer. An optimization barrier is not
    enough, since it is dropped before fusion. Equal calls of equal arrays still run only once.
    """

    @jax.jit
    def unfused_call(*arrays: ArrayLike) -> T:
        with set_xla_metadata(inlineable="true"):  # for the jitted functions that `fn` calls
            return fn(*arrays)

    def call(*arrays: ArrayLike) -> T:
        if not hardware_of().is_cpu:
            return fn(*arrays)
        with set_xla_metadata(inlineable="false"):
            output: T = unfused_call(*arrays)
        return output

    return call
