"""Steps of many small launches, recorded once as CUDA graphs and then replayed as one launch."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# cuBLAS keeps a workspace for each stream that it meets, so a thread uses one stream for all its captures.
_streams = threading.local()


class CudaGraphs:
    """Graphs that share their scratch memory, which is freed with them. They must run on one stream.

    A step works on tensors that outlive it, makes none that does, and neither waits for the card nor copies to it.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the shared memory alive

    def warm_up(self, step: Callable[[], None]) -> None:
        """Run it as it is, which compiles kernels and makes workspaces, as a capture may not."""
        with self._on_capture_stream():
            step()

    def captured(self, step: Callable[[], None]) -> Callable[[], None]:
        """What replays it. The step is not run, and its kernels must be warm."""
        try:
            return self._capture(step)
        except torch.OutOfMemoryError:
            pass  # during a capture, torch cannot free the memory that it has cached
        torch.cuda.empty_cache()
        return self._capture(step)

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with self._on_capture_stream(), _without_garbage_collection():
            # Not `torch.cuda.graph`, which waits for the card and empties its cache. Other threads may go on using it.
            graph.capture_begin(pool=self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._latest = graph
        return graph.replay

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        with torch.cuda.device(self._device):
            if (name := str(self._device)) not in vars(_streams):
                vars(_streams)[name] = torch.cuda.Stream(self._device)
            own, current = vars(_streams)[name], torch.cuda.current_stream()
            own.wait_stream(current)
            try:
                with torch.cuda.stream(own):
                    yield
            finally:
                current.wait_stream(own)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Destroying an old graph, which a cycle may hold, would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
