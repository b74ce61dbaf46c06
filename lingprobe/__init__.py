"""Linear probes on every layer and attention head of a language model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lingprobe.errors import InputError

if TYPE_CHECKING:
    from lingprobe.api import probe
    from lingprobe.estimators.drop_in import fit_probe
    from lingprobe.estimators.ridge import RidgeProbe
    from lingprobe.estimators.softmax import SoftmaxProbe
    from lingprobe.report.report import Report

__version__ = "0.1.0"
__all__ = ["InputError", "Report", "RidgeProbe", "SoftmaxProbe", "fit_probe", "probe"]

# Imported on first use, so that `lingprobe --help` does not wait for torch.
_HOMES = {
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
