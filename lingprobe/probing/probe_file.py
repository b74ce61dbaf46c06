"""Fitted probes as a safetensors file: tensors named TASK/GRID/FIELD, and the rest as JSON in its metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.signature import Signature, Signatures
from lingprobe.probing.scores import Cell
from lingprobe.probing.structure import TreeProbes, TreeTask
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.tensor_files import read_tensors, write_tensors

FILE_NAME = "probes.safetensors"
_FORMAT, _VERSION = "lingprobe-probes", "2"


@dataclass(frozen=True)
class StoredProbes:
    model: str
    pool: str
    seed: int
    signatures: Signatures | Tensor  # of the deepest layer and the whole model; a tensor in a file of version 1
    cells: list[list[Cell]]  # of each grid: the layers, then any heads
    classes: dict[str, list[str]]  # of each task
    grids: dict[str, list[Any]]  # of each task: a ProbeGrid or TreeProbes for each grid

    @property
    def deepest(self) -> int:
        return self.cells[0][-1].layer or 0


def write_probes(path: Path, stored: StoredProbes) -> None:
    tensors = {
        f"{task}/{number}/{field}": tensor
        for task, grids in stored.grids.items()
        for number, grid in enumerate(grids)
        for field, tensor in vars(grid).items()
    }
    facts = {name: value for name, value in vars(stored).items() if name not in ("signatures", "grids")}
    if isinstance(stored.signatures, Tensor):
        version, tensors["signature"] = "1", stored.signatures
    else:
        version, facts["signatures"] = _VERSION, list(map(str, stored.signatures))
    write_tensors(path, _FORMAT, version, tensors, {"facts": json.dumps(facts)})


def read_probes(path: str | os.PathLike[str]) -> StoredProbes:
    """`path` is the file, or the folder of a report."""
    path = Path(path, FILE_NAME) if os.path.isdir(path) else Path(path)
    if not path.is_file():
        raise InputError(f"cannot read {path}: no such file")
    otherwise = f"does not hold probes; `lingprobe probe` writes them to {FILE_NAME}"
    tensors, metadata = read_tensors(path, _FORMAT, _VERSION, otherwise)
    try:
        facts = json.loads(metadata["facts"])
        cells = [[Cell(*cell) for cell in grid] for grid in facts.pop("cells")]
        grids = {task: [_grid(tensors, task, number) for number in range(len(cells))] for task in facts["classes"]}
        is_first = metadata["format_version"] == "1"
        signatures = tensors["signature"] if is_first else Signatures(*map(Signature.parse, facts.pop("signatures")))
        return StoredProbes(signatures=signatures, cells=cells, grids=grids, **facts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _grid(tensors: dict[str, Tensor], task: str, number: int) -> ProbeGrid | TreeProbes:
    prefix = f"{task}/{number}/"
    fields = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return TreeProbes(**fields) if task == TreeTask.name else ProbeGrid(**fields)
