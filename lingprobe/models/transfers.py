"""Copies between the host and a GPU that do not hold either up, and work that moves to the host for lack of room."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lingprobe_kernels import HOST, in_parts_that_fit, widest_float

Result = TypeVar("Result")


def upload(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """The parts, joined along their first axis, on `device`."""
    first = parts[0]
    if not (first.is_cpu and device.type == "cuda"):
        return (torch.cat(list(parts)) if len(parts) > 1 else first).to(device)
    # torch hands pinned memory out again only once the copy from it has ended.
    pinned = torch.empty(sum(map(len, parts)), *first.shape[1:], dtype=first.dtype, device=HOST, pin_memory=True)
    return torch.cat(list(parts), out=pinned).to(device, non_blocking=True)


class Download:
    """A copy to the host that runs beside whatever the GPU is given next."""

    def __init__(self, source: Tensor) -> None:
        self._ended = None
        if not source.is_cuda:
            self._copy = source.cpu()
            return
        self._copy = torch.empty(source.shape, dtype=source.dtype, device=HOST, pin_memory=True)
        stream = torch.cuda.Stream(source.device)
        stream.wait_stream(torch.cuda.current_stream(source.device))
        with torch.cuda.stream(stream):
            self._copy.copy_(source, non_blocking=True)
        source.record_stream(stream)
        self._ended = stream.record_event()

    def result(self) -> Tensor:
        if self._ended is not None:
            self._ended.synchronize()
        return self._copy


def download_together(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Small results of one device, with a single wait. They travel as its widest floats."""
    if tensors[0].is_cpu:
        return list(tensors)
    sizes = [tensor.numel() for tensor in tensors]
    joined = tensors[0].new_empty(sum(sizes), dtype=widest_float(tensors[0].device))
    parts = torch.cat([tensor.flatten() for tensor in tensors], out=joined).cpu().split(sizes)
    return [part.view(like.shape).to(like.dtype, copy=True) for part, like in zip(parts, tensors, strict=True)]


def in_parts_or_on_host(
    count: int, size: int, device: torch.device, work: Callable[[slice, torch.device], Result]
) -> Iterator[Result]:
    """As `in_parts_that_fit`, but a single thing that `device` has no room for is worked on with the host's memory."""

    def attempt(part: slice) -> Result:
        try:
            return work(part, device)
        except torch.OutOfMemoryError:
            if part.stop - part.start > 1 or device == HOST:
                raise
        return work(part, HOST)

    return in_parts_that_fit(count, size, attempt)
