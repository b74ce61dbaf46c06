"""lingprobe and its peers on one problem: the time to fit and score, at equal accuracy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from bench.peers import libraries, ridge, softmax
from bench.peers.original import original_loop
from bench.problems import Fit, Problem, Shape, synthetic
from bench.rows import OURS, Row
from bench.timing import shares, timed
from lingprobe import RidgeProbe, SoftmaxProbe
from lingprobe.linear.grid import TOLERANCE

ORIGINAL, COMPILED = "ling_probe.py's loop", "torch.compile"
_POLISH = 20  # steps in fp64


@dataclass(frozen=True)
class Peer:
    fit: Callable[[Problem], Fit]
    batched: bool = False
    patience: float = 1  # times the budget
    tighter: Sequence[Callable[[Problem], Fit]] = ()  # to try in turn, if `fit` stops short of the goal

    def reaching(self, problem: Problem) -> "Peer":
        """With the first of its settings that reaches these cells' goals, or else the last."""
        if not self.tighter or problem.goals is None:
            return self
        weights = self.fit(problem).weights
        if weights is not None and (problem.objectives(weights) <= problem.goals).all():
            return self
        return replace(self, fit=self.tighter[0], tighter=self.tighter[1:]).reaching(problem)


def peers_for(problem: Problem) -> dict[str, Peer]:
    on_gpu, fixed = problem.train.is_cuda, problem.l2 != "auto"
    peers = {ORIGINAL: Peer(original_loop)} if fixed else {}
    if not on_gpu:
        peers["scikit-learn"] = Peer(libraries.scikit_learn)
    if not problem.classes:
        if find_spec("himalaya"):
            peers["himalaya"] = Peer(libraries.himalaya)
        peers["torch"] = Peer(ridge.batched, batched=True)
        peers[COMPILED] = Peer(partial(ridge.batched, compiled=True), batched=True)
    elif fixed:
        peers["torch"] = Peer(softmax.lbfgs, batched=True)
        peers[COMPILED] = Peer(lambda part: softmax.lbfgs(part, softmax.compiled_pass()), batched=True)
        if problem.classes == 2:
            peers["Newton"] = Peer(softmax.newton, batched=True)
    if on_gpu and fixed and find_spec("cupy"):
        with_cupy = partial(softmax.lbfgs, one_pass=softmax.cupy_pass) if problem.classes else ridge.with_cupy
        peers["CuPy"] = Peer(with_cupy, batched=True)
    return peers


def fit_ours(problem: Problem, backend: str = "auto") -> tuple[Any, Tensor]:
    probe = (SoftmaxProbe if problem.classes else RidgeProbe)(problem.l2, backend)
    return probe, probe.fit(problem.train, problem.targets, groups=problem.groups).score(problem.test, problem.truth)


def contest(case: str, problem: Problem, peers: dict[str, Peer], budget: float, backend: str = "auto") -> Iterator[Row]:
    """A peer that would need over `budget` seconds is timed on evenly spaced cells.

    A row's error is how far the middle cell's objective is above its fp64 optimum.
    """
    device, (rows, _, width) = problem.train.device, problem.train.shape
    warm_up = synthetic(Shape(60, 1, 8, min(problem.classes, 3), problem.l2), device)
    # A GPU's kernels are compiled for each shape, and a CPU's loops once, for shapes large enough to use them.
    fit_ours(problem if problem.train.is_cuda else problem.in_groups()[0], backend)
    for name in peers.keys() - {COMPILED}:
        peers[name].fit(warm_up)
    seconds, megabytes, (probe, scores) = timed(partial(fit_ours, problem, backend), device, 2 * budget)
    ours = Row(case, OURS, seconds, megabytes=megabytes, score=float(scores.mean()))
    if not probe.converged_.all():
        raise RuntimeError(f"{case}: lingprobe did not converge")
    if problem.l2 == "auto":
        yield ours
        yield from (_race(case, name, peer, problem, scores, budget)[0] for name, peer in peers.items())
        return
    weights, middle = _standardised_weights(probe, problem), _spaced(problem.cells, 1)
    checked = problem.only(middle)
    best = softmax.polished(checked, weights[middle], _POLISH) if problem.classes else ridge.exact_weights(checked)
    optimum = checked.objectives(best)

    def gap(own: Tensor | None) -> float | None:
        return None if own is None else float(checked.objectives(own[None].double()) - optimum)

    # The least arithmetic: two products in each pass, or one triangle of the smaller Gram matrix.
    per_number = 4 * problem.classes * float(probe.n_iter_.float().mean() + 1) or min(rows, width)
    arithmetic, bandwidth = shares(device, seconds, per_number * problem.train.numel(), problem.train.nbytes)
    yield replace(ours, error=gap(weights[middle][0]), arithmetic=arithmetic, bandwidth=bandwidth)
    if problem.classes:
        groups = problem.in_groups()
        reached = map(Problem.objectives, groups, weights.split(groups[0].cells))
        problem = replace(problem, goals=torch.cat(list(reached)) + TOLERANCE)
    for name, peer in peers.items():
        row, own = _race(case, name, peer.reaching(problem.only(middle)), problem, scores, budget)
        yield replace(row, error=gap(own))


def _spaced(cells: int, count: int) -> slice:
    """Evenly, with the middle cell among them. The first layer is far from typical."""
    step = cells // count
    first = (cells - 1) // 2 % step
    return slice(first, first + count * step, step)


def _race(case: str, name: str, peer: Peer, problem: Problem, ours: Tensor, budget: float) -> tuple[Row, Tensor | None]:
    """Also returns the middle cell's weights."""
    device, least = problem.train.device, problem.in_groups()[0].cells if peer.batched else 1

    def run(count: int, seconds: float = 0) -> Any:
        work = partial(peer.fit, problem.only(_spaced(problem.cells, count)))
        if name == COMPILED or (peer.batched and device.type == "cuda"):  # compiles for these shapes
            work()
        return timed(work, device, seconds)

    count, timing = least, run(least)
    if timing.seconds < (allowed := budget * peer.patience):
        count = min(int(allowed / timing.seconds) * least, problem.cells)
        timing = run(count, budget / 2)
    seconds, megabytes, fit = timing
    part = f"{count} of {problem.cells} cells" if count < problem.cells else ""
    score, cells = float(fit.scores.mean()), _spaced(problem.cells, count)
    row = Row(case, name, seconds * problem.cells / count, part, megabytes, score, score - float(ours[cells].mean()))
    return row, None if fit.weights is None else fit.weights[(problem.cells - 1) // 2 // cells.step]


def _standardised_weights(probe: Any, problem: Problem) -> Tensor:
    """[cells, outputs, width + 1]"""
    slopes = probe.coef_.reshape(problem.cells, -1, probe.n_features_in_)
    moments = (torch.std_mean(group.train.float(), 0, correction=0) for group in problem.in_groups())
    deviations, means = map(torch.cat, zip(*moments, strict=True))
    intercepts = probe.intercept_.reshape(problem.cells, -1, 1) + slopes @ means[..., None]
    return torch.cat([slopes * deviations[:, None], intercepts], dim=2)
