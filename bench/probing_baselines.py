"""What a user would run in place of lingprobe. Each takes [rows, cells, width] and returns test scores."""

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional


def standardised(train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, ...] in, and the same out."""
    mean = train.mean(0)
    centred = train - mean
    scale = centred.square().mean(0).rsqrt().clamp_max(1e6)
    return centred.mul_(scale), (test - mean).mul_(scale)


def _standardised_as_published(train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
    """With `std`, as ling_probe.py does it. That is a good part of its time for ridge."""
    deviation, mean = train.std(0).clamp_min(1e-6), train.mean(0)
    return (train - mean) / deviation, (test - mean) / deviation


def adam_loop(train: Tensor, labels: Tensor, test: Tensor, truth: Tensor) -> Tensor:
    """ling_probe.py's recipe: for each cell, 300 full-batch AdamW steps from 0.02 on a cosine schedule."""
    scores = []
    for cell in range(train.shape[1]):
        inputs, unseen = _standardised_as_published(train[:, cell], test[:, cell])
        classifier = torch.nn.Linear(train.shape[2], int(labels.max()) + 1, device=train.device)
        adam = torch.optim.AdamW(classifier.parameters(), lr=0.02, weight_decay=0.001)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, T_max=300)
        while schedule.last_epoch < schedule.T_max:
            functional.cross_entropy(classifier(inputs), labels).backward()
            adam.step()
            schedule.step()
            classifier.zero_grad()
        scores.append(classifier(unseen).argmax(1).eq(truth).float().mean())
    return torch.stack(scores)


def normal_equations_loop(train: Tensor, targets: Tensor, test: Tensor, truth: Tensor) -> Tensor:
    """ling_probe.py's recipe: for each cell, a float64 solve with 0.01 on the diagonal."""
    scores = []
    for cell in range(train.shape[1]):
        parts = _standardised_as_published(train[:, cell], test[:, cell])
        inputs, unseen = (functional.pad(part, (0, 1), value=1.0).double() for part in parts)
        system = inputs.T @ inputs
        system.diagonal().add_(0.01)
        errors = unseen @ torch.linalg.solve(system, inputs.T @ targets.double()) - truth
        scores.append(1 - errors.square().mean() / truth.var(correction=0))
    return torch.stack(scores)


def scikit_learn_loop(train: Tensor, labels: Tensor, test: Tensor, truth: Tensor, l2: float) -> Tensor:
    scores = []
    for cell in range(train.shape[1]):
        inputs, unseen = (part.cpu().numpy() for part in standardised(train[:, cell], test[:, cell]))
        classifier = LogisticRegression(C=1 / (len(inputs) * l2), max_iter=5000).fit(inputs, labels.cpu().numpy())
        scores.append(classifier.score(unseen, truth.cpu().numpy()))
    return torch.tensor(scores)


def bmm_lbfgs(train: Tensor, labels: Tensor, test: Tensor, truth: Tensor, l2: float, goals: Tensor) -> Tensor:
    """A skilled user's solver: gradients by hand, classes on the slow axis, a few cells at a time to stay in
    cache, a Kronecker preconditioner, and backtracking per cell. It is told each cell's objective to stop at.
    """
    step, scores = 4 if train.is_cpu else train.shape[1], []
    for first in range(0, train.shape[1], step):
        cells = slice(first, first + step)
        parts = standardised(train[:, cells], test[:, cells])
        inputs, unseen = (part.transpose(0, 1).contiguous() for part in parts)
        weights = _lbfgs(inputs, labels, l2, goals[cells])
        logits = torch.baddbmm(weights[..., -1:], weights[..., :-1], unseen.mT)
        scores.append(logits.max(1).indices.eq(truth).float().mean(1))
    return torch.cat(scores)


def _lbfgs(inputs: Tensor, labels: Tensor, l2: float, goals: Tensor) -> Tensor:
    cells, rows, width = inputs.shape
    one_hot = functional.one_hot(labels).T.float().contiguous()
    prior = one_hot.mean(1)
    class_sums = functional.pad(one_hot @ inputs, (0, 1)) / rows
    class_sums[..., -1] = prior
    spectrum, axes = torch.linalg.eigh(inputs.mT @ inputs / rows)
    curvature = (prior * (1 - prior))[:, None]
    diagonal = curvature * spectrum[:, None] + l2

    def evaluate(point: Tensor, active: list[int]) -> tuple[Tensor, Tensor]:
        value, gradient = torch.zeros_like(goals), torch.zeros_like(point)
        for part in [slice(None)] if len(active) == cells else [slice(cell, cell + 1) for cell in active]:
            slopes, x = point[part, :, :-1], inputs[part]
            logits = torch.baddbmm(point[part, :, -1:], slopes, x.mT)
            top = logits.amax(1, keepdim=True)
            totals = logits.sub_(top).clamp_min_(-60).exp_().sum(1, keepdim=True)
            logits /= totals
            value[part] = (top + totals.log()).mean((1, 2)) - _dot(point[part], class_sums[part]).flatten()
            value[part] += l2 / 2 * slopes.square().sum((1, 2))
            moments = torch.cat([logits @ x / rows + l2 * slopes, logits.mean(2, keepdim=True)], dim=2)
            gradient[part] = moments - class_sums[part]
        return value, gradient

    def precondition(vector: Tensor) -> Tensor:
        return torch.cat([(vector[..., :-1] @ axes / diagonal) @ axes.mT, vector[..., -1:] / curvature], dim=2)

    point = inputs.new_zeros(cells, len(prior), width + 1)
    point[..., -1] = prior.log()
    value, gradient = evaluate(point, list(range(cells)))
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    length = scale = inputs.new_ones(cells, 1, 1)
    for _ in range(2000):
        if not (active := (value > goals).nonzero().flatten().tolist()):
            return point
        direction, shares = -gradient, []
        for step, change, reciprocal in reversed(history):
            shares.append(reciprocal * _dot(step, direction))
            direction = direction - shares[-1] * change
        direction = precondition(direction) * scale
        for step, change, reciprocal in history:
            direction = direction + step * (shares.pop() - reciprocal * _dot(change, direction))
        step = length * direction
        new_value, new_gradient = evaluate(point + step, active)
        improved = (value > goals) & (new_value <= value + 1e-4 * _dot(gradient, step).flatten())
        taken, change = improved[:, None, None], new_gradient - gradient
        history = [*history[-9:], (step, change, torch.where(taken, 1 / _dot(step, change), 0.0))]
        scale = torch.where(taken, _dot(step, change) / _dot(change, precondition(change)), scale)
        point, gradient = torch.where(taken, point + step, point), torch.where(taken, new_gradient, gradient)
        value, length = torch.where(improved, new_value, value), torch.where(taken, 1.0, length / 3)
    raise RuntimeError("the baseline did not reach its goal")


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)
