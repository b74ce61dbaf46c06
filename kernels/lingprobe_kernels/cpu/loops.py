"""How Numba's loops are compiled, kept between runs, and launched on torch's number of threads."""

import hashlib
import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache, IndexDataCacheFile

from lingprobe_kernels.cpu.op_graph import note_launch
from lingprobe_kernels.cpu.openmp import lock_for_forks, set_own_threads

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rf"^from {_PACKAGE.name}([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

# For functions that only compiled code calls: without Python entry points they compile faster.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# The same, with sums that may be vectorised. It cannot allocate, and in return its array views skip the atomic
# reference counts that threads would fight over.
numeric = numba.njit(
    fastmath={"reassoc", "contract"}, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)
# Where Numba has no OpenMP, it aborts the process if two threads launch at once.
_launching = lock_for_forks()
_FIRST_PROCESS = os.getpid()


def parallel(loop: Callable[..., None]) -> Callable[..., None]:
    """For a loop that `launch` calls. Given one worker it must not reach `prange`, which kills a forked process."""
    compiled = numba.njit(parallel=True)(loop)
    with suppress(RuntimeError):  # there is no folder to write to, so each run compiles
        compiled._cache = _LoopCache(loop)
    return compiled


class _LoopCache(FunctionCache):
    """Numba's own cache fails on a full disk, and misses changes to the modules that a loop imports."""

    def __init__(self, loop: Callable[..., None]) -> None:
        super().__init__(loop)
        sources = _with_imports(Path(inspect.getfile(loop)))
        digest = hashlib.sha256("".join(sorted(map(_text, sources))).encode()).hexdigest()[:16]
        # In the names, since Numba writes its index first: a failed save would leave it pointing at older code.
        self._name_of_any, self._own_name = self._impl.filename_base, f"{self._impl.filename_base}.{digest}"
        self._cache_file = IndexDataCacheFile(self.cache_path, self._own_name, digest)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):  # another user's files
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            for path in Path(self.cache_path).glob(f"{self._name_of_any}.*"):
                if not path.name.startswith(self._own_name):
                    path.unlink()
        with suppress(OSError):
            super().save_overload(signature, compiled)


def _with_imports(source: Path) -> set[Path]:
    """The file, and each of this package's that it imports, at any remove."""
    found, waiting = set(), [source]
    while waiting:
        if (path := waiting.pop()) not in found and path.is_file():
            found.add(path)
            for module, names in _IMPORT.findall(_text(path)):
                place = _PACKAGE.joinpath(*module.split("."))
                waiting += [place.with_suffix(".py"), *(place / f"{name}.py" for name in re.findall(r"\w+", names))]
    return found


@cache
def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@inner
def share_of(worker: int, workers: int, tasks: int) -> range:
    """Neighbouring tasks, so that two threads seldom write to one cache line."""
    return range(numba.int64(worker) * tasks // workers, (numba.int64(worker) + 1) * tasks // workers)


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    """Call `kernel(workers, *arguments)`, with as many workers as torch has threads."""
    note_launch(launch, kernel, *arguments)
    threads = torch.get_num_threads()
    with _launching:
        if os.getpid() != _FIRST_PROCESS:  # Numba kills a forked process that would use its parent's GNU OpenMP
            kernel(1, *arguments)
        elif threads >= numba.config.NUMBA_NUM_THREADS:
            kernel(threads, *arguments)
        else:
            # Spare threads would have no work, but every launch would wait for them to get a core.
            pool = numba.get_num_threads()
            numba.set_num_threads(threads)
            try:
                kernel(threads, *arguments)
            finally:
                numba.set_num_threads(pool)
        if torch.get_num_threads() != threads:  # Numba's first launch resets the OpenMP that it shares with torch
            set_own_threads(threads)
