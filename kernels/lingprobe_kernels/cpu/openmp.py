"""Threads and forks: what torch has no call for is asked of the OpenMP and MKL inside it."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

_RUNTIME = ctypes.CDLL(torch._C.__file__)  # a symbol is also looked for in the libraries that it links
_SOFT_PAUSE = 1


def _call(name: str, argument: int) -> int:
    """A build of torch may have neither library."""
    return getattr(_RUNTIME, name)(argument) if hasattr(_RUNTIME, name) else 0


def set_own_threads(count: int) -> None:
    """For the calling thread alone: `torch.set_num_threads` also decides for every thread that starts later."""
    _call("omp_set_num_threads", count)


@contextmanager
def one_thread() -> Iterator[None]:
    """For LAPACK, whose rounding depends on the number of threads. No other thread is affected."""
    threads = torch.get_num_threads()  # first, since a thread's first call sets its counts
    set_own_threads(1)
    of_mkl = _call("MKL_Set_Num_Threads_Local", 1)
    try:
        yield
    finally:
        _call("MKL_Set_Num_Threads_Local", of_mkl)
        set_own_threads(threads)


def lock_for_forks() -> threading.Lock:
    """A lock that a fork waits for. One that another thread held would stay locked in the new process."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


def shared_by_threads(
    switch: Callable[[], AbstractContextManager[object]],
) -> Callable[[], AbstractContextManager[None]]:
    """For a setting of the whole process: the first thread to enter switches it, and the last to leave puts it back."""
    lock, switched, inside = lock_for_forks(), ExitStack(), 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal inside
        with lock:
            if not inside:
                switched.enter_context(switch())
            inside += 1
        try:
            yield
        finally:
            with lock:
                inside -= 1
                if not inside:
                    switched.close()

    return shared


# A forked process has none of its parent's threads, and GNU OpenMP would wait for them for ever. So they are ended
# before a fork, and both processes start new ones when they need them.
if hasattr(os, "register_at_fork"):
    if hasattr(_RUNTIME, "omp_pause_resource_all"):
        os.register_at_fork(before=lambda: _call("omp_pause_resource_all", _SOFT_PAUSE))
    else:  # before OpenMP 5
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
