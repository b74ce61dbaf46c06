"""From a back end's name to its operations.

Each folder's `reference.py` defines some operations. A function of the same name in its `torch_impl.py`,
`numba_impl.py` or `triton_impl.py` takes its place in that back end.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from lingprobe_kernels.blocks.reference import Norm
from lingprobe_kernels.cache_attention.reference import Scoring
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.devices import HOST, indexed, triton_obstacle
from lingprobe_kernels.lbfgs.reference import LbfgsState
from lingprobe_kernels.steering.reference import Bags, StepRule

_FOLDERS = "design", "ridge", "softmax_xent", "lbfgs", "span", "blocks", "cache_attention", "steering"
# For each back end: the dtype of its standardised features, and its files, of which a later one overrides an earlier.
_IMPLEMENTATIONS = {
    "triton": (torch.float16, ["reference", "torch_impl", "triton_impl"]),
    "numba": (torch.int16, ["reference", "torch_impl", "numba_impl"]),
    "torch": (torch.float32, ["reference", "torch_impl"]),
    "reference": (torch.float64, ["reference"]),
}
BACKENDS = ("auto", *_IMPLEMENTATIONS)


class BackendError(ValueError):
    """The back end does not exist, or cannot run here."""


@dataclass(frozen=True)
class Operations:
    name: str
    feature_dtype: torch.dtype  # in which `softmax_xent` is best given standardised features
    moments: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    ridge_solve: Callable[[Tensor, Tensor, Tensor], Tensor]
    variances: Callable[[Tensor, Tensor, Tensor], Tensor]
    means_and_variances: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    standardise: Callable[[Tensor, Tensor, Tensor, Tensor, Design], None]
    softmax_xent: Callable[..., tuple[Tensor, Tensor]]
    margins: Callable[[Design, Tensor, Tensor, Tensor], Tensor]
    doubt_moments: Callable[[Design, Tensor, Tensor, Tensor], Tensor]
    lbfgs_record: Callable[[LbfgsState, Tensor, Tensor], None]
    lbfgs_propose: Callable[[LbfgsState, float, int], None]
    row_outputs: Callable[[Design, Tensor, Tensor | None], Tensor]
    row_combinations: Callable[[Design, Tensor, Tensor | None], Tensor]
    project: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    frozen_product: Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]
    gelu: Callable[[Tensor], tuple[Tensor, Tensor]]
    add_norm: Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]
    add_norm_backward: Callable[[Tensor, Tensor, Tensor | None, Norm], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]
    cache_attention: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Scoring], Tensor]
    cache_attention_backward: Callable[
        [Tensor, Tensor, Tensor, Tensor, Scoring, Tensor, bool], tuple[Tensor, Tensor, Tensor]
    ]
    kv_step: Callable[[Tensor, Tensor, Tensor, Tensor, StepRule], None]
    steering_loss: Callable[[Tensor, Tensor, Bags, float], tuple[Tensor, Tensor]]


def operations(backend: str, device: torch.device) -> Operations:
    """Those of `backend` for tensors on `device`. `auto` takes the quickest that can run there."""
    if backend not in BACKENDS:
        raise BackendError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend in ("reference", "torch"):
        return _assembled(backend)
    device = indexed(device)
    compiler = backend if backend != "auto" else "numba" if device == HOST else "triton"
    if obstacle := (triton_obstacle if compiler == "triton" else _numba_obstacle)(device):
        if backend == "auto":
            return _assembled("torch")
        raise BackendError(f"the {backend} backend needs {obstacle}; leave backend at auto")
    return _assembled(compiler)


def _numba_obstacle(device: torch.device) -> str | None:
    if device != HOST:
        return f"the CPU, but the data is on {device}"
    return None if find_spec("numba") else "the numba package, which is not installed"


@cache
def _assembled(backend: str) -> Operations:
    feature_dtype, files = _IMPLEMENTATIONS[backend]
    paths = [f"lingprobe_kernels.{folder}.{file}" for file in files for folder in _FOLDERS]
    modules = [import_module(path) for path in paths if find_spec(path)]
    found = {
        name: own for module in modules for name, own in vars(module).items() if name in Operations.__annotations__
    }
    return Operations(backend, feature_dtype, **found)
