"""A study's fitted probes: to keep, to use on new text, and to choose heads by.

Their file is safetensors, with tensors named TASK/GRID/FIELD and the rest as JSON in its metadata.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from pandas import DataFrame, read_csv
from torch import Tensor

from lingprobe import defaults
from lingprobe.data import is_labelled, is_raw_text, open_sentences
from lingprobe.data.raw_text import Annotator, annotate_paragraphs, has_tab_columns
from lingprobe.data.sentence import POOLERS, Sentence, whole_text
from lingprobe.data.text_files import read_lines
from lingprobe.linear.grid import Features, ProbeGrid
from lingprobe.models.capture import capture
from lingprobe.models.identity import ProbedHeads, Signature, Signatures, matches_first_probes, model_signatures
from lingprobe.models.loading import LanguageModel, ModelSource, open_model
from lingprobe.models.sites import RESIDUAL, require_layer_site
from lingprobe.models.slot_stack import SlotStack, is_model_file
from lingprobe.models.tokenization import RowSource, encode
from lingprobe.probing.registry import TEXT_TASK
from lingprobe.probing.statistics import Cell, ranked_heads
from lingprobe.probing.structure import TreeProbes, TreeTask, spanning_trees, word_rows
from lingprobe.probing.study import Fitted
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.files import read_tensors, write_tensors
from lingprobe_kernels import HOST

PROBES_FILE = "probes.safetensors"
_FORMAT, _NEWEST_VERSION = "lingprobe-probes", "3"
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

_RANKING_COLUMNS = {"task", "condition", "layer", "head", "validation"}


class Probes:
    """The fitted probe of every task and cell, from `Report.probes` or `Probes.load`. `apply` labels new text."""

    __module__ = "lingprobe"

    def __init__(self, stored: StoredProbes) -> None:
        self.stored = stored

    @classmethod
    def of(cls, model: LanguageModel, pool: str, seed: int, fitted: list[Fitted], site: str) -> Probes:
        name = "" if isinstance(model.network, SlotStack) else model.network.name_or_path
        classes = {own.task.name: own.task.classes for own in fitted}
        grids = {own.task.name: own.probes for own in fitted}
        cells = fitted[0].cells
        source = os.path.abspath(name) if os.path.isdir(name) else name
        signatures = model_signatures(model, cells[0][-1].layer or 0)
        return cls(StoredProbes(source, pool, seed, signatures, cells, classes, grids, site))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Probes:
        """From a probes.safetensors, or the folder that holds it."""
        return cls(read_probes(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one safetensors file, which remembers the model, the site and the pooler."""
        write_probes(Path(path), self.stored)

    def __repr__(self) -> str:
        return f"<Probes of {sum(map(len, self.stored.cells))} cells for {', '.join(self.stored.grids)}>"

    def apply(
        self,
        text: str | Sequence[str] | None = None,
        *,
        data: str | Path | None = None,
        layer: int | None = None,
        head: int | None = None,
        model: ModelSource | None = None,
        ckpt: str | Path | None = None,
        spacy_model: str | Path = defaults.SPACY_MODEL,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> DataFrame:
        """A row for each word of `text`, or of the file `data`, and a column for each task's prediction.

        Without `layer`, each task uses the layer that did best on held-out training rows; `attrs["cells"]` says which.
        `model` defaults to the one that the probes were fitted on, unless that was a slot-stack file.
        """
        stored = self.stored
        require_layer_site(stored.site)
        require_choice("pool", stored.pool, POOLERS)
        chosen = {task: self._choose(task, layer, head) for task in stored.grids}
        sentences = self._sentences(text, data, spacy_model)
        opened = self._open(model, ckpt, device, dtype)
        encoded = encode(sentences, opened.tokenizer, opened.spec, stored.pool)
        if not encoded.sources:
            raise InputError("the text has no words")
        layers = sorted({cell.layer or 0 for cell, _ in chosen.values()})
        found = capture(opened.network, opened.spec, encoded, layers, with_heads=head is not None, site=stored.site)
        rows = [(source.sentence + 1, source.position + 1, source.word.form) for source in encoded.sources]
        table = DataFrame(rows, columns=["sentence", "position", "text"])
        for task, (cell, probe) in chosen.items():
            values = found.layers[:, layers.index(cell.layer or 0)] if head is None else found.heads[:, 0, head - 1]
            table[task] = _predict(probe.to(values.device), stored.classes[task], values[:, None], encoded.sources)
        table.attrs["cells"] = {task: tuple(cell) for task, (cell, _) in chosen.items()}
        return table

    def _choose(self, task: str, layer: int | None, head: int | None) -> tuple[Cell, Any]:
        grids, all_cells = self.stored.grids[task], self.stored.cells
        if layer is None and head is not None:
            raise InputError("a head needs its layer too")
        wanted = all_cells[0][int(grids[0].validation.argmax())] if layer is None else Cell(layer, head)
        for cells, grid in zip(all_cells, grids, strict=True):
            if wanted in cells:
                return wanted, grid.select(torch.tensor([cells.index(wanted)], device=grid.validation.device))
        heads = f"their heads 1 to {all_cells[1][-1].head}" if len(all_cells) > 1 else "no heads"
        layers = ", ".join(str(cell.layer) for cell in all_cells[0])
        cell = f"layer {layer}" if head is None else f"head {layer},{head}"
        raise InputError(f"there is no probe of {cell}; there are layers {layers}, and {heads}")

    def _sentences(
        self, text: str | Sequence[str] | None, data: str | Path | None, spacy_model: str | Path
    ) -> list[Sentence]:
        if (text is None) == (data is None):
            raise InputError("give either text or a data file")
        whole = TEXT_TASK in self.stored.grids
        # A label must not be read as the start of its text, whatever the file's name.
        if data is not None and not (whole and is_raw_text(data) and not has_tab_columns(read_lines(data))):
            if is_labelled(data) and not whole:
                raise InputError(f"{data} holds labelled texts, but these probes take words: give .txt or CoNLL-U")
            return open_sentences(data, whole, partial(Annotator, spacy_model))()
        texts = read_lines(data) if data is not None else [text] if isinstance(text, str) else list(text or ())
        if not any(map(str.strip, texts)):
            raise InputError("the text has no words")
        return list(map(whole_text, texts)) if whole else annotate_paragraphs([texts], Annotator(spacy_model))

    def _open(self, source: ModelSource | None, ckpt: str | Path | None, device: Any, dtype: Any) -> LanguageModel:
        stored = self.stored
        # Opening a slot-stack model runs its file, which is for the caller to ask, never for a stored name.
        if source is None and (not stored.model or is_model_file(stored.model)):
            raise InputError("these probes do not name a model that can be loaded: give model, and ckpt if it has one")
        model = open_model(source or stored.model, device, dtype, checkpoint=ckpt, seed=stored.seed)
        if stored.deepest > len(model.spec.blocks):
            fits = False
        elif isinstance(known := stored.signatures, Tensor):
            fits = matches_first_probes(known, model, stored.deepest)
        else:  # the stored name may be that of the checkpoint from which the probed model was tuned
            fits = known.layer.matches(model_signatures(model, stored.deepest, known.layer).layer, source is None)
        if not fits:
            raise InputError(f"{model.name} is not the model that these probes were fitted on; give that one's weights")
        return model


def _predict(probe: Any, classes: list[str], values: Tensor, sources: list[RowSource]) -> list[Any]:
    if isinstance(probe, TreeProbes):
        return _parents(probe, values, sources)
    if classes:
        return [classes[number] for number in probe.top_classes(Features.of(values))[:, 0].tolist()]
    return probe.outputs(Features.of(values)).flatten().tolist()


def _parents(probe: TreeProbes, values: Tensor, sources: list[RowSource]) -> list[int]:
    """As in CoNLL-U: the position of each word's head, or 0 for the root."""
    heads = {}
    for rows in word_rows(sources):
        distances, depths = probe.geometry(values, torch.tensor([list(rows.values())], device=HOST))
        parents = spanning_trees(distances, torch.ones_like(depths, dtype=torch.bool), depths.argmin(2))
        positions = list(rows)
        for (position, row), parent in zip(rows.items(), parents.flatten().tolist(), strict=True):
            heads[sources[row].sentence, position] = 0 if positions[parent] == position else positions[parent] + 1
    return [heads[source.sentence, source.position] for source in sources]


def best_heads(result: Any, count: int = defaults.TOP_HEADS, task: str | None = None) -> list[tuple[int, int]]:
    """The heads that did best on held-out training rows. `result` is a probe's report, its folder or results.csv."""
    table = _read_table(Path(result)) if isinstance(result, str | os.PathLike) else getattr(result, "table", result)
    if missing := sorted(_RANKING_COLUMNS - set(table.columns)):
        raise InputError(f"this is not the result of a probe: it has no column {missing[0]}")
    rows = ranked_heads(table.dropna(subset="validation"))
    if not (tasks := list(rows["task"].sort_index().unique())):
        raise InputError("the probe's result has no heads; run it with --heads")
    if task is None and len(tasks) > 1:
        raise InputError(f"say which task ranks the heads: {', '.join(tasks)}")
    require_choice("task", task := task or tasks[0], tasks)
    rows = rows[rows["task"] == task].drop_duplicates(["layer", "head"])
    if not (isinstance(count, Integral) and 1 <= count <= len(rows)):
        raise InputError(f"the number of heads must be from 1 to {len(rows)}, not {count!r}")
    best = rows.head(count)
    heads = ProbedHeads((int(layer), int(head)) for layer, head in zip(best["layer"], best["head"], strict=True))
    if stored := _stored_probes(result):
        heads.model, heads.signatures, heads.deepest = stored.model, stored.signatures, stored.deepest
    return heads


def _stored_probes(result: Any) -> StoredProbes | None:
    if not isinstance(result, str | os.PathLike):
        return result.probes.stored if hasattr(result, "probes") else None
    file = Path(result if os.path.isdir(result) else Path(result).parent, PROBES_FILE)
    return read_probes(file) if file.exists() else None


def _read_table(path: Path) -> Any:
    file = path / "results.csv" if path.is_dir() else path
    try:
        return read_csv(file, dtype={"layer": float, "head": float, "validation": float, "task": str})
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the probe's result {file}: {error}") from error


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

    @property
    def deepest(self) -> int:
        return self.cells[0][-1].layer or 0


def write_probes(path: Path, stored: StoredProbes) -> None:
    tensors = {
        f"{task}/{number}/{name}": getattr(grid, field)
        for task, grids in stored.grids.items()
        for number, grid in enumerate(grids)
        for name, field in _layout(task)[1].items()
    }
    facts = {name: value for name, value in vars(stored).items() if name not in ("signatures", "grids", "site")}
    if isinstance(stored.signatures, Tensor):
        version, tensors["signature"] = "1", stored.signatures
    else:
        version, facts["signatures"] = "2", list(map(str, stored.signatures))
    if stored.site != RESIDUAL:  # a reader of version 2 must refuse these, and can still read the others
        version, facts["site"] = "3", stored.site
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
        grids = {task: [_read_grid(tensors, task, number) for number in range(len(cells))] for task in facts["classes"]}
        is_first = metadata["format_version"] == "1"
        signatures = tensors["signature"] if is_first else Signatures(*map(Signature.parse, facts.pop("signatures")))
        return StoredProbes(signatures=signatures, cells=cells, grids=grids, **facts)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_grid(tensors: dict[str, Tensor], task: str, number: int) -> ProbeGrid | TreeProbes:
    kind, fields = _layout(task)
    return kind(**{field: tensors[f"{task}/{number}/{name}"] for name, field in fields.items()})


def _layout(task: str) -> tuple[type[ProbeGrid | TreeProbes], dict[str, str]]:
    return (TreeProbes, _TREE_FIELDS) if task == TreeTask.name else (ProbeGrid, _LINEAR_FIELDS)
