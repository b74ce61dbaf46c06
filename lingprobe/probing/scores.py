"""One line of the results."""

from dataclasses import dataclass

from torch import Tensor

from lingprobe.probing.tasks import Task
from lingprobe.solvers.metrics import accuracy, r2, spearman


@dataclass(frozen=True)
class Score:
    task: str
    condition: str  # "probe", or a baseline's name
    layer: int | None
    head: int | None  # from 1; None for a whole layer
    metric: str
    value: float
    l2: float | None = None
    converged: bool | None = None


def measure(task: Task, predicted: Tensor) -> dict[str, list[float]]:
    """Each metric of the task, the main one first, for each cell of the predictions on its test rows."""
    metrics = {"accuracy": accuracy} if task.classes else {"r2": r2, "spearman": spearman}
    truth = task.test.targets.to(predicted.device)
    return {name: metric(predicted, truth).tolist() for name, metric in metrics.items()}
