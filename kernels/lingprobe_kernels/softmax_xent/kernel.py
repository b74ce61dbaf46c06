"""Softmax cross-entropy in Triton: one pass for head-sized problems, two for the rest."""

import torch
from torch import Tensor

from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.launching import on_device_of
from lingprobe_kernels.softmax_xent.one_pass import fits_one_pass, one_pass
from lingprobe_kernels.softmax_xent.two_pass import two_pass


def softmax_xent(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Takes fp16 or fp32 features and fp32 weights."""
    features = design.values
    if features.dtype not in (torch.float16, torch.float32) or weights.dtype != torch.float32:
        raise ValueError("the Triton kernels take fp16 or fp32 features and fp32 weights")
    if not features[0].is_contiguous() or features.shape[1:] != (len(labels), weights.shape[2] - 1):
        raise ValueError("each cell's features must be contiguous, and fit the labels and the weights")
    launch = one_pass if fits_one_pass(features, weights) else two_pass
    with on_device_of(features):
        loss, gradient = launch(features, labels.contiguous(), weights.contiguous(), cells.contiguous())
    return loss / len(labels), gradient / len(labels)
