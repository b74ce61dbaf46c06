"""A measurement, and the CSV file that holds them."""

import platform
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pandas
import torch

import lingprobe
from lingprobe.utils.files import drafted

OURS = "lingprobe"
RESULTS = Path(__file__).with_name("results.csv")
_PACKAGES = ("torch", "numba", "triton", "transformers", "scikit-learn", "himalaya")


@dataclass(frozen=True)
class Row:
    case: str
    method: str
    seconds: float | None = None
    timed_on: str = ""  # the part of the work that was timed and scaled up, if not all
    megabytes: float | None = None  # the peak above what was held before; for a command, all of it
    score: float | None = None
    score_difference: float | None = None  # from lingprobe's, on the same cells
    error: float | None = None  # against the reference; each suite says in what
    arithmetic: float | None = None  # shares of the machine's measured peaks
    bandwidth: float | None = None
    note: str = ""

    def __str__(self) -> str:
        figures = {name: value for name, value in asdict(self).items() if isinstance(value, float)}
        shown = [f"{name} {value:.4g}" for name, value in figures.items()] + [self.timed_on, self.note]
        return f"{self.case} | {self.method} | " + ", ".join(filter(None, shown))


Cases = dict[str, Callable[[], Iterable[Row]]]  # what a suite offers, by name


def read_rows(path: Path) -> pandas.DataFrame:
    columns = ["suite", *(field.name for field in fields(Row)), "device", "versions"]
    texts = dict.fromkeys(["case", "timed_on", "note"], str)
    table = pandas.read_csv(path, dtype=texts) if path.exists() else pandas.DataFrame(columns=columns)
    return table.fillna({"timed_on": "", "note": ""})


def run_cases(suite: str, cases: Cases, path: Path, device: torch.device) -> bool:
    """Whether all passed. Each row is kept as soon as it is measured."""
    passed = True
    for name, measure in cases.items():
        rows = []
        try:
            for row in measure():
                rows.append(row)
                record(path, suite, rows, device)
                print(row, flush=True)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
            passed = False
    return passed


def record(path: Path, suite: str, rows: Sequence[Row], device: torch.device) -> None:
    """These take the place of the file's rows for the same cases on the same device."""
    old = read_rows(path)
    new = pandas.DataFrame(map(asdict, rows)).assign(suite=suite, device=device_name(device), versions=versions())
    stale = (old["suite"] == suite) & old["case"].isin(new["case"]) & (old["device"] == device_name(device))
    place = int(stale.argmax()) if stale.any() else len(old)
    parts = old[:place], new, old[place:][~stale[place:]]
    table = pandas.DataFrame([row for part in parts for row in part.to_dict("records")], columns=old.columns)
    with drafted(path) as draft:
        table.to_csv(draft, index=False, float_format="%.5g")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name, details = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    if details.exists():
        pairs = (line.partition(":") for line in details.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in pairs}
        if "model name" in facts:
            name = f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"
    return f"{name}, {torch.get_num_threads()} threads"


@cache
def versions() -> str:
    found = [f"lingprobe {lingprobe.__version__}"]
    for package in _PACKAGES:
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return ", ".join(found)
