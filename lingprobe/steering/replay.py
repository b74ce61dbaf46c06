"""A repeated step as a CUDA graph, or as a tape on a CPU: steering launches thousands of small kernels per token."""

from collections.abc import Callable

import torch

from lingprobe.models.decoder import Decoder
from lingprobe_kernels.cpu.tape import Tape
from lingprobe_kernels.memory import free_bytes

# In bytes. A step with more intermediates than this is bound by its arithmetic.
_LONGEST_TAPE = 2**29


def replayable(step: Callable[[], None], decoder: Decoder) -> Callable[[], None]:
    """`step` must work on fixed buffers. Each call of the result runs it exactly once."""
    is_interpreted = decoder.operations.name == "triton" and decoder.device.type == "cpu"
    # A replay runs no Python, and a user's hook may do something else at each token.
    if decoder.operations.name == "reference" or is_interpreted or decoder.is_hooked:
        return step
    return _GraphReplay(step, decoder.device) if decoder.device.type == "cuda" else _TapeReplay(step)


class _TapeReplay:
    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._calls = step, 0
        self._tape = Tape(min(_LONGEST_TAPE, free_bytes(torch.device("cpu")) // 8))

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 2:  # the first lays out weights and makes workspaces, which need no repeating
            with self._tape.recording():
                self._step()
        elif self._calls > 2 and self._tape.usable:
            self._tape.play()
        else:
            self._step()


class _GraphReplay:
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
