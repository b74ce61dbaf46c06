"""ling_probe.py's recipes, one cell at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from bench.problems import Fit, Problem


def original_loop(problem: Problem) -> Fit:
    recipe, scores = _adam if problem.classes else _normal_equations, []
    for cell in range(problem.cells):
        train, test = problem.train[:, cell].float(), problem.test[:, cell].float()
        deviation, mean = train.std(0).clamp_min(1e-6), train.mean(0)
        outputs = recipe((train - mean) / deviation, problem.targets, (test - mean) / deviation)
        scores.append(problem.score(outputs.T[None]))
    return Fit(torch.cat(scores))


def _adam(inputs: Tensor, labels: Tensor, unseen: Tensor) -> Tensor:
    """300 full-batch AdamW steps from 0.02 on a cosine schedule."""
    classifier = torch.nn.Linear(inputs.shape[1], int(labels.max()) + 1, device=inputs.device)
    adam = torch.optim.AdamW(classifier.parameters(), lr=0.02, weight_decay=0.001)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=300)
    while schedule.last_epoch < schedule.T_max:
        functional.cross_entropy(classifier(inputs), labels).backward()
        adam.step()
        schedule.step()
        classifier.zero_grad()
    return classifier(unseen).detach()


def _normal_equations(train: Tensor, targets: Tensor, test: Tensor) -> Tensor:
    """A float64 solve with 0.01 on the diagonal."""
    inputs, unseen = (functional.pad(part, (0, 1), value=1.0).double() for part in (train, test))
    system = inputs.T @ inputs
    system.diagonal().add_(0.01)
    return unseen @ torch.linalg.solve(system, inputs.T @ targets.double()[:, None])
