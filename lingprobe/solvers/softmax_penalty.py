"""`l2="auto"` for softmax probes: each cell walks along the path, a decade at a time, while that pays."""

import torch
from torch import Tensor

from lingprobe.solvers.lbfgs import Solution, minimize
from lingprobe.solvers.softmax_problem import SoftmaxProblem

_PATH = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
_FIRST = _PATH.index(1e-2)
_LOOSE_TOLERANCE = 2e-2
_GAIN_WORTH_A_STEP = 2e-4
_MARGIN_SHARPNESS = 10.0
_LOG_LOSS_WEIGHT = 2.0


def choose_penalty(problem: SoftmaxProblem, fitted_rows: int, max_iter: int) -> tuple[Tensor, Solution]:
    """Each cell's penalty, and a start for the final fit. Rows from `fitted_rows` on are held out."""
    cells = problem.cells
    path = torch.tensor(_PATH, dtype=torch.float64, device=cells.device)
    # A spare column at each end, so that every place on the path has two neighbours.
    scores = path.new_full((len(cells), len(path) + 2), -torch.inf)
    best = Solution.starting_at(problem.prior())

    def visit(walkers: Tensor, place: int) -> Tensor:
        """Fit these cells at one place on the path; return how much each beat its best score by."""
        trial = problem if len(walkers) == len(cells) else problem.select(walkers)
        fitted = trial.on_rows(slice(fitted_rows))
        solution = fit_loosely(fitted, path[place].expand(len(walkers)), best.select(walkers), max_iter)
        score = held_out_score(trial.on_rows(slice(fitted_rows, None)).margins(solution.point))
        gain = score - scores[walkers].amax(1)
        scores[walkers, place + 1] = score
        best.point[walkers[gain > 0]] = solution.point[gain > 0]
        best.iterations[walkers[gain > 0]] += solution.iterations[gain > 0]
        return gain

    def walk(walkers: Tensor, places: range, least_gain: float) -> None:
        for place in places:
            if len(walkers):
                walkers = walkers[visit(walkers, place) > least_gain]

    visit(cells, _FIRST)
    walk(cells, range(_FIRST - 1, -1, -1), _GAIN_WORTH_A_STEP)
    # Stronger penalties are cheap to try, and may lie beyond a plateau: go on until a loss stands out from the noise.
    noise = 0.25 / (len(problem.data.labels) - fitted_rows) ** 0.5
    walk(cells[scores[:, _FIRST + 1] > scores.amax(1) - noise], range(_FIRST + 1, len(path)), -noise)
    return _peak(scores, path), best


def fit_loosely(problem: SoftmaxProblem, l2: Tensor, start: Solution, max_iter: int) -> Solution:
    """Near enough to the optimum to be scored, and to start the final fit from."""
    return minimize(problem.penalised(l2), start, _LOOSE_TOLERANCE, max_iter)


def _peak(scores: Tensor, path: Tensor) -> Tensor:
    """The top of a parabola through the best score and its neighbours, where both were visited."""
    column = scores.argmax(1, keepdim=True)
    below, top, above = (scores.gather(1, column + shift)[:, 0] for shift in (-1, 0, 1))
    decades = ((above - below) / (2 * (2 * top - above - below))).nan_to_num(0.0, 0.0, 0.0)
    return path[column[:, 0] - 1] * 10 ** ((decades * 4).round() / 4)


def held_out_score(margins: Tensor) -> Tensor:
    """Accuracy, with near misses and narrow wins counted in part, which makes it far less noisy.

    Log-loss alone prefers penalties that cost accuracy. It counts in proportion to accuracy's sampling
    error, and so decides where accuracy is flat or the rows are few.
    """
    margins = margins.double()  # so that no rounding, which threads change, can tip a choice
    log_likelihood = torch.nn.functional.logsigmoid(margins).clamp_min(-10)
    # A strong penalty shrinks every margin, which alone must not count against it.
    typical = margins.abs().mean(1, keepdim=True).clamp(1e-12, 1)
    near_accuracy = (margins * (_MARGIN_SHARPNESS / typical)).sigmoid()
    return (near_accuracy + _LOG_LOSS_WEIGHT / margins.shape[1] ** 0.5 * log_likelihood).mean(1)


def held_out_accuracy(held_out: SoftmaxProblem, point: Tensor) -> Tensor:
    """Of every cell; NaN where there are no rows."""
    if not len(held_out.data.labels):
        return point.new_full((len(point),), torch.nan, dtype=torch.float64)
    return (held_out.margins(point) > 0).double().mean(1)
