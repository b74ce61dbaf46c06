"""A softmax classifier on every cell: cross-entropy with its gradient, margins, and curvature."""

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe_kernels.design.reference import Design


def softmax_xent(
    design: Design, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy of a linear classifier on each of the listed cells, and its gradient.

    design:      [all cells, n, width]
    labels:      [n], int64, from 0 to classes - 1
    weights:     [len(cells), classes, width + 1]; the last column is the intercept
    cells:       int64 indices into `design`, so that a solver drops finished cells without copying any.
                 For an index of -1 a back end may skip the work, and return anything
    row_weights: [n], from 0 to 1, in the dtype of `weights`. They multiply the rows' losses; the mean is still over n
    returns      the losses, [len(cells)] in fp64, and the gradient, like `weights`
    """
    inputs = _inputs(design[cells], weights.dtype)
    log_probabilities = torch.log_softmax(inputs @ weights.mT, dim=2)
    truth = functional.one_hot(labels, weights.shape[1])
    counts = 1 if row_weights is None else row_weights[:, None]
    loss = -(log_probabilities * truth * counts).sum(2).double().mean(1)
    return loss, ((log_probabilities.exp() - truth) * counts).mT @ inputs / len(labels)


def margins(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    """By how much each row's own logit leads the best other one: [len(cells), n]."""
    logits = _inputs(design[cells], weights.dtype) @ weights.mT
    truth = functional.one_hot(labels, weights.shape[1]).bool()
    return logits[:, truth] - logits.masked_fill(truth, -torch.inf).amax(2)


def doubt_moments(design: Design, row_weights: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    """Sums over the rows of x, x² and 1, each row counting by its weight times the class's doubt, p(1 - p).

    row_weights: [all cells, n]; `weights` and `cells` are as for `softmax_xent`
    returns      [len(cells), classes, 2 · width + 1]
    """
    inputs = _inputs(design[cells], weights.dtype)
    probabilities = torch.softmax(weights @ inputs.mT, dim=1)
    doubt = probabilities * (1 - probabilities) * row_weights[cells, None]
    return doubt @ torch.cat([inputs[..., :-1], inputs.square()], dim=2)


def _inputs(design: Design, dtype: torch.dtype) -> Tensor:
    return functional.pad(design.floats().to(dtype), (0, 1), value=1.0)
