"""From a back end's name to its operations. Each operation's `reference.py` defines it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor

from lingprobe_kernels.moments import reference as reference_moments
from lingprobe_kernels.moments import tuned as tuned_moments
from lingprobe_kernels.ridge import reference as reference_ridge
from lingprobe_kernels.ridge import tuned as tuned_ridge
from lingprobe_kernels.softmax_xent import reference as reference_xent
from lingprobe_kernels.softmax_xent import tuned as tuned_xent

BACKENDS = ("auto", "triton", "numba", "torch", "reference")


class BackendError(ValueError):
    """The back end does not exist, or cannot run here."""


@dataclass(frozen=True)
class Operations:
    name: str
    feature_dtype: torch.dtype  # in which `softmax_xent` is best given standardised features
    moments: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    ridge_solve: Callable[[Tensor, Tensor, Tensor], Tensor]
    softmax_xent: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


_REFERENCE = Operations(
    "reference", torch.float64, reference_moments.moments, reference_ridge.ridge_solve, reference_xent.softmax_xent
)
_TORCH = Operations("torch", torch.float32, tuned_moments.moments, tuned_ridge.ridge_solve, tuned_xent.softmax_xent)


def operations(backend: str, device: torch.device) -> Operations:
    if backend not in BACKENDS:
        raise BackendError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend == "auto":
        compiler = "numba" if device.type == "cpu" else "triton"
        backend = compiler if find_spec(compiler) else "torch"
    if backend in ("reference", "torch"):
        return _REFERENCE if backend == "reference" else _TORCH
    if not find_spec(backend):
        raise BackendError(f"the {backend} backend needs the {backend} package, which is not installed")
    return _triton(device) if backend == "triton" else _numba(device)


def _numba(device: torch.device) -> Operations:
    if device.type != "cpu":
        raise BackendError(f"the numba backend runs on the CPU, but the data is on {device}")
    from lingprobe_kernels.softmax_xent.fused_loop import softmax_xent

    return replace(_TORCH, name="numba", softmax_xent=softmax_xent)


def _triton(device: torch.device) -> Operations:
    import triton

    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise BackendError(f"the triton backend needs a GPU (or TRITON_INTERPRET=1), but the data is on {device}")
    from lingprobe_kernels.moments.kernel import moments
    from lingprobe_kernels.ridge.kernel import ridge_solve
    from lingprobe_kernels.softmax_xent.kernel import softmax_xent

    return Operations("triton", torch.float16, moments, ridge_solve, softmax_xent)
