"""From a back end's name to its operations. Each operation's `reference.py` defines it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from lingprobe_kernels.add_norm import reference as norm
from lingprobe_kernels.cache_attention import reference as attention
from lingprobe_kernels.design import reference as design
from lingprobe_kernels.devices import HOST, indexed, triton_obstacle
from lingprobe_kernels.frozen_product import reference as product
from lingprobe_kernels.gelu import reference as gelu
from lingprobe_kernels.kv_step import reference as kv_step
from lingprobe_kernels.lbfgs import reference as lbfgs
from lingprobe_kernels.moments import reference as moments
from lingprobe_kernels.moments import tuned as tuned_moments
from lingprobe_kernels.projection import reference as projection
from lingprobe_kernels.ridge import reference as ridge
from lingprobe_kernels.ridge import tuned as tuned_ridge
from lingprobe_kernels.rotary import reference as rotary
from lingprobe_kernels.softmax_xent import reference as xent
from lingprobe_kernels.softmax_xent import tuned as tuned_xent
from lingprobe_kernels.steering_loss import reference as steering_loss
from lingprobe_kernels.steering_loss import tuned as tuned_steering_loss

BACKENDS = ("auto", "triton", "numba", "torch", "reference")


class BackendError(ValueError):
    """The back end does not exist, or cannot run here."""


@dataclass(frozen=True)
class Operations:
    name: str
    feature_dtype: torch.dtype  # in which `softmax_xent` is best given standardised features
    moments: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    ridge_solve: Callable[[Tensor, Tensor, Tensor], Tensor]
    variances: Callable[[Tensor, Tensor, Tensor], Tensor]
    standardise: Callable[[Tensor, Tensor, Tensor, Tensor, design.Design], None]
    softmax_xent: Callable[..., tuple[Tensor, Tensor]]
    margins: Callable[[design.Design, Tensor, Tensor, Tensor], Tensor]
    doubt_moments: Callable[[design.Design, Tensor, Tensor, Tensor], Tensor]
    lbfgs_record: Callable[[lbfgs.LbfgsState, Tensor, Tensor], None]
    lbfgs_propose: Callable[[lbfgs.LbfgsState, float, int], None]
    project: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    frozen_product: Callable[[Tensor, Tensor | None], Callable[[Tensor], Tensor]]
    gelu: Callable[[Tensor], tuple[Tensor, Tensor]]
    add_norm: Callable[[Tensor, Tensor | None, norm.Norm], tuple[Tensor, Tensor]]
    add_norm_backward: Callable[[Tensor, Tensor, Tensor | None, norm.Norm], Tensor]
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]
    cache_attention: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, attention.Scoring], Tensor]
    cache_attention_backward: Callable[
        [Tensor, Tensor, Tensor, Tensor, attention.Scoring, Tensor, bool], tuple[Tensor, Tensor, Tensor]
    ]
    kv_step: Callable[[Tensor, Tensor, Tensor, Tensor, kv_step.StepRule], None]
    steering_loss: Callable[[Tensor, Tensor, steering_loss.Bags, float], tuple[Tensor, Tensor]]


_REFERENCE = Operations(
    name="reference",
    feature_dtype=torch.float64,
    moments=moments.moments,
    ridge_solve=ridge.ridge_solve,
    variances=design.variances,
    standardise=design.standardise,
    softmax_xent=xent.softmax_xent,
    margins=xent.margins,
    doubt_moments=xent.doubt_moments,
    lbfgs_record=lbfgs.lbfgs_record,
    lbfgs_propose=lbfgs.lbfgs_propose,
    project=projection.project,
    frozen_product=product.frozen_product,
    cache_attention=attention.cache_attention,
    cache_attention_backward=attention.cache_attention_backward,
    gelu=gelu.gelu,
    add_norm=norm.add_norm,
    add_norm_backward=norm.add_norm_backward,
    rotate=rotary.rotate,
    kv_step=kv_step.kv_step,
    steering_loss=steering_loss.steering_loss,
)
_TORCH = replace(
    _REFERENCE,
    name="torch",
    feature_dtype=torch.float32,
    moments=tuned_moments.moments,
    ridge_solve=tuned_ridge.ridge_solve,
    softmax_xent=tuned_xent.softmax_xent,
    margins=tuned_xent.margins,
    doubt_moments=tuned_xent.doubt_moments,
    steering_loss=tuned_steering_loss.steering_loss,
)


def operations(backend: str, device: torch.device) -> Operations:
    if backend not in BACKENDS:
        raise BackendError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")
    if backend in ("reference", "torch"):
        return _REFERENCE if backend == "reference" else _TORCH
    device = indexed(device)
    compiler = backend if backend != "auto" else "numba" if device == HOST else "triton"
    if obstacle := (triton_obstacle if compiler == "triton" else _numba_obstacle)(device):
        if backend == "auto":
            return _TORCH
        raise BackendError(f"the {backend} backend needs {obstacle}; leave backend at auto")
    return _triton() if compiler == "triton" else _numba()


def _numba_obstacle(device: torch.device) -> str | None:
    if device != HOST:
        return f"the CPU, but the data is on {device}"
    return None if find_spec("numba") else "the numba package, which is not installed"


@cache
def _numba() -> Operations:
    from lingprobe_kernels.cache_attention.fused_loop import cache_attention, cache_attention_backward
    from lingprobe_kernels.design.fused_loop import standardise, variances
    from lingprobe_kernels.frozen_product.fused_loop import frozen_product
    from lingprobe_kernels.gelu.fused_loop import gelu
    from lingprobe_kernels.kv_step.fused_loop import kv_step
    from lingprobe_kernels.moments.fused_loop import moments
    from lingprobe_kernels.projection.fused_loop import project
    from lingprobe_kernels.softmax_xent.fused_loop import doubt_moments, margins, softmax_xent
    from lingprobe_kernels.steering_loss.fused_loop import steering_loss

    probing = moments, variances, standardise, softmax_xent, margins, doubt_moments, project
    loops = frozen_product, gelu, cache_attention, cache_attention_backward, kv_step, steering_loss
    return replace(_overriding(_TORCH, "numba", *probing, *loops), feature_dtype=torch.int16)


@cache
def _triton() -> Operations:
    from lingprobe_kernels.add_norm.kernel import add_norm, add_norm_backward
    from lingprobe_kernels.cache_attention.kernel import cache_attention, cache_attention_backward
    from lingprobe_kernels.design.kernel import standardise, variances
    from lingprobe_kernels.kv_step.kernel import kv_step
    from lingprobe_kernels.lbfgs.kernel import lbfgs_propose, lbfgs_record
    from lingprobe_kernels.moments.kernel import moments
    from lingprobe_kernels.projection.kernel import project
    from lingprobe_kernels.ridge.kernel import ridge_solve
    from lingprobe_kernels.rotary.kernel import rotate
    from lingprobe_kernels.softmax_xent.kernel import doubt_moments, margins, softmax_xent
    from lingprobe_kernels.steering_loss.kernel import steering_loss

    reading = moments, variances, standardise, project
    fitting = ridge_solve, softmax_xent, margins, doubt_moments, lbfgs_record, lbfgs_propose
    steering = add_norm, add_norm_backward, rotate, cache_attention, cache_attention_backward, kv_step, steering_loss
    return replace(_overriding(_TORCH, "triton", *reading, *fitting, *steering), feature_dtype=torch.float16)


def _overriding(base: Operations, name: str, *functions: Any) -> Operations:
    """Each function takes the place of the operation that it is named for."""
    return replace(base, name=name, **{function.__name__: function for function in functions})
