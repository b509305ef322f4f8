"""How fast one core does each kind of work. `python -m benchmarks.rates` fits these."""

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
        operation: the seconds to start one.
        step: the seconds for one turn of a loop.
        parallel_flops: those of one product that are worth another core.
        parallel_bytes: likewise, for any other operation.
        near_miss: the share that is added to work that has left the cores' own caches.
        far_miss: likewise, for the cache that they share.
        transposed_miss: as `near_miss`, for a transposition.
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
    near_miss: float
    far_miss: float
    transposed_miss: float
    overlap: float


# Fitted on 2 cores of an AMD EPYC, with JAX 0.10 and with 0.12.
_OLDER_CPU = Rates(
    flops=1.26e11,
    values=1.2e10,
    packing=3.6e10,
    rereading=5.4e9,
    transposing=1.5e10,
    gathering=1.6e10,
    preparing=5.2e9,
    regrouping=1.6e10,
    copying=4.5e10,
    storing=7.5e8,
    paging=5.4e9,
    operation=7.5e-8,
    step=3.2e-6,
    parallel_flops=1.7e7,
    parallel_bytes=3.8e4,
    near_miss=1.0,
    far_miss=1.6,
    transposed_miss=0.43,
    overlap=0.15,
)
_NEWER_CPU = Rates(
    flops=1.1e11,
    values=1.6e10,
    packing=1.7e10,
    rereading=7.4e9,
    transposing=1.9e10,
    gathering=9e9,
    preparing=3.2e9,
    regrouping=6e9,
    copying=1e10,
    storing=1.35e9,
    paging=1e10,
    operation=7.5e-8,
    step=8.3e-6,
    parallel_flops=3e6,
    parallel_bytes=1.9e5,
    near_miss=0.07,
    far_miss=1.3,
    transposed_miss=2.2,
    overlap=0.15,
)
CPU = _NEWER_CPU if HAS_PRODUCT_LIBRARY else _OLDER_CPU

# Estimates for a hundredth of a card of 50 TFLOPS and 1.5 TB/s. None has been measured.
ACCELERATOR = Rates(
    flops=5e11,
    values=2e10,
    packing=1e12,
    rereading=1.5e10,
    transposing=1e12,
    gathering=5e9,
    preparing=1e11,
    regrouping=7e9,
    copying=7e9,
    storing=2e9,
    paging=1e15,
    operation=2e-6,
    step=1e-5,
    parallel_flops=2e6,
    parallel_bytes=2e4,
    near_miss=0,
    far_miss=0,
    transposed_miss=0,
    overlap=0,
)
