"""Numba's threads, kept in step with torch's."""

import threading
from collections.abc import Callable

import numba
import torch

# For functions that only compiled code calls: without Python entry points they compile faster.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

# Where Numba has no OpenMP, it aborts the process if two threads launch at once.
_launching = threading.Lock()


def launch(kernel: Callable[..., None], *arguments: object) -> None:
    """Call `kernel(workers, *arguments)`, with as many workers as torch has threads."""
    threads = torch.get_num_threads()
    with _launching:
        kernel(threads, *arguments)
        if torch.get_num_threads() != threads:  # Numba's first launch resets the OpenMP that it shares with torch
            torch.set_num_threads(threads)
