"""A study's fitted probes: to keep, to use on new text, and to take directions and the best heads from."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from pandas import DataFrame, Series, read_csv
from torch import Tensor

from lingprobe import defaults
from lingprobe.data import open_sentences
from lingprobe.data.raw_text import Annotator, annotate_paragraphs
from lingprobe.data.sentence import POOLERS, Sentence, whole_text
from lingprobe.data.tables import Columns, Data, is_path, is_table
from lingprobe.data.unlabelled import as_table, read_unlabelled, split_into_words
from lingprobe.linear.grid import Features
from lingprobe.models.capture import capture
from lingprobe.models.direction import Direction
from lingprobe.models.identity import ProbedHeads, Signatures, matches_first_probes, model_signatures
from lingprobe.models.loading import LanguageModel, ModelSource, open_model
from lingprobe.models.sites import HEADS, require_layer_site
from lingprobe.models.slot_stack import SlotStack, is_model_file
from lingprobe.models.tokenization import RowSource, encode
from lingprobe.probing.dataset import TableFacts, TokenizedDataset
from lingprobe.probing.directions import MEAN_DIFFERENCE, DirectionGrid
from lingprobe.probing.probe_files import PROBES_FILE, StoredProbes, read_probes, write_probes
from lingprobe.probing.statistics import Cell, ranked_heads
from lingprobe.probing.structure import TreeProbes, spanning_trees, word_rows
from lingprobe.probing.study import Fitted
from lingprobe.utils.errors import InputError, require_choice
from lingprobe_kernels import HOST

_FIRST_TABLES = TableFacts("text", defaults.ROLE, per_word=False)  # before version 4 of the file
_RANKING_COLUMNS = {"task", "condition", "layer", "head", "validation"}


class Probes:
    """The fitted probe of every task and cell, from `Report.probes` or `Probes.load`. `apply` labels new text."""

    __module__ = "lingprobe"

    def __init__(self, stored: StoredProbes) -> None:
        self.stored = stored

    @classmethod
    def of(
        cls,
        model: LanguageModel,
        dataset: TokenizedDataset,
        seed: int,
        fitted: list[Fitted],
        directions: dict[str, list[DirectionGrid]],
        site: str,
    ) -> Probes:
        name = "" if isinstance(model.network, SlotStack) else model.network.name_or_path
        classes = {own.task.name: own.task.classes for own in fitted}
        grids = {own.task.name: own.probes for own in fitted}
        cells = fitted[0].cells
        source = os.path.abspath(name) if os.path.isdir(name) else name
        signatures = model_signatures(model, cells[0][-1].layer or 0)
        facts = source, dataset.pool, seed, signatures, cells, classes, grids
        return cls(StoredProbes(*facts, site, dataset.table, directions))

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
        text: Any = None,
        *,
        data: Data = None,
        text_column: str | None = None,
        role: str | None = None,
        layer: int | None = None,
        head: int | None = None,
        model: ModelSource | None = None,
        ckpt: str | Path | None = None,
        spacy_model: str | Path = defaults.SPACY_MODEL,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> DataFrame:
        """A row for each word or text, a column for each task's prediction, and `TASK_score` for each task of classes.

        `text` is a string, a chat, or a list of strings, of chats or of lists of words; `data` is what `probe` takes.
        A score is the positive class's probability, or the chosen class's where there are more than two.
        Whole texts from a DataFrame or a Series keep its index.
        Without `layer`, each task uses the layer that did best on held-out training rows; `attrs["cells"]` says which.
        `model` defaults to the one that the probes were fitted on, unless that was a slot-stack file.
        """
        stored = self.stored
        require_layer_site(stored.site)
        require_choice("pool", stored.pool, POOLERS)
        chosen = {task: self._choose(task, layer, head) for task in stored.grids}
        known = self._table or _FIRST_TABLES
        columns = replace(Columns.of(text_column, role=role or known.role), likely=known.text_column)
        sentences = self._sentences(text, data, columns, spacy_model)
        opened = self._open(model, ckpt, device, dtype)
        encoded = encode(sentences, opened.tokenizer, opened.spec, stored.pool)
        if not encoded.sources:
            raise InputError("the text has no words")
        layers = sorted({cell.layer or 0 for cell, _ in chosen.values()})
        found = capture(opened.network, opened.spec, encoded, layers, with_heads=head is not None, site=stored.site)
        rows = [(source.sentence + 1, source.position + 1, source.word.form) for source in encoded.sources]
        table = DataFrame(rows, columns=["sentence", "position", "text"])
        scores: dict[str, list[float]] = {}
        for task, (cell, probe) in chosen.items():
            values = found.layers[:, layers.index(cell.layer or 0)] if head is None else found.heads[:, 0, head - 1]
            values = values[:, : next(iter(vars(probe).values())).shape[-1]]  # other layers may have wider heads
            probe = probe.to(values.device)
            table[task], score = _predict(probe, stored.classes[task], values[:, None], encoded.sources)
            scores |= {f"{task}_score": score} if score else {}
        table, given = table.assign(**scores), text if data is None else data
        if isinstance(given, DataFrame | Series) and self._table and not self._table.per_word:
            table.index = given.index[table["sentence"] - 1]  # pandas joins by index, not by position
        table.attrs["cells"] = {task: tuple(cell) for task, (cell, _) in chosen.items()}
        return table

    def direction(
        self,
        layer: int | None = None,
        task: str | None = None,
        method: str = MEAN_DIFFERENCE,
        *,
        heads: int | None = None,
    ) -> Direction:
        """The direction from a task's negative class toward its positive one, or toward a target's higher values.

        `method` is "mean-difference", or the fitted probe's own: "logistic" for classes and "ridge" for numbers.
        Without `layer`, it is at the layer that did best on held-out training rows. With `heads`, it has a vector for
        each of that many heads that did best on them.
        """
        stored, task = self.stored, self._directed_task(task)
        methods = MEAN_DIFFERENCE, "logistic" if stored.classes[task] else "ridge"
        require_choice("method", method, methods)
        cells = [self._choose(task, layer, None)[0]] if heads is None else self._best_heads(task, heads, layer)
        parts = [self._select(stored.directions[task], cell) for cell in cells]
        own, way = DirectionGrid.join(parts), methods.index(method)
        tensors = [part.float() for part in (own.vector[:, way], own.spread[:, way], own.means[:, way], own.norm)]
        vector, spread, means, norm = (part[0] for part in tensors) if heads is None else tensors
        if not vector.any(-1).all():
            raise InputError(f"{task} has no direction at layer {cells[0].layer}, where its classes do not differ")
        pairs = tuple((cell.layer or 0, cell.head) for cell in cells if cell.head)
        signature = stored.signatures.final if isinstance(stored.signatures, Signatures) else None
        place = max(cell.layer or 0 for cell in cells), spread, means, norm, pairs, HEADS if pairs else stored.site
        return Direction(vector, *place, tuple(stored.classes[task]), stored.model, signature)

    def _directed_task(self, task: str | None) -> str:
        stored = self.stored
        if task is not None:
            require_choice("task", task, stored.grids)
        found = [name for name in stored.directions if task in (None, name)]
        if len(found) > 1:
            raise InputError(f"say which task gives the direction, with --task: {', '.join(found)}")
        if not found and any(len(own) == 2 for name, own in stored.classes.items() if task in (None, name)):
            raise InputError("these probes were saved before lingprobe kept directions; fit them again")
        if not found:
            raise InputError(f"a direction needs two classes or a --target-column, unlike {task or 'these tasks'}")
        return found[0]

    def _best_heads(self, task: str, count: int, layer: int | None) -> list[Cell]:
        cells = [cell for own in self.stored.cells[1:] for cell in own]
        if layer is not None:
            raise InputError("a direction over heads takes the best of all layers; give heads or layer, not both")
        if not cells:
            raise InputError("these probes have no heads; fit them with --heads")
        if isinstance(count, bool) or not (isinstance(count, Integral) and 1 <= count <= len(cells)):
            raise InputError(f"the number of heads must be from 1 to {len(cells)}, not {count!r}")
        validation = torch.cat([grid.validation for grid in self.stored.grids[task][1:]])
        return [cells[place] for place in validation.argsort(descending=True, stable=True)[:count].tolist()]

    def _choose(self, task: str, layer: int | None, head: int | None) -> tuple[Cell, Any]:
        grids = self.stored.grids[task]
        if layer is None and head is not None:
            raise InputError("a head needs its layer too")
        wanted = self.stored.cells[0][int(grids[0].validation.argmax())] if layer is None else Cell(layer, head)
        probe = self._select(grids, wanted)
        return Cell(*(own and int(own) for own in wanted)), probe

    def _select(self, grids: list[Any], wanted: Cell) -> Any:
        all_cells, (layer, head) = self.stored.cells, wanted
        for cells, grid in zip(all_cells, grids, strict=True):
            if wanted in cells:
                return grid.select(torch.tensor([cells.index(wanted)], device=HOST))
        heads = f"their heads 1 to {all_cells[1][-1].head}" if len(all_cells) > 1 else "no heads"
        layers = ", ".join(str(cell.layer) for cell in all_cells[0])
        cell = f"layer {layer}" if head is None else f"head {layer},{head}"
        raise InputError(f"there is no probe of {cell}; there are layers {layers}, and {heads}")

    def _sentences(self, text: Any, data: Data, columns: Columns, spacy_model: str | Path) -> list[Sentence]:
        if (text is None) == (data is None):
            raise InputError("give either text or a data file")
        table, data = self._table, as_table(text) if data is None else data
        strings: list[Any] = data.get("text", [None]) if text is not None and isinstance(data, dict) else [None]
        if not all(isinstance(own, str) for own in strings):  # of plain strings, a blank one just has no rows
            if not table and is_path(data) and not (is_table(data) or columns.text):
                return open_sentences(data, partial(Annotator, spacy_model))()
            sets = read_unlabelled(data, columns, table.per_word if table else None).values()
            sentences = [sentence for own in sets for sentence in own.sentences]
            if table or all(own.per_word for own in sets):
                return sentences
            if any(own.chat for own in sentences):
                raise InputError("these probes take words, not chats")
            strings = [own.text for own in sentences]
        if not any(map(str.strip, strings)):
            raise InputError("the text has no words")
        if table:
            return list(map(split_into_words if table.per_word else whole_text, strings))
        return annotate_paragraphs([strings], Annotator(spacy_model))

    @property
    def _table(self) -> TableFacts | None:
        return self.stored.table or (_FIRST_TABLES if defaults.TEXT_TASK in self.stored.grids else None)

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


def _predict(probe: Any, classes: list[str], values: Tensor, sources: list[RowSource]) -> tuple[list[Any], list[float]]:
    """The answers, and for classes their scores."""
    if isinstance(probe, TreeProbes):
        return _parents(probe, values, sources), []
    outputs = probe.outputs(Features.of(values))[:, 0].cpu()
    if not classes:
        return outputs.flatten().tolist(), []
    chances = outputs.double().softmax(1)
    scores = chances[:, 1] if len(classes) == 2 else chances.amax(1)
    return [classes[number] for number in outputs.argmax(1).tolist()], scores.tolist()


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
