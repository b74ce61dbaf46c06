"""A token's step launches thousands of small kernels, so it is recorded once and then replayed."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lingprobe.decoding import Decoder
from lingprobe_kernels import HOST, CudaGraphs, OpGraph, free_bytes

# A step with more intermediates than this is bound by its arithmetic.
_MAX_OP_GRAPH_BYTES = 2**29


def replayable(step: Callable[[], None], decoder: Decoder) -> Callable[[], None]:
    """As a CUDA graph, or as a recorded graph of operations on a CPU; `step` itself where neither can be used.

    `step` must work on fixed buffers. Each call of the result runs it exactly once.
    """
    if decoder.operations.name == "reference" or not decoder.can_replay:
        return step
    if decoder.device.type == "cuda":
        return _CudaGraphReplay(step, decoder.device)
    return _OpGraphReplay(step) if decoder.device == HOST and decoder.operations.name != "triton" else step


class CaptureCheck(TorchDispatchMode):
    """Whether what runs under it suits a CUDA graph. Routing tokens to experts, for one, waits for the device."""

    passed = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name.startswith("index") and isinstance(args[1], list | tuple):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(func.tags)
        if waits or func.namespace not in ("aten", "prim") or name in ("lift_fresh", "histc", "_grouped_mm"):
            self.passed = False
        return func(*args, **kwargs or {})


class _OpGraphReplay:
    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._calls = step, 0
        self._graph = OpGraph(min(_MAX_OP_GRAPH_BYTES, free_bytes(HOST) // 8))

    def __call__(self) -> None:
        self._calls += 1
        if self._calls == 2:  # the first lays out weights and makes workspaces, which need no repeating
            with self._graph.recording():
                self._step()
        elif self._calls > 2 and self._graph.usable:
            self._graph.play()
        else:
            self._step()


class _CudaGraphReplay:
    def __init__(self, step: Callable[[], None], device: torch.device) -> None:
        self._step, self._graphs, self._warm = step, CudaGraphs(device), False
        self._replay: Callable[[], None] | None = None

    def __call__(self) -> None:
        if not self._warm:
            self._graphs.warm_up(self._step)
            self._warm = True
            return
        self._replay = self._replay or self._graphs.captured(self._step)
        self._replay()
