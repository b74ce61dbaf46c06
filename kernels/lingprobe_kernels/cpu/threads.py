"""Numba's threads, kept in step with torch's."""

import threading
from collections.abc import Callable

import numba
import torch

from lingprobe_kernels.cpu.tape import note_launch

# For functions that only compiled code calls: without Python entry points they compile faster.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# The same, with sums that may be vectorised. It cannot allocate, and in return its array views skip the atomic
# reference counts that threads would fight over.
numeric = numba.njit(
    fastmath={"reassoc", "contract"}, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)

# Where Numba has no OpenMP, it aborts the process if two threads launch at once.
_launching = threading.Lock()


@inner
def share_of(worker: int, workers: int, tasks: int) -> range:
    """Neighbouring tasks, so that two threads seldom write to one cache line."""
    return range(numba.int64(worker) * tasks // workers, (numba.int64(worker) + 1) * tasks // workers)


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    """Call `kernel(workers, *arguments)`, with as many workers as torch has threads."""
    note_launch(launch, kernel, *arguments)
    threads = torch.get_num_threads()
    with _launching:
        if threads >= numba.config.NUMBA_NUM_THREADS:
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
            torch.set_num_threads(threads)
