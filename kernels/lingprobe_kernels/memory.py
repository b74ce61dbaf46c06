"""How much memory there is, how much to work on at once, and buffers that are quick to touch."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy
import torch
from torch import Tensor

Result = TypeVar("Result")

# For versions 2 and 1: the file with the limit, and the statistic of what cannot be dropped to meet it.
_CONTROL_GROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`. On a CPU the memory comes from NumPy, which asks for huge pages where torch does not."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    size, cache_line = math.prod(shape) * dtype.itemsize, 64
    raw = numpy.empty(size + cache_line, numpy.uint8)
    start = -raw.ctypes.data % cache_line
    return torch.from_numpy(raw[start:])[:size].view(dtype).view(shape)


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        import psutil

        return min([int(psutil.virtual_memory().available), *_room_in_control_groups()])
    if device.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _room_in_control_groups(
    memberships: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Containers and cluster jobs are killed at limits far below what the machine has free."""
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CONTROL_GROUP_FILES:
            continue
        limit, held = _CONTROL_GROUP_FILES[controller]
        for path in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with suppress(OSError, ValueError, KeyError):  # hidden from us, or with no limit
                usage = dict(map(str.split, (root / controller / path / "memory.stat").read_text().splitlines()))
                yield max(int((root / controller / path / limit).read_text()) - int(usage[held]), 0)


def piece_size(device: torch.device) -> int:
    """How many numbers to work on at once: a CPU's cache-full, or enough to hide a GPU's launch time."""
    return 2**20 if device.type == "cpu" else 2**25


def in_parts_that_fit(count: int, size: int, work: Callable[[slice], Result]) -> Iterator[Result]:
    """`work` on `count` things, `size` at a time, and on half as many from whenever a GPU runs out of memory.

    `work` must be safe to repeat. The error goes to the caller only if a single thing does not fit.
    """
    first = 0
    while first < count:
        size = min(size, count - first)
        try:
            result = work(slice(first, first + size))
        except torch.OutOfMemoryError:
            if size == 1:
                raise
            size = -(-size // 2)
            continue  # from outside the handler, whose traceback holds the failed attempt's tensors
        first += size
        yield result
        del result
