"""Fitted probes as a safetensors file: tensors named TASK/GRID/FIELD, and the rest as JSON in its metadata."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.files import write_whole
from lingprobe.probing.scores import Cell
from lingprobe.probing.structure import TreeProbes, TreeTask
from lingprobe.solvers.grid import ProbeGrid

FILE_NAME = "probes.safetensors"
_FORMAT, _VERSION = "lingprobe-probes", "1"


@dataclass(frozen=True)
class StoredProbes:
    model: str
    pool: str
    seed: int
    signature: Tensor  # what the deepest layer makes of a fixed input, by which to know the model again
    cells: list[list[Cell]]  # of each grid: the layers, then any heads
    classes: dict[str, list[str]]  # of each task
    grids: dict[str, list[Any]]  # of each task: a ProbeGrid or TreeProbes for each grid


def write_probes(path: Path, stored: StoredProbes) -> None:
    tensors = {"signature": stored.signature} | {
        f"{task}/{number}/{field}": tensor
        for task, grids in stored.grids.items()
        for number, grid in enumerate(grids)
        for field, tensor in vars(grid).items()
    }
    facts = {name: value for name, value in vars(stored).items() if name not in ("signature", "grids")}
    metadata = {"format": _FORMAT, "format_version": _VERSION, "facts": json.dumps(facts)}
    write_whole(path, save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, metadata))


def read_probes(path: str | os.PathLike[str]) -> StoredProbes:
    """`path` is the file, or the folder of a report."""
    path = Path(path, FILE_NAME) if os.path.isdir(path) else Path(path)
    if not path.is_file():
        raise InputError(f"cannot read {path}: no such file")
    try:
        with safe_open(path, framework="pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error
    if metadata.get("format") != _FORMAT:
        raise InputError(f"{path} does not hold probes; `lingprobe probe` writes them to {FILE_NAME}")
    if (version := metadata.get("format_version")) != _VERSION:
        raise InputError(f"{path} has format version {version}, but this lingprobe reads {_VERSION}; upgrade it")
    try:
        facts = json.loads(metadata["facts"])
        cells = [[Cell(*cell) for cell in grid] for grid in facts.pop("cells")]
        grids = {task: [_grid(tensors, task, number) for number in range(len(cells))] for task in facts["classes"]}
        return StoredProbes(signature=tensors["signature"], cells=cells, grids=grids, **facts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _grid(tensors: dict[str, Tensor], task: str, number: int) -> ProbeGrid | TreeProbes:
    prefix = f"{task}/{number}/"
    fields = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return TreeProbes(**fields) if task == TreeTask.name else ProbeGrid(**fields)
