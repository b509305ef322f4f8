"""The seconds that a schedule should take, from a member's work and the hardware's rates."""

import dataclasses
import functools
import math
from typing import NamedTuple

from abreast.mapping.plan._plan import Schedule
from abreast.programs import STORED_SHARE, Hardware, Product, Profile, Window
from abreast.programs.passes import SMALL_PATCH_ELEMENTS, WIDE_FEATURES, suits_strips

_KEPT_BY_LOOPS = 0.35  # the share of a loop's values that its backward pass keeps
_REUSED_SCRATCH = 32 << 20  # the allocator hands more back to the system after every call


class Derivative(NamedTuple):
    """Whether a gradient is taken of any own input, and of any shared one."""

    of_own: bool = False
    of_shared: bool = False


def predict_seconds(
    work: Profile, schedule: Schedule, derivative: Derivative, hardware: Hardware
) -> float:
    return _Prediction(work, schedule, derivative, hardware).seconds()


@dataclasses.dataclass
class _Prediction:
    work: Profile
    schedule: Schedule
    derivative: Derivative
    hardware: Hardware

    def __post_init__(self) -> None:
        self.rates, self.chunk = self.hardware.rates, self.schedule.chunk
        self.has_gradient = any(self.derivative)
        self.repeats_forward = self.has_gradient and self.schedule.backward == "recomputed"
        self.at_once = min(self.chunk * self.schedule.unroll, self.schedule.members)
        self.rows = self.work.input_bytes * (1 + self.has_gradient)  # with their gradients
        self.is_uneven = self.schedule.members % self.chunk > 0

    def seconds(self) -> float:
        members, rates = self.schedule.members, self.rates
        passes = 1 + 2 * self.has_gradient + self.repeats_forward
        products = sum(self._product(p) * p.repeats * self._passes(p) for p in self.work.products)
        one_member = products + passes * self._values() + self._copies()
        one_step = passes * self.work.kernels * rates.operation
        one_step += 0 if self.schedule.is_one_step else rates.step
        scratch = self._scratch()
        # The scratch is only an estimate, so this cost sets in gradually.
        paging = scratch / rates.paging * _beyond(scratch**4, _REUSED_SCRATCH**4)
        return members * one_member + math.ceil(members / self.chunk) * one_step + paging

    def _passes(self, product: Product) -> int:
        """It runs again for the gradient of each operand that has one."""
        has_two = not product.shared_bytes or self.derivative.of_shared
        return 1 + self.has_gradient * (1 + has_two) + self.repeats_forward

    def _product(self, product: Product) -> float:
        if product.window is not None:
            return self._convolution(product, product.window)
        rates, is_batched = self.rates, self.chunk > 1
        reading = product.shared_bytes / self.chunk / rates.rereading
        if is_batched and not product.shared_bytes:
            reading += product.own_bytes / rates.packing
        seconds = rates.seconds(flops=product.flops) + reading * self._step_misses
        seconds /= self._cores(product.flops * self.chunk, rates.parallel_flops)
        if is_batched and product.is_transposed:
            moved = product.own_bytes / product.repeats + product.result_bytes
            seconds += moved / rates.transposing / self._movers
        return seconds

    def _convolution(self, product: Product, window: Window) -> float:
        rates, patches = self.rates, self._patch_bytes(product, window)
        is_product = self._runs_as_a_product(product, window)
        seconds = rates.seconds(flops=product.flops)
        if is_product:
            reading = patches / rates.gathering + (self.chunk > 1) * patches / rates.packing
            seconds += reading * self._misses(patches * self.chunk)
        elif self._runs_by_strips(window):  # one set for the input, and one for the result
            seconds += 2 * patches / max(window.taps) / rates.gathering
        else:
            seconds += product.own_bytes / rates.preparing
            if self.hardware.is_cpu:  # its kernel gathers patches too, and narrow ones slowly
                is_kernel = self.schedule.convolutions == "kernel"
                slowness = 1 + is_kernel * WIDE_FEATURES / window.images[-1]
                seconds += patches / rates.gathering * slowness
        # A CPU convolves one member after another, and cuDNN all of them at once.
        is_one_call = is_product or product.shared_bytes or not self.hardware.is_cpu
        together = self.chunk if is_one_call else 1
        seconds /= self._cores(product.flops * together, rates.parallel_flops)
        if self.chunk > 1 and (product.is_transposed or not product.shared_bytes):
            moved = product.own_bytes + product.result_bytes
            seconds += moved / rates.regrouping * self._misses(self.chunk * moved) / self._movers
        return seconds

    def _patch_bytes(self, product: Product, window: Window) -> float:
        """One member's share: those of a shared input are gathered once a step."""
        return window.patch_bytes / (self.chunk if product.is_transposed else 1)

    def _runs_as_a_product(self, product: Product, window: Window) -> bool:
        if self.schedule.convolutions != "fitted":
            return self.schedule.convolutions == "patches"
        is_grouped = window.groups > 1 or (self.chunk > 1 and not product.shared_bytes)
        return is_grouped and window.patch_elements < SMALL_PATCH_ELEMENTS

    def _runs_by_strips(self, window: Window) -> bool:
        may = self.schedule.convolutions == "fitted" and window.is_plain
        return may and suits_strips(window.images, window.taps, window.positions, window.outputs)

    def _values(self) -> float:
        size, rates = self.work.value_bytes, self.rates
        each = self.chunk * size / max(1, self.work.operations)
        seconds = rates.seconds(value_bytes=size) * self._step_misses
        return seconds / self._cores(each, rates.parallel_bytes)

    def _copies(self) -> float:
        """A short last step makes XLA copy all rows once more."""
        if self.schedule.is_one_step:
            return 0
        seconds = self.rows * (1 + self.is_uneven) / self.rates.copying
        seconds *= self._misses(self.chunk * self.work.input_bytes)
        if self._stores and self.schedule.has_loop:
            seconds += self._held / self.rates.storing
        return seconds / self._movers

    def _scratch(self) -> float:
        members, products = self.schedule.members, self.work.products
        size = 2 * self._held * (members if self._stores else self.at_once)
        if self.chunk > 1:
            size += self.at_once * sum(p.own_bytes for p in products if p.is_transposed)
        if not self.schedule.is_one_step:
            size += self.rows * (self.at_once + members * self.is_uneven)
        windows = [(p, p.window) for p in products if p.window is not None]
        patches = sum(self._patch_bytes(*w) for w in windows if self._runs_as_a_product(*w))
        return size + self.chunk * patches

    @property
    def _stores(self) -> bool:
        return self.has_gradient and self.schedule.backward == "stored"

    @property
    def _held(self) -> float:
        """The bytes that one member keeps. A gradient needs those of every turn of its loops."""
        if not self.has_gradient:
            return STORED_SHARE * self.work.step_bytes / 2
        in_loops = self.work.value_bytes + self.work.unwritten_bytes - self.work.step_bytes
        return STORED_SHARE * self.work.step_bytes + _KEPT_BY_LOOPS * in_loops

    @property
    def _movers(self) -> int:
        """Copies are bound by memory, which a CPU's cores share, and which grows with a card's."""
        return 1 if self.hardware.is_cpu else self.hardware.cores

    @functools.cached_property
    def _step_misses(self) -> float:
        values = STORED_SHARE * self.work.step_bytes / 2 * (1 + self.has_gradient)
        return self._misses(self.at_once * (values + self.rows))

    def _misses(self, size: float) -> float:
        """How many times slower work on that many bytes is than in the cache."""
        return 1 + self.rates.far_miss * _beyond(size, self.hardware.far_cache)

    def _cores(self, size: float, worth_a_core: float) -> float:
        """How many an operation of that size keeps busy."""
        cores = self.hardware.cores
        alone = cores * (size + worth_a_core) / (size + cores * worth_a_core)
        return alone + self.rates.overlap * (min(cores, self.schedule.unroll * alone) - alone)


def _beyond(size: float, cache: float) -> float:
    """The share of `size` that does not stay in `cache`."""
    return size / (size + cache)
