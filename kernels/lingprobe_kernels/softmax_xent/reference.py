import torch
from torch import Tensor
from torch.nn import functional


def softmax_xent(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The mean cross-entropy of a linear classifier on each of the listed cells, and its gradient.

    features: [all cells, n, width], each cell contiguous
    labels:   [n], int64, from 0 to classes - 1
    weights:  [len(cells), classes, width + 1]; the last column is the intercept
    cells:    int64 indices into `features`, so that a solver drops finished cells without copying any
    returns   the losses, [len(cells)] in fp64, and the gradient, like `weights`
    """
    inputs = functional.pad(features[cells].to(weights.dtype), (0, 1), value=1.0)
    log_probabilities = torch.log_softmax(inputs @ weights.mT, dim=2)
    truth = functional.one_hot(labels, weights.shape[1])
    loss = -(log_probabilities * truth).sum(2).double().mean(1)
    return loss, (log_probabilities.exp() - truth).mT @ inputs / len(labels)
