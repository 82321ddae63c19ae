"""Memory and disk limits, and an allocator that spills large arrays to disk."""

from __future__ import annotations

import functools
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from bpfast.errors import InputError
from bpfast.system.buffers import CACHE_LINE, allocate_aligned, round_up

MAX_UNCHECKED_BYTES = 2**26  # Querying the limit costs more than a smaller allocation does.
SLAB_BYTES = 2**24
CGROUP_ROOT, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@functools.cache
def get_memory_limit() -> int:
    """Return the most bytes that this process could use."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _iterate_cgroup_limit_paths():
        with suppress(OSError, ValueError):  # An unlimited cgroup holds "max".
            limits.append(int(path.read_text()))
    if hasattr(psutil, "RLIMIT_DATA"):
        for resource in psutil.RLIMIT_DATA, psutil.RLIMIT_AS:
            if (soft_limit := psutil.Process().rlimit(resource)[0]) > 0:
                limits.append(soft_limit)
    return min(limits)


def _iterate_cgroup_limit_paths() -> Iterator[Path]:
    """A limit applies to all descendant cgroups, and Slurm sets it on an intermediate one."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        cgroup = Path(name.lstrip("/"))
        for directory in cgroup, *cgroup.parents:
            if not controllers:  # cgroup v2
                yield CGROUP_ROOT / directory / "memory.max"
            elif "memory" in controllers.split(","):
                yield CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes"


def require_memory(byte_count: float, description: str) -> None:
    if byte_count > MAX_UNCHECKED_BYTES and byte_count > get_memory_limit():
        raise InputError(
            f"{description} needs {byte_count / 1e9:,.1f} GB of memory, and this machine has "
            f"{get_memory_limit() / 1e9:,.1f} GB"
        )


def require_disk(byte_count: float, directory: str) -> None:
    """Check beforehand, because writing to a memory map on a full disk kills the process."""
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"the data needs another {byte_count / 1e9:,.1f} GB in {directory}, which has "
            f"{free_bytes / 1e9:,.1f} GB free. Set TMPDIR to a directory with more space"
        )


class SpillingAllocator:
    """An arena that uses up to an eighth of the memory, and then memory-mapped temporary files."""

    def __init__(self) -> None:
        self._allocated_bytes = 0
        self._free_space: np.ndarray = np.empty(0, np.uint8)

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> np.ndarray:
        """Small arrays share large slabs, which get huge pages and need few open files."""
        byte_count, total = math.prod(shape) * np.dtype(dtype).itemsize, self._allocated_bytes
        if byte_count > len(self._free_space):
            slab_bytes = max(byte_count, total // 32, min(8 * total, SLAB_BYTES))
            self._free_space = self._allocate_slab(slab_bytes)
        self._allocated_bytes += byte_count
        array = self._free_space[:byte_count].view(dtype).reshape(shape)
        self._free_space = self._free_space[round_up(byte_count, CACHE_LINE) :]
        return array

    def copy_array(self, array: np.ndarray) -> np.ndarray:
        copy = self.allocate_array(array.shape, array.dtype)
        copy[:] = array
        return copy

    def _allocate_slab(self, byte_count: int) -> np.ndarray:
        total = self._allocated_bytes + byte_count
        if total <= MAX_UNCHECKED_BYTES or total <= get_memory_limit() / 8:
            return allocate_aligned(byte_count, np.dtype(np.uint8))
        require_disk(byte_count, tempfile.gettempdir())
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, np.uint8, "w+", shape=byte_count)
