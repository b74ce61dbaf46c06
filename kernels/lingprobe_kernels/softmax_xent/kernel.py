"""A softmax classifier in Triton: one pass for the gradient of head-sized problems, two for everything else."""

import torch
from torch import Tensor

from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.devices import has_triton_products
from lingprobe_kernels.launching import on_device_of
from lingprobe_kernels.softmax_xent import tuned, two_pass
from lingprobe_kernels.softmax_xent.one_pass import fits_one_pass, one_pass


def softmax_xent(
    design: Design, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not _has_kernel(design, len(labels), weights):
        return tuned.softmax_xent(design, labels, weights, cells, row_weights)
    launch = one_pass if fits_one_pass(design.values, weights) else two_pass.loss_and_gradient
    row_weights = None if row_weights is None else row_weights.contiguous()
    with on_device_of(weights):
        loss, gradient = launch(
            design.values, labels.contiguous(), weights.contiguous(), cells.contiguous(), row_weights
        )
    return loss.div_(len(labels)), gradient.div_(len(labels))


def margins(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    if not _has_kernel(design, len(labels), weights):
        return tuned.margins(design, labels, weights, cells)
    with on_device_of(weights):
        return two_pass.margins(design.values, labels.contiguous(), weights.contiguous(), cells.contiguous())


def doubt_moments(design: Design, row_weights: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    # Squares overflow fp16.
    if not (_has_kernel(design, row_weights.shape[1], weights) and design.values.dtype == torch.float32):
        return tuned.doubt_moments(design, row_weights, weights, cells)
    with on_device_of(weights):
        return two_pass.doubt_moments(design.values, row_weights.contiguous(), weights.contiguous(), cells.contiguous())


def _has_kernel(design: Design, rows: int, weights: Tensor) -> bool:
    features = design.values
    if not features[0].is_contiguous() or features.shape[1:] != (rows, weights.shape[2] - 1):
        raise ValueError("each cell's features must be contiguous, and fit the labels and the weights")
    is_typical = features.dtype in (torch.float16, torch.float32) and weights.dtype == torch.float32
    return is_typical and has_triton_products(features.device)
