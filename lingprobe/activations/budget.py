"""How much memory a study may use, and so where its activations wait and how many are fitted at once."""

import math
import re
from dataclasses import dataclass, replace
from numbers import Real

import torch

from lingprobe.errors import InputError
from lingprobe.team import Team
from lingprobe_kernels.memory import free_bytes

_HOST = torch.device("cpu")
_SAFE_SHARE = 0.6
_UNITS = "KMGT"
# Python and torch take this much themselves, so a lower budget is no reason to refuse a job.
_ALWAYS_ALLOWED = 10**9
_CPU_GROUP_BYTES, _CPU_GROUP_SITES = 2**29, 4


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


def sites_together(site_bytes: int, device: torch.device) -> int:
    """Rounding depends on a cell's group, and can tip a penalty. So on a CPU, the job alone decides the groups.

    A GPU gains too much from large groups for that.
    """
    return min(max(_CPU_GROUP_BYTES // site_bytes, 1), _CPU_GROUP_SITES) if device == _HOST else 1


@dataclass(frozen=True)
class Needs:
    """In bytes, for one rank."""

    kept: int  # all its sites
    site: int  # the widest
    together: int  # how many sites are never parted
    solver: int  # to fit one whole layer
    chunk: int  # the largest, while it is read and sent


@dataclass(frozen=True)
class Budget:
    device: torch.device
    on_device: int
    on_host: int
    available: int  # on the device, whatever the budget
    stated: bool

    @classmethod
    def of(cls, size: int | None, device: torch.device, team: Team) -> "Budget":
        free = [free_bytes(place) // team.sum_on_host(1, str(place)) for place in (device, _HOST)]
        on_device, on_host = (min(size, own) if size else int(_SAFE_SHARE * own) for own in free)
        return cls(device, on_device, on_host, available=free[0], stated=size is not None)

    def stretched(self) -> "Budget":
        """For when there is no disk to turn to: all that is free, unless the user set the limit."""
        return self if self.stated else replace(self, on_device=self.available, on_host=int(self.on_host / _SAFE_SHARE))

    def require_room(self, needs: Needs) -> None:
        """A layer is one probe, and cannot be split."""
        least = max(needs.site + needs.solver, needs.chunk)
        what = "reading one batch" if least == needs.chunk else "one layer"
        remedy = f"use a 16-bit dtype or {'fewer layers' if least == needs.chunk else 'less text'}"
        if least > self.available:
            raise InputError(
                f"{what} needs {gigabytes(least)}, but {self.device} has {gigabytes(self.available)} free; {remedy}"
            )
        if self.stated and least > max(self.on_device, _ALWAYS_ALLOWED):
            raise InputError(f"{what} needs {gigabytes(least)}, more than memory allows; raise it, or {remedy}")

    def place_for(self, needs: Needs) -> torch.device | None:
        """None stands for the disk."""
        if needs.kept + max((needs.together + 1) * needs.site + needs.solver, needs.chunk) <= self.on_device:
            return self.device
        return _HOST if self.device != _HOST and needs.kept <= self.on_host else None

    def sites_at_once(self, needs: Needs, place: torch.device | None) -> int:
        """The solvers may take as much again as they are given."""
        if self.device == _HOST:
            return needs.together
        room = (self.on_device - needs.solver - (needs.kept if place == self.device else 0)) // 2
        return max(room // needs.site, 1)
