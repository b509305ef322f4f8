"""How fast one core does each kind of work. `python -m benchmarks.mapping.rates` fits these."""

from typing import NamedTuple

from abreast.programs._jax_versions import HAS_PRODUCT_LIBRARY


class Rates(NamedTuple):
    """All down to `paging` are flops or bytes a second.

    Attributes:
        flops: of products and convolutions.
        values: of all intermediate values, fused or not.
        packing: of the operands of a batched product, which is slower than a plain one.
        rereading: of a shared operand, which each step reads again.
        transposing: of the own operand and the result of a product that batching widens.
        gathering: of a convolution's patches.
        preparing: of the operands of a convolution that does not run as a product.
        regrouping: of the operands and the result of a batched convolution.
        copying: of a step's rows, out of the arguments and into the gradients.
        storing: of the values that a loop keeps for its backward pass.
        paging: of scratch that comes fresh from the system at every call.
        operation: the seconds to start one that is not fused into another.
        step: the seconds for one turn of a loop.
        parallel_flops: those of one product that are worth another core.
        parallel_bytes: likewise, for any other operation.
        far_miss: the share that is added to work that has left the cache that the cores share.
        overlap: the share of idle cores that steps written side by side put to use.
    """

    flops: float
    values: float
    packing: float
    rereading: float
    transposing: float
    gathering: float
    preparing: float
    regrouping: float
    copying: float
    storing: float
    paging: float
    operation: float
    step: float
    parallel_flops: float
    parallel_bytes: float
    far_miss: float
    overlap: float

    def seconds(self, flops: float = 0, value_bytes: float = 0) -> float:
        """The time that one core takes for that much of a `Profile`'s work, if it is in cache."""
        return flops / self.flops + value_bytes / self.values


# Fitted on 2 cores of an AMD EPYC, with JAX 0.10 and with 0.12. `operation` and `overlap` are set
# by hand, since they are lost in the noise. So is the older `far_miss`, which has to stand for the
# cores' own caches too.
_OLDER_CPU = Rates(
    flops=1.7e11,
    values=7.3e9,
    packing=2.9e10,
    rereading=5.5e9,
    transposing=1.7e10,
    gathering=1.8e10,
    preparing=3.8e9,
    regrouping=1.6e10,
    copying=3.9e10,
    storing=7.7e8,
    paging=4.7e9,
    operation=3e-7,
    step=2.6e-6,
    parallel_flops=2.9e7,
    parallel_bytes=4.4e4,
    far_miss=4,
    overlap=0.15,
)
_NEWER_CPU = Rates(
    flops=1.1e11,
    values=1.3e10,
    packing=2.3e10,
    rereading=6.9e9,
    transposing=2.2e10,
    gathering=8.5e9,
    preparing=3.1e9,
    regrouping=5.8e9,
    copying=1.1e10,
    storing=1.9e9,
    paging=9.2e9,
    operation=1e-7,
    step=9e-6,
    parallel_flops=1.6e6,
    parallel_bytes=1.4e5,
    far_miss=1.2,
    overlap=0.15,
)
CPU = _NEWER_CPU if HAS_PRODUCT_LIBRARY else _OLDER_CPU

# For one of a card's hundred or so cores. `flops`, `values` and `regrouping` are set from the times
# of six schedules each for small MLPs and two sizes of convnets on an H200. The rest are estimates.
ACCELERATOR = Rates(
    flops=1.2e12,
    values=3e10,
    packing=1e12,
    rereading=1.5e10,
    transposing=1e12,
    gathering=5e9,
    preparing=1e11,
    regrouping=1e11,
    copying=7e9,
    storing=2e9,
    paging=1e15,
    operation=5e-6,
    step=1e-5,
    parallel_flops=2e6,
    parallel_bytes=2e4,
    far_miss=0,
    overlap=0,
)
