"""Where work runs: the device, precision and back end that a user asked for, and copies to and from the host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from lingprobe.utils.errors import InputError, require_choice
from lingprobe_kernels import HOST, BackendError, Operations, in_parts_that_fit, indexed, operations, widest_float

Result = TypeVar("Result")

_DTYPES = {
    "fp32": torch.float32,
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp64": torch.float64,
    "float64": torch.float64,
}


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Named as its tensors will name it. Apple's GPU is used only when it is asked for."""
    if device is None or device == "auto":
        return indexed("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}; use cpu, cuda, cuda:N or mps") from None
    require_choice("device type", chosen.type, ("cpu", "cuda", "mps"))
    if chosen.type != "cpu" and (chosen.index or 0) >= (count := getattr(torch, chosen.type).device_count()):
        raise InputError(f"device {chosen} is not available: torch sees {count} GPUs of that kind")
    return indexed(chosen)


def resolve_dtype(
    dtype: str | torch.dtype | None, device: torch.device, saved: torch.dtype | None = None
) -> torch.dtype | None:
    """The precision to run in; None stands for the checkpoint's own, which is `saved` once that is known."""
    if dtype is None or dtype == "auto":
        # Not fp16 in place of bf16: models that were trained in bf16 can overflow it.
        return torch.float32 if device.type == "cpu" or not _computes_in(saved, device) else None
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPES)
    if _DTYPES[name].itemsize > widest_float(device).itemsize:
        raise InputError(f"{device.type} has no {name}; use fp32, or the CPU")
    return _DTYPES[name]


def _computes_in(dtype: torch.dtype | None, device: torch.device) -> bool:
    if dtype == torch.bfloat16 and device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return dtype != torch.float64 or widest_float(device) == dtype


def operations_for(backend: str, device: torch.device) -> Operations:
    try:
        return operations(backend, device)
    except BackendError as error:
        raise InputError(str(error)) from None


@contextmanager
def placing_weights(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the model does not fit in the memory of {device}; use a 16-bit dtype, a device map or the CPU"
        ) from error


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
