"""The fastest matrix product this machine has."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe_kernels.cpu.openmp import shared_by_threads
from lingprobe_kernels.memory import allocate

# torch sends fp32 products to MKL, which runs at half of oneDNN's rate on AMD processors.
_HAS_ONEDNN = (
    platform.machine().lower() in ("x86_64", "amd64")
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below this many multiplications, setting oneDNN up costs more than it saves.
_MIN_PRODUCT = 2**22
_PANEL = 96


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


def row_products(rows: Tensor) -> Tensor:
    """rows @ rows.mT. A CPU multiplies one triangle, and mirrors it."""
    cells, count, width = rows.shape
    if not rows.is_cpu or count * _PANEL * width < _MIN_PRODUCT:
        return torch.bmm(rows, rows.mT)
    products, step = allocate((cells, count, count), rows.dtype, rows.device), _PANEL * (1 + count // 1024)
    for own, out in zip(rows, products, strict=True):
        for start in range(0, count, step):
            panel = out[start : start + step, : start + step] = linear(own[start : start + step], own[: start + step])
            out[:start, start : start + step] = panel[:, :start].T
    return products


def _suits_onednn(x: Tensor, multiplications: int) -> bool:
    return _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and multiplications >= _MIN_PRODUCT


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Suspend autocast and the tf32 or bf16 products that the calling program may have switched on."""
    with _IEEE_ON_CUDA() if device.type == "cuda" else _IEEE_ON_HOST(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _ieee_products(settings: Any) -> Iterator[None]:
    previous = settings.fp32_precision
    if reduced := previous in ("tf32", "bf16"):
        settings.fp32_precision = "ieee"
    try:
        yield
    finally:
        if reduced:
            settings.fp32_precision = "none"  # which follows `torch.backends.fp32_precision`, as it may have before
            if settings.fp32_precision != previous:
                settings.fp32_precision = previous


_IEEE_ON_CUDA = shared_by_threads(lambda: _ieee_products(torch.backends.cuda.matmul))
_IEEE_ON_HOST = shared_by_threads(lambda: _ieee_products(cast(Any, torch.backends.mkldnn).matmul))
