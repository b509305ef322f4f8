"""What the device that holds some arrays has to offer."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import jax
import proclimits
from jax.sharding import Mesh

from abreast.programs import _rates
from abreast.programs._rates import Rates

_ACCELERATOR_CORES = 100  # as many as its rates assume
_SHARES_OF_MEMORY = 16


@dataclasses.dataclass(frozen=True)
class Hardware:
    """One device, as far as plans depend on it. The defaults stand in for what cannot be read.

    Attributes:
        backend: "cpu", "gpu" or "tpu".
        kind: the name of the model.
        cores: those that one call may use.
        far_cache: the bytes of the cache that they share.
        memory: the bytes that are free for scratch.
        capability: the compute capability of an NVIDIA card.
        device: where to compile and time. Devices of one kind share their plans.
    """

    backend: str
    kind: str
    rates: Rates
    cores: int = 2
    far_cache: int = 32 << 20
    memory: float = math.inf
    capability: float = 0
    device: jax.Device | None = dataclasses.field(default=None, compare=False)

    @property
    def is_cpu(self) -> bool:
        return self.backend == "cpu"

    def for_one_core(self) -> Self:
        """What a call has while others keep the remaining cores of a CPU busy."""
        return dataclasses.replace(self, cores=1) if self.is_cpu else self

    def holding(self, size: float) -> Self:
        """With that many bytes in use. It is coarse, so that similar jobs share their plans."""
        if self.memory == math.inf:
            return self
        free = max(1, _SHARES_OF_MEMORY - round(_SHARES_OF_MEMORY * size / self.memory))
        return dataclasses.replace(self, memory=self.memory * free / _SHARES_OF_MEMORY)


def hardware_of(arrays: Iterable[object] = (), mesh: Mesh | None = None) -> Hardware:
    """That of `mesh`, or of an array that is committed to a device, or else the default."""
    if mesh is not None:
        return describe((mesh.local_devices or mesh.devices.flat)[0])
    for array in arrays:
        # A traced array does not say where it will be.
        if not isinstance(array, jax.core.Tracer) and getattr(array, "committed", False):
            assert isinstance(array, jax.Array | jax.Ref)
            return describe(min(array.sharding.addressable_devices, key=str))
    return describe(jax.default_device.value)


def count_cores() -> int:
    """The cores of the CPU that this process may use, within any quota of its container or job."""
    can_be_pinned = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if can_be_pinned else os.cpu_count() or 1
    return min(cores, math.ceil(proclimits.get_cpu_limit() or cores))


@functools.cache
def describe(device: Any) -> Hardware:
    """`device` may also be the name of a backend, or None for the default one."""
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform != "cpu":
        return _accelerator(device)
    found = Hardware("cpu", device.device_kind, _rates.CPU, memory=_host_memory(), device=device)
    if jax.process_count() > 1:  # hosts may differ, and must agree on their programs
        return found
    cache = _cache_bytes(3) or found.far_cache
    return dataclasses.replace(found, cores=count_cores(), far_cache=cache)


def _accelerator(device: Any) -> Hardware:
    memory, capability = math.inf, 0.0
    with contextlib.suppress(RuntimeError):  # not every backend has statistics
        memory = (device.memory_stats() or {}).get("bytes_limit", memory)
    with contextlib.suppress(AttributeError, ValueError):  # AMD's is a name
        capability = float(device.compute_capability)
    cores = getattr(device, "core_count", 0) if capability else 0
    return Hardware(
        device.platform,
        device.device_kind,
        _rates.ACCELERATOR,
        cores or _ACCELERATOR_CORES,
        memory=memory,
        capability=capability,
        device=device,
    )


def _cache_bytes(level: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text()
        return 1024 * int(size.removesuffix("K\n"))
    return 0


def _host_memory() -> float:
    budget = proclimits.get_memory_budget()
    return budget.limit if budget else proclimits.get_machine_memory_bytes() or math.inf
