"""A report's folder. A rerun replaces the report's own files, all together, and touches no other."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from lingprobe.errors import InputError
from lingprobe.files import require_writable
from lingprobe.probing.probe_file import FILE_NAME

RESULTS, PAGE = "results.csv", "report.html"
MAKER = "lingprobe report"
# What each file says of itself near its start. Pages and pictures name their maker; a picture that the
# folder's results.csv accounts for need not.
_MARKS = {RESULTS: b"task,condition,layer,head,metric", FILE_NAME: b"lingprobe-probes"}
_START_BYTES = 2**22


def picture_name(task: str) -> str:
    return f"{task.replace(':', '-')}.png"  # Windows allows no colon in a file's name


def require_report_folder(folder: Path, tasks: Iterable[str]) -> None:
    """Fail now if a report of these tasks cannot go there, or would replace a file that no report wrote."""
    require_writable(folder)
    earlier = re.findall(rb"(?m)^([\w:\[\]-]+),(?:probe|intact),", _start(folder / RESULTS))
    its_pictures = {picture_name(task.decode()) for task in earlier}
    for name in sorted({RESULTS, FILE_NAME, PAGE, *map(picture_name, tasks)} - its_pictures):
        if (folder / name).exists() and _MARKS.get(name, MAKER.encode()) not in _start(folder / name):
            raise InputError(f"cannot write to {folder}: its {name} is not from a report; choose another folder")


def _start(path: Path) -> bytes:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(_START_BYTES)
