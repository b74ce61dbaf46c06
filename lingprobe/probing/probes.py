"""A study's fitted probes, to keep and to use on new text."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pandas import DataFrame
from torch import Tensor

from lingprobe import defaults
from lingprobe.corpus.annotator import Annotator
from lingprobe.corpus.formats import is_labelled, is_raw_text, open_sentences
from lingprobe.corpus.raw_text import annotate_paragraphs, has_tab_columns
from lingprobe.corpus.sentence import Sentence, whole_text
from lingprobe.corpus.text_files import read_lines
from lingprobe.errors import InputError
from lingprobe.models.capture import capture
from lingprobe.models.encoding import RowSource, encode
from lingprobe.models.language_model import LanguageModel, ModelSource, open_model
from lingprobe.models.model_file import is_model_file
from lingprobe.models.signature import matches_first_probes, model_signatures
from lingprobe.models.slot_stack import SlotStack
from lingprobe.probing.grids import Fitted
from lingprobe.probing.probe_file import StoredProbes, read_probes, write_probes
from lingprobe.probing.scores import Cell
from lingprobe.probing.structure import TreeProbes
from lingprobe.probing.trees import spanning_trees, word_rows
from lingprobe.solvers.features import Features
from lingprobe_kernels import HOST


class Probes:
    """From `Report.probes` or `Probes.load`."""

    def __init__(self, stored: StoredProbes) -> None:
        self.stored = stored

    @classmethod
    def of(cls, model: LanguageModel, pool: str, seed: int, fitted: list[Fitted]) -> "Probes":
        name = "" if isinstance(model.network, SlotStack) else model.network.name_or_path
        classes = {own.task.name: getattr(own.task, "classes", []) for own in fitted}
        grids = {own.task.name: own.probes for own in fitted}
        cells = fitted[0].cells
        source = os.path.abspath(name) if os.path.isdir(name) else name
        signatures = model_signatures(model, cells[0][-1].layer or 0)
        return cls(StoredProbes(source, pool, seed, signatures, cells, classes, grids))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Probes":
        """From a probes.safetensors, or the folder that holds it."""
        return cls(read_probes(path))

    def save(self, path: str | os.PathLike[str]) -> None:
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
        chosen = {task: self._choose(task, layer, head) for task in stored.grids}
        sentences = self._sentences(text, data, spacy_model)
        opened = self._open(model, ckpt, device, dtype)
        encoded = encode(sentences, opened.tokenizer, opened.anatomy, stored.pool)
        if not encoded.sources:
            raise InputError("the text has no words")
        layers = sorted({cell.layer or 0 for cell, _ in chosen.values()})
        found = capture(opened.network, opened.anatomy, encoded, layers, with_heads=head is not None)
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
        whole = "label" in self.stored.grids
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
        if stored.deepest > len(model.anatomy.blocks):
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
