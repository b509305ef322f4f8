"""What the machine has to offer."""

import contextlib
import functools
import math
import os
from pathlib import Path

import jax


@functools.cache
def device_memory(backend: str) -> float:
    """The bytes that one device has in all; infinite if that cannot be told."""
    limits = [math.inf]
    if backend != "cpu":
        with contextlib.suppress(RuntimeError):
            stats = jax.local_devices(backend=backend)[0].memory_stats() or {}
            return float(stats.get("bytes_limit", math.inf))
        return math.inf
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", container_limit).read_text()))
    return min(limits)


def current_backend() -> str:
    device = jax.default_device.value
    return str(getattr(device, "platform", device) or jax.default_backend())
