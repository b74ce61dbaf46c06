"""Numba's threads, kept in step with torch's."""

import os
from collections.abc import Callable

import numba
import torch

from lingprobe_kernels.cpu.compiling import inner
from lingprobe_kernels.cpu.openmp import lock_for_forks, set_own_threads
from lingprobe_kernels.cpu.tape import note_launch

# Where Numba has no OpenMP, it aborts the process if two threads launch at once.
_launching = lock_for_forks()
_FIRST_PROCESS = os.getpid()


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
