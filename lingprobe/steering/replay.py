"""A repeated step as a CUDA graph: steering launches thousands of small kernels per token."""

from collections.abc import Callable

import torch

from lingprobe.models.decoder import Decoder


def replayable(step: Callable[[], None], decoder: Decoder) -> Callable[[], None]:
    """`step` must work on fixed buffers. Each call of the result runs it exactly once."""
    is_plain = decoder.device.type != "cuda" or decoder.operations.name == "reference"
    return step if is_plain else _Replay(step, decoder.device)


class _Replay:
    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream = torch.cuda.Stream(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._warm = False

    def __call__(self) -> None:
        with torch.cuda.device(self._device):
            if not self._warm:
                # The first run compiles kernels and makes workspaces, which a capture may not do.
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    self._step()
                torch.cuda.current_stream().wait_stream(self._stream)
                self._warm = True
                return
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                # This records the step, and does not run it. Other threads may go on using the card.
                with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                    self._step()
            self._graph.replay()
