"""Clocks, peak memory, and the machine's own limits."""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch

from lingprobe_kernels.matmul import linear
from lingprobe_kernels.memory import allocate

Result = TypeVar("Result")
ROOT = Path(__file__).parents[1]
_MOST_RUNS = 25


class Timing(NamedTuple, Generic[Result]):
    seconds: float
    megabytes: float | None
    result: Result


def timed(work: Callable[[], Result], device: torch.device, budget: float = 0) -> Timing[Result]:
    """The median time of as many runs as start within `budget` seconds, and the first run's peak memory."""
    peak, times, megabytes = _watch_memory(device), list[float](), None
    while not times or (sum(times) < budget and len(times) < _MOST_RUNS):
        start = _now(device)
        result = work()
        times.append(_now(device) - start)
        megabytes = peak() if len(times) == 1 else megabytes
    return Timing(sorted(times)[(len(times) - 1) // 2], megabytes, result)


def timed_python(*arguments: object, variables: Mapping[str, str] | None = None) -> Timing[str]:
    """A new interpreter from start to end, with all of its memory. The result is what it printed."""
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, **(variables or {})}
    with tempfile.TemporaryFile("w+") as printed:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=printed, stderr=printed, env=environment, cwd=ROOT) as process:
            megabytes = None
            while process.poll() is None:
                megabytes = _peak_resident(process.pid) or megabytes
                time.sleep(0.01)
        seconds = time.perf_counter() - start
        printed.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{printed.read()}")
        return Timing(seconds, megabytes, printed.read())


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _watch_memory(device: torch.device) -> Callable[[], float | None]:
    """Returns a function that gives the most megabytes held since, beyond those held now."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        return lambda: (torch.cuda.max_memory_allocated(device) - held) / 1e6
    if sys.platform != "linux":
        return lambda: None
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be used again, unseen
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_resident(os.getpid())
    return lambda: _peak_resident(os.getpid()) - before


def _peak_resident(process: int) -> float:
    """In megabytes; 0 where that cannot be read."""
    try:
        return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    except (OSError, IndexError):
        return 0.0


class Peaks(NamedTuple):
    flops: float  # of a large product: fp32 on a CPU, fp16 on a GPU
    bytes_per_second: float  # of a copy, counting what is read and what is written


@cache
def peaks(device: torch.device) -> Peaks:
    side, size, dtype = (2048, 2**28, torch.float32) if device.type == "cpu" else (8192, 2**32, torch.float16)
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    source, target = (allocate((size // 4,), torch.float32, device).fill_(1) for _ in range(2))
    linear(matrix, matrix)
    product, copy = timed(lambda: linear(matrix, matrix), device, 0.4), timed(lambda: target.copy_(source), device, 0.4)
    return Peaks(2 * side**3 / product.seconds, 2 * size / copy.seconds)


def shares(device: torch.device, seconds: float, flops: float, bytes_moved: float) -> tuple[float, float]:
    """Of the arithmetic peak, and of the bandwidth."""
    return flops / seconds / peaks(device).flops, bytes_moved / seconds / peaks(device).bytes_per_second


def shared_folder() -> Path:
    if "LINGPROBE_SHARED" not in os.environ:
        raise SystemExit("set LINGPROBE_SHARED to the folder of public data; see docs/performance.md")
    return Path(os.environ["LINGPROBE_SHARED"])
