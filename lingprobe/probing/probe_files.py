"""The file of a study's probes: safetensors, with tensors named TASK/GRID/FIELD and the rest as JSON metadata."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from lingprobe.linear.grid import ProbeGrid
from lingprobe.models.identity import Signature, Signatures
from lingprobe.models.sites import RESIDUAL
from lingprobe.probing.dataset import TableFacts
from lingprobe.probing.directions import DirectionGrid
from lingprobe.probing.statistics import Cell
from lingprobe.probing.structure import TreeProbes, TreeTask
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import read_tensors, write_tensors

PROBES_FILE = "probes.safetensors"
_FORMAT, _NEWEST_VERSION = "lingprobe-probes", "4"
# The names in the file, which never change, and those of the fields that they fill.
_LINEAR_FIELDS = {
    "centre": "centre",
    "slopes": "coef",
    "offsets": "intercept",
    "l2": "l2",
    "iterations": "iterations",
    "converged": "converged",
    "validation": "validation",
}
_TREE_FIELDS = {"distance": "distance", "depth": "depth", "converged": "converged", "validation": "validation"}
_DIRECTION_FIELDS = {f"direction_{own.name}": own.name for own in fields(DirectionGrid)}
_FIELDS: dict[type, dict[str, str]] = {
    ProbeGrid: _LINEAR_FIELDS,
    TreeProbes: _TREE_FIELDS,
    DirectionGrid: _DIRECTION_FIELDS,
}


@dataclass(frozen=True)
class StoredProbes:
    model: str
    pool: str
    seed: int
    signatures: Signatures | Tensor  # of the deepest layer and the whole model; a tensor in a file of version 1
    cells: list[list[Cell]]  # of each grid: the layers, then any heads
    classes: dict[str, list[str]]  # of each task
    grids: dict[str, list[Any]]  # of each task: a ProbeGrid or TreeProbes for each grid
    site: str = RESIDUAL
    table: TableFacts | None = None
    directions: dict[str, list[DirectionGrid]] = field(default_factory=dict)  # of the tasks that have any

    @property
    def deepest(self) -> int:
        return self.cells[0][-1].layer or 0


def write_probes(path: Path, stored: StoredProbes) -> None:
    tensors = {
        f"{task}/{number}/{name}": getattr(grid, part)
        for task, grids in [*stored.grids.items(), *stored.directions.items()]
        for number, grid in enumerate(grids)
        for name, part in _FIELDS[type(grid)].items()
    }
    facts = {name: getattr(stored, name) for name in ("model", "pool", "seed", "cells", "classes")}
    if isinstance(stored.signatures, Tensor):
        version, tensors["signature"] = "1", stored.signatures
    else:
        version, facts["signatures"] = "2", list(map(str, stored.signatures))
    if stored.site != RESIDUAL:  # a reader of version 2 must refuse these, and can still read the others
        version, facts["site"] = "3", stored.site
    if stored.table is not None:
        version, facts["table"] = "4", stored.table._asdict()
    write_tensors(path, _FORMAT, version, tensors, {"facts": json.dumps(facts)})


def read_probes(path: str | os.PathLike[str]) -> StoredProbes:
    """`path` is the file, or the folder of a report."""
    path = Path(path, PROBES_FILE) if os.path.isdir(path) else Path(path)
    if not path.is_file():
        raise InputError(f"cannot read {path}: no such file")
    otherwise = f"does not hold probes; `lingprobe probe` writes them to {PROBES_FILE}"
    tensors, metadata = read_tensors(path, _FORMAT, _NEWEST_VERSION, otherwise)
    try:
        facts = json.loads(metadata["facts"])
        cells = [[Cell(*cell) for cell in grid] for grid in facts.pop("cells")]
        kinds = {task: TreeProbes if task == TreeTask.name else ProbeGrid for task in facts["classes"]}
        grids = {task: _read_grids(tensors, task, kind, len(cells)) for task, kind in kinds.items()}
        directed = (task for task in kinds if f"{task}/0/direction_vector" in tensors)
        facts["directions"] = {task: _read_grids(tensors, task, DirectionGrid, len(cells)) for task in directed}
        facts["table"] = TableFacts(**facts["table"]) if "table" in facts else None
        is_first = metadata["format_version"] == "1"
        signatures = tensors["signature"] if is_first else Signatures(*map(Signature.parse, facts.pop("signatures")))
        return StoredProbes(signatures=signatures, cells=cells, grids=grids, **facts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_grids(tensors: dict[str, Tensor], task: str, kind: type, count: int) -> list[Any]:
    names = _FIELDS[kind].items()
    return [kind(**{part: tensors[f"{task}/{number}/{name}"] for name, part in names}) for number in range(count)]
