"""How much memory a study may use, and so where its activations wait and how many are fitted at once."""

import ctypes
import math
import os
import re
import sys
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch

from lingprobe.linear.grid import GPU_SCRATCH
from lingprobe.utils.distributed import ProcessGroup
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, free_bytes

_SAFE_SHARE = 0.6
_UNITS = "KMGT"
# The buffers of a run on a few sentences. Like Python and the model, they come on top of the budget.
_IN_ANY_RUN = 2**25
_CPU_GROUP_BYTES, _CPU_GROUP_ROWS, _CPU_GROUP_POINTS = 2**29, 2**18, 4
# Two downloads are under way at a time, torch rounds pinned memory up to a power of two, and a file takes a copy.
_COPIES_IN_TRANSIT, _MAX_DOWNLOAD_BYTES = 5, 2**30
# oneDNN compiles code for each shape of product on a CPU. It and torch each keep that of so many shapes.
_KEPT_SHAPES, _USUAL_SHAPES, _FEW_SHAPES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "1024", "256"


def parse_size(size: object) -> int | None:
    """Bytes, from a number of them or from text such as 3GB, 3G or 2.5 GiB."""
    if size is None:
        return None
    number = float(size) if isinstance(size, Real) else math.nan
    if isinstance(size, str) and (
        match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([KMGT])(I?)B?|B)\s*", size.upper())
    ):
        number = float(match[1]) * (1024 if match[3] else 1000) ** (_UNITS.index(match[2]) + 1 if match[2] else 0)
    if not 1 <= number < math.inf:
        raise InputError(f"memory must be a size with its unit, such as 3GB or 512MiB, not {size!r}")
    return round(number)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 10**9 else f"{size / 1e6:,.1f} MB"


def keep_few_shapes() -> None:
    """For a process of our own, before its first product: the limits are read once, and hold for all that it does."""
    for name in _KEPT_SHAPES:
        os.environ.setdefault(name, _FEW_SHAPES)


def max_shapes_kept() -> int:
    limits = (os.environ.get(name, "") for name in _KEPT_SHAPES)
    return max(int(limit if limit.isdecimal() else _USUAL_SHAPES) for limit in limits)


def points_together(rows: int, row_bytes: int, device: torch.device) -> int:
    """Rounding depends on a cell's group, and can tip a penalty. So on a CPU, the job alone decides the groups.

    A GPU gains too much from large groups for that.
    """
    most = min(_CPU_GROUP_BYTES // (rows * row_bytes), _CPU_GROUP_ROWS // rows, _CPU_GROUP_POINTS)
    return max(most, 1) if device == HOST else 1


class Overhead(NamedTuple):
    """What a study needs beside its activations, in bytes."""

    held: int = 0  # on the host, throughout: the text, the labels, the resamples and the results
    fitting: int = 0  # to fit and score the points that are never parted
    interventions: int = 0  # to ablate or patch one head, while no store is open


@dataclass(frozen=True)
class Needs:
    """In bytes, for one rank."""

    kept: int  # all its hook points
    point: int  # the widest
    together: int  # how many points are never parted
    chunk: int  # the largest, while it is read and sent
    overhead: Overhead

    @property
    def fitting(self) -> int:
        return self.together * self.point + self.overhead.fitting


@dataclass(frozen=True)
class Budget:
    device: torch.device  # where the probes are fitted
    free_on_device: int
    free_on_host: int
    stated: int | None
    share: float = _SAFE_SHARE  # of the free memory, where no size is stated

    @classmethod
    def of(cls, size: int | None, device: torch.device, world: ProcessGroup) -> "Budget":
        on_device, on_host = (free_bytes(place) // world.sum_on_host(1, str(place)) for place in (device, HOST))
        return cls(device, on_device, on_host, size, _SAFE_SHARE)

    def stretched(self) -> "Budget":
        """For when there is no disk to turn to: all that is free, unless the user set the limit."""
        return replace(self, share=1.0)

    def room(self, place: torch.device, overhead: Overhead) -> int:
        """What is left for activations and the work on them."""
        free, held = (self.free_on_host, overhead.held) if place == HOST else (self.free_on_device, 0)
        return int(self.share * free) if self.stated is None else min(self.stated - held, free)

    def require_room(self, needs: Needs) -> None:
        """A layer is one probe, and cannot be split."""
        held, work = needs.overhead.held, max(needs.fitting, needs.chunk, needs.overhead.interventions)
        least = held + work if self.device == HOST else max(work, held + _COPIES_IN_TRANSIT * needs.chunk)
        if work > (free := max(self.free_on_device, self.free_on_host)):
            raise InputError(
                f"the work on one layer needs {gigabytes(work)}, but this machine has {gigabytes(free)} free; "
                "use a 16-bit dtype or less text"
            )
        if self.stated is not None and least - _IN_ANY_RUN > self.stated:
            raise InputError(
                f"this study needs more than memory allows: {gigabytes(held)} for its text, labels and results, and "
                f"{gigabytes(work)} for the work on one layer; raise memory to {_rounded_up(least - _IN_ANY_RUN)}, "
                "or use a 16-bit dtype or less text"
            )

    def place_for(self, needs: Needs) -> torch.device | None:
        """Where the activations wait. None stands for the disk."""
        work = max(needs.fitting + needs.point * (self.device != HOST), needs.chunk)
        if needs.kept + work <= self.room(self.device, needs.overhead):
            return self.device
        return HOST if self.device != HOST and self.fits_on_host(needs) else None

    def fits_on_host(self, needs: Needs) -> bool:
        """Whether a GPU's activations can wait there."""
        return needs.kept + _COPIES_IN_TRANSIT * needs.chunk <= self.room(HOST, needs.overhead)

    def spare(self, needs: Needs, place: torch.device | None) -> int:
        """On the device, beside the activations that wait there."""
        return max(self.room(self.device, needs.overhead) - needs.kept * (place == self.device), _IN_ANY_RUN)

    def download_bytes(self, needs: Needs, place: torch.device | None) -> int:
        """How much may be sent from a GPU at once, on its way to `place`."""
        on_host = self.room(HOST, needs.overhead) - needs.kept * (place == HOST)
        return min(on_host // _COPIES_IN_TRANSIT, self.spare(needs, place) // 4, _MAX_DOWNLOAD_BYTES)

    def points_at_once(self, needs: Needs, place: torch.device | None) -> int:
        """On a GPU, the solvers may take several times what they are given."""
        if self.device == HOST:
            return needs.together
        return max((self.spare(needs, place) - needs.overhead.fitting) // ((1 + GPU_SCRATCH) * needs.point), 1)

    def trim_heap(self) -> None:
        """glibc keeps freed memory in scattered pieces, which add up to hundreds of MB. Returning it costs time."""
        if self.stated is not None and sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)


def _rounded_up(size: int) -> str:
    """To two digits, as `parse_size` reads it."""
    step = 10 ** max(len(str(size)) - 2, 6)
    size = -(-size // step) * step
    return f"{size / 1e9:g}GB" if size >= 10**9 else f"{size // 10**6}MB"
