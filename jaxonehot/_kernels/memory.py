"""How much memory a platform has."""

import contextlib
import math
import os
from pathlib import Path

import jax
from jax import Array

from jaxonehot._core.trees import is_tracer


def memory_limit(array: Array) -> float:
    """The bytes that the devices of `array` can hold, or infinity if that is not known."""
    if isinstance(array, jax.Array) and not is_tracer(array):
        devices = list(array.devices())
    else:
        devices = jax.local_devices()[:1]
    device = next(device for device in devices if device.process_index == jax.process_index())
    if device.platform == "cpu":
        return _host_memory()
    statistics = device.memory_stats() or {}
    return statistics.get("bytes_limit", math.inf) * len(devices)


def _host_memory() -> float:
    limit = math.inf
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit
