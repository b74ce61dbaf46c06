"""Test and time the Triton kernels on a GPU, in under 8 minutes, with no network and no model files."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch

from bench.pages import row_by_row, side_by_side
from bench.rows import device_name, read_rows, versions
from bench.timing import ROOT

# The seconds after which each stage is stopped. What it had measured by then is kept.
LIMITS = {
    "tests": 90,
    "machine": 15,
    "kernels": 40,
    "blocks": 35,
    "softmax": 95,
    "ridge": 50,
    "steering": 70,
    "job": 50,
}
_DRY_RUN_LIMIT = 300
_KERNEL_TESTS = [
    f"tests/{name}.py"
    for name in ("kernels/test_operations", "kernels/test_steering_operations", "linear/test_solvers")
]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(LIMITS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="a folder for the rows and the log")
    parser.add_argument("--dry-run", action="store_true", help="on the CPU, at toy sizes, in Triton's interpreter")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(LIMITS):
        parser.error(f"unknown stage {unknown.pop()}")
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --dry-run checks the command itself on the CPU")
    (folder := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    rows, log, stages = folder / "rows.csv", folder / "log.txt", options.stages or list(LIMITS)
    for earlier in (rows, log):
        earlier.unlink(missing_ok=True)
    print(f"{device_name(torch.device('cpu' if options.dry_run else 'cuda'))}; {versions()}", flush=True)
    variables, outcomes = _variables(options.dry_run), []
    for stage in stages:
        limit = _DRY_RUN_LIMIT if options.dry_run else LIMITS[stage]
        outcomes.append(run_apart(_command(stage, rows, options.dry_run), variables, limit, log))
        print(f"{stage}: {outcomes[-1]}", flush=True)
    for stage, own in read_rows(rows).groupby("suite", sort=False):
        if stage == "blocks":  # the file has them all
            own = own[(own["note"] != "") | (own["seconds"] == own.groupby("case")["seconds"].transform("min"))]
        print(f"\n{stage}\n{(side_by_side if stage in ('kernels', 'softmax', 'ridge') else row_by_row)(own)}")
    print(f"The rows and the log are in {folder}")
    return int(set(outcomes) != {"passed"})


def run_apart(command: Sequence[str], variables: Mapping[str, str], limit: float, log: Path) -> str:
    """In processes of its own, so that neither a fault of the card nor a hang reaches the next stage."""
    with log.open("a") as file:
        environment = {**os.environ, **variables}
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, cwd=ROOT, start_new_session=True)
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return f"STOPPED after {limit} s"
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.wait(3)
    return f"FAILED with status {status}" if status else "passed"


def _command(stage: str, rows: Path, dry_run: bool) -> list[str]:
    if stage != "tests":
        return [sys.executable, "-m", "bench.gpu.stages", stage, str(rows), *["toy"] * dry_run]
    if dry_run:  # the test suite runs the rest in the interpreter
        return [sys.executable, "-m", "pytest", "-q", "--slow", _KERNEL_TESTS[0], "-k", "triton and indefinite"]
    # Nearly all of their time goes to compiling, which other cores can share.
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if find_spec("xdist") else []
    return [sys.executable, "-m", "pytest", "-q", "--slow", "--tb=short", *_KERNEL_TESTS, "-k", "triton", *workers]


def _variables(dry_run: bool) -> dict[str, str]:
    on_cpu = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": ""}
    return {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | (on_cpu if dry_run else {})


if __name__ == "__main__":
    sys.exit(main())
