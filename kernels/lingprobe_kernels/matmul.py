"""The fastest matrix product this machine has."""

import platform
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe_kernels.cpu.openmp import lock_for_forks
from lingprobe_kernels.cpu.openmp import one_thread as one_thread

# torch sends fp32 products to MKL, which runs at half of oneDNN's rate on AMD processors.
_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below this many multiplications, setting oneDNN up costs more than it saves.
_SMALLEST_PRODUCT = 2**22

_switching = lock_for_forks()
_inside: Counter[Any] = Counter()  # for each of torch's libraries, the calls of `full_precision` that have not ended
_suspended: dict[Any, str] = {}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, for inference."""
    if _suits_onednn(x, x.numel() * len(weight)):
        # oneDNN takes either dense layout; for any other it falls back to a very slow loop.
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, dense, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def batched_product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, for inference."""
    if len(left) and _suits_onednn(left, left[0].numel() * right.shape[2]):
        products = [linear(a, b.T) for a, b in zip(left, right, strict=True)]
        return torch.stack(products) if len(products) > 1 else products[0][None]
    return torch.bmm(left, right)


def _suits_onednn(x: Tensor, multiplications: int) -> bool:
    return _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and multiplications >= _SMALLEST_PRODUCT


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and the tf32 or bf16 products that the calling program may have switched on.

    torch has one such switch for the whole process, so it goes back only when the last thread has left.
    """
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    with _switching:
        _inside[library] += 1
        if library.matmul.fp32_precision in ("tf32", "bf16"):
            _suspended[library], library.matmul.fp32_precision = library.matmul.fp32_precision, "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        with _switching:
            _inside[library] -= 1
            if not _inside[library] and library in _suspended:
                _resume(library.matmul, _suspended.pop(library))


def _resume(settings: Any, precision: str) -> None:
    if settings.fp32_precision != "ieee":  # the program has chosen anew
        return
    # If the precision came from `torch.backends.fp32_precision`, it should go on following that.
    settings.fp32_precision = "none"
    if settings.fp32_precision != precision:
        settings.fp32_precision = precision


def row_sums(x: Tensor) -> Tensor:
    """`x.sum(1)`, with the same rounding on any number of threads: torch would split a lone row among them."""
    return torch.from_numpy(x.numpy().sum(1)) if len(x) == 1 and x.is_cpu else x.sum(1)
