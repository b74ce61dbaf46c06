"""Probe every layer and attention head of a language model, and steer what it writes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lingprobe.errors import InputError

if TYPE_CHECKING:
    from lingprobe.api import probe
    from lingprobe.estimators.drop_in import fit_probe
    from lingprobe.estimators.ridge import RidgeProbe
    from lingprobe.estimators.softmax import SoftmaxProbe
    from lingprobe.probing.probes import Probes
    from lingprobe.report.html.sample_page import SamplePage
    from lingprobe.report.report import Report
    from lingprobe.steering.chosen_heads import best_heads
    from lingprobe.steering.drop_in import perturb_past
    from lingprobe.steering.evaluation import Evaluator
    from lingprobe.steering.head_training import train_head
    from lingprobe.steering.heads import AttributeHead
    from lingprobe.steering.samples import Sample
    from lingprobe.steering.steerer import Steerer

__version__ = "0.1.0"
__all__ = [
    "AttributeHead",
    "Evaluator",
    "InputError",
    "Probes",
    "Report",
    "RidgeProbe",
    "Sample",
    "SamplePage",
    "SoftmaxProbe",
    "Steerer",
    "best_heads",
    "fit_probe",
    "perturb_past",
    "probe",
    "train_head",
]

# Imported on first use, so that `lingprobe --help` does not wait for torch.
_HOMES = {
    "AttributeHead": "steering.heads",
    "Evaluator": "steering.evaluation",
    "best_heads": "steering.chosen_heads",
    "train_head": "steering.head_training",
    "Sample": "steering.samples",
    "SamplePage": "report.html.sample_page",
    "Steerer": "steering.steerer",
    "perturb_past": "steering.drop_in",
    "Probes": "probing.probes",
    "Report": "report.report",
    "RidgeProbe": "estimators.ridge",
    "SoftmaxProbe": "estimators.softmax",
    "fit_probe": "estimators.drop_in",
    "probe": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lingprobe' has no attribute {name!r}")
    return getattr(import_module(f"lingprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
