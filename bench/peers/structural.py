"""The structural distance probe as it is usually trained."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lingprobe.linear.structural import RANK
from lingprobe.probing.structure import TreeTask

_EPOCHS, _BATCH_SENTENCES = 8, 20


def adam_loop(task: TreeTask, values: Tensor) -> Tensor:
    """Eight epochs of Adam over padded batches of 20 sentences, on all training sentences; `values` is [rows, width].

    Distances come from inner products, which is several times faster than the original's pairwise differences.
    """
    torch.manual_seed(0)
    sentences = [
        (values[rows], distances.to(values.device))
        for parses in task.kept + task.held
        for rows, distances in zip(parses.trees.rows, parses.trees.distances, strict=True)
    ]
    weights = values.new_empty(RANK, values.shape[1]).uniform_(-0.05, 0.05).requires_grad_()
    adam = torch.optim.Adam([weights], lr=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, _EPOCHS)
    for _ in range(_EPOCHS):
        for numbers in torch.randperm(len(sentences)).split(_BATCH_SENTENCES):
            inputs, trees = zip(*(sentences[number] for number in numbers.tolist()), strict=True)
            points = pad_sequence(list(inputs), batch_first=True) @ weights.T
            gold, shares = values.new_zeros(2, len(trees), points.shape[1], points.shape[1])
            for place, tree in enumerate(trees):
                gold[place, : len(tree), : len(tree)] = tree
                shares[place, : len(tree), : len(tree)] = 1 / tree.numel()
            norms = points.square().sum(2)
            distances = norms[:, :, None] + norms[:, None] - 2 * points @ points.mT
            (((distances - gold).abs() * shares).sum() / len(trees)).backward()
            adam.step()
            adam.zero_grad()
        schedule.step()
    return weights.detach()
