"""`l2="auto"` for softmax probes: each cell walks along the path, a decade at a time, while that pays."""

import torch
from torch import Tensor

from lingprobe.solvers.curvature import LabelledRows
from lingprobe.solvers.lbfgs import Solution, minimize
from lingprobe.solvers.metrics import weighted_mean
from lingprobe.solvers.softmax_problem import SoftmaxProblem

_PATH = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
_FIRST = _PATH.index(1e-2)
_LOOSE_TOLERANCE = 2e-2  # near enough to the optimum to be scored, and to start the final fit from
_GAIN_WORTH_A_STEP = 2e-4
_MARGIN_SHARPNESS = 10.0
_LOG_LOSS_WEIGHT = 2.0


def choose_penalty(
    problem: SoftmaxProblem, held_out: LabelledRows, second_half: Tensor, max_iter: int
) -> tuple[Tensor, Solution, Tensor]:
    """Each cell's penalty, a start for the final fit, and the accuracy on the held-out rows.

    The best of several accuracies is flattered by luck, so each half of the rows is scored at the other's choice.
    """
    cells = problem.cells
    path = torch.tensor(_PATH, dtype=torch.float64, device=cells.device)
    shares = torch.stack([~second_half, second_half], dim=1) * (held_out.counts.double() / len(second_half))[:, None]
    # A spare column at each end, so that every place on the path has two neighbours.
    scores = path.new_full((len(cells), len(path) + 2), -torch.inf)
    half_scores, half_accuracies = path.new_full((2, *scores.shape, 2), -torch.inf)
    best = Solution.starting_at(problem.prior())

    def visit(walkers: Tensor, place: int) -> Tensor:
        """Fit these cells at one place on the path; return how much each beat its best score by."""
        trial, start = (
            (problem, best) if len(walkers) == len(cells) else (problem.select(walkers), best.select(walkers))
        )
        solution = minimize(trial, path[place].expand(len(walkers)), start, _LOOSE_TOLERANCE, max_iter)
        margins = trial.on(held_out).margins(solution.point).double()  # so that no rounding can tip a choice
        own_scores = _row_scores(margins) @ shares
        half_scores[walkers, place + 1], half_accuracies[walkers, place + 1] = (
            own_scores,
            (margins > 0).double() @ shares,
        )
        score = own_scores.sum(1)
        gain = score - scores[walkers].amax(1)
        scores[walkers, place + 1] = score
        better, best.is_warm = gain > 0, True
        best.point[walkers] = torch.where(better[:, None, None], solution.point, start.point)
        best.iterations.index_add_(0, walkers, solution.iterations * better)
        return gain

    def walk(walkers: Tensor, places: range, least_gain: float) -> None:
        for place in places:
            if len(walkers):
                going_on = visit(walkers, place) > least_gain
                walkers = walkers[going_on] if place != places[-1] else walkers[:0]

    visit(cells, _FIRST)
    walk(cells, range(_FIRST - 1, -1, -1), _GAIN_WORTH_A_STEP)
    # Stronger penalties are cheap to try, and may lie beyond a plateau: go on until a loss stands out from the noise.
    noise = 0.25 / len(held_out.labels) ** 0.5
    walk(cells[scores[:, _FIRST + 1] > scores.amax(1) - noise], range(_FIRST + 1, len(path)), -noise)
    return _peak(scores, path), best, half_accuracies.gather(1, half_scores.argmax(1, keepdim=True).flip(2)).sum((1, 2))


def validate_penalty(
    problem: SoftmaxProblem, held_out: LabelledRows, l2: Tensor, max_iter: int
) -> tuple[Solution, Tensor]:
    """A start for the final fit, and the accuracy on the held-out rows."""
    solution = minimize(problem, l2, Solution.starting_at(problem.prior()), _LOOSE_TOLERANCE, max_iter)
    right = problem.on(held_out).margins(solution.point) > 0
    return solution, weighted_mean(right.double(), held_out.row_weights, axis=1)


def _peak(scores: Tensor, path: Tensor) -> Tensor:
    """The top of a parabola through the best score and its neighbours, where both were visited."""
    column = scores.argmax(1, keepdim=True)
    below, top, above = (scores.gather(1, column + shift)[:, 0] for shift in (-1, 0, 1))
    decades = ((above - below) / (2 * (2 * top - above - below))).nan_to_num(0.0, 0.0, 0.0)
    return path[column[:, 0] - 1] * 10 ** ((decades * 4).round() / 4)


def _row_scores(margins: Tensor) -> Tensor:
    """Accuracy, with near misses and narrow wins counted in part, which makes it far less noisy.

    Log-loss alone prefers penalties that cost accuracy. It counts in proportion to accuracy's sampling
    error, and so decides where accuracy is flat or the rows are few.
    """
    log_likelihood = torch.nn.functional.logsigmoid(margins).clamp_min(-10)
    # A strong penalty shrinks every margin, which alone must not count against it.
    typical = margins.abs().mean(1, keepdim=True).clamp(1e-12, 1)
    near_accuracy = (margins * (_MARGIN_SHARPNESS / typical)).sigmoid()
    return near_accuracy.add_(log_likelihood, alpha=_LOG_LOSS_WEIGHT / margins.shape[1] ** 0.5)
