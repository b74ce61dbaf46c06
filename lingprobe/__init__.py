"""Probe every layer and attention head of a language model, and steer what it writes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lingprobe.utils.errors import InputError

if TYPE_CHECKING:
    from lingprobe.activations.extraction import Activations
    from lingprobe.api import extract, probe
    from lingprobe.drop_in import fit_probe, perturb_past
    from lingprobe.linear.estimators import RidgeProbe, SoftmaxProbe
    from lingprobe.models.direction import Direction
    from lingprobe.probing.probes import Probes, best_heads
    from lingprobe.report.report import Report
    from lingprobe.report.samples import SamplePage
    from lingprobe.steering.classifier import AttributeHead, train_head
    from lingprobe.steering.evaluation import Evaluator
    from lingprobe.steering.samples import Sample
    from lingprobe.steering.steerer import Steerer

__version__ = "0.1.0"
# Each class sets its `__module__` to "lingprobe", so that its pickles do not name the file that it lives in.
__all__ = [
    "Activations",
    "AttributeHead",
    "Direction",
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
    "extract",
    "fit_probe",
    "perturb_past",
    "probe",
    "train_head",
]

# Imported on first use, so that `lingprobe --help` does not wait for torch.
_HOMES = {
    "Activations": "activations.extraction",
    "AttributeHead": "steering.classifier",
    "Direction": "models.direction",
    "Evaluator": "steering.evaluation",
    "Probes": "probing.probes",
    "Report": "report.report",
    "RidgeProbe": "linear.estimators",
    "Sample": "steering.samples",
    "SamplePage": "report.samples",
    "SoftmaxProbe": "linear.estimators",
    "Steerer": "steering.steerer",
    "best_heads": "probing.probes",
    "extract": "api",
    "fit_probe": "drop_in",
    "perturb_past": "drop_in",
    "probe": "api",
    "train_head": "steering.classifier",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lingprobe' has no attribute {name!r}")
    return getattr(import_module(f"lingprobe.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
