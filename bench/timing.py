"""Clocks, peak memory, and the description of the machine that goes with every figure."""

import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")


def timed(work: Callable[[], Result], repeats: int = 1) -> tuple[float, Result]:
    """The median time in seconds, and the last result."""
    times = []
    for _ in range(repeats):
        start = _now()
        result = work()
        times.append(_now() - start)
    return sorted(times)[repeats // 2], result


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def extra_memory(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes that `work` held beyond what was held before. On a CPU it needs Linux and a fresh process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")
    before = _peak_resident()
    work()
    return _peak_resident() - before


def _peak_resident() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def machine(device: torch.device) -> str:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    return f"{name}; " + ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))


def shared_folder() -> Path:
    if "LINGPROBE_SHARED" not in os.environ:
        raise SystemExit("set LINGPROBE_SHARED to the folder of public data; see docs/performance.md")
    return Path(os.environ["LINGPROBE_SHARED"])
