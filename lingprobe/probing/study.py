"""A `Study`: what it is asked to do, and the step that all its parts share.

That step is to read the text with a model, then fit and score each task on each grid of cells.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.activations.loader import ActivationLoader
from lingprobe.linear.grid import GramCache, SolverSettings
from lingprobe.models.capture import HookPoint, hook_points
from lingprobe.models.interventions import Head
from lingprobe.models.loading import LanguageModel
from lingprobe.models.sites import RESIDUAL, SITES, require_layer_site
from lingprobe.models.spec import ModelSpec
from lingprobe.probing.dataset import TokenizedDataset
from lingprobe.probing.memory import overhead_of
from lingprobe.probing.registry import Task, TaskOptions, require_tasks
from lingprobe.probing.statistics import Bootstrap, Cell, Outcome, Score
from lingprobe.probing.tasks import RowTask
from lingprobe.utils.devices import download_together
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.terminal import Stages
from lingprobe_kernels import HOST

Result = TypeVar("Result")

_ABLATION_MODES = ("zero", "mean")
# Fewer could not show a p-value below the error rate, or either end of an interval.
_MIN_RESAMPLES, _MAX_RESAMPLES = 100, 100_000


@dataclass(frozen=True)
class StudyConfig:
    """What a study is asked to do, checked before any of it starts."""

    tasks: list[str]
    options: TaskOptions
    layers: Sequence[int] | None  # None for all
    heads: bool
    site: str  # what a whole-layer cell reads
    settings: SolverSettings
    resamples: int
    controls: list[str]
    ablated: list[Head]  # together
    sweep: bool  # ablate each head in turn
    ablation_mode: str
    patched: list[Head]  # one at a time

    def __post_init__(self) -> None:
        require_tasks(self.tasks)
        require_layer_site(self.site)
        require_choice("ablation mode", self.ablation_mode, _ABLATION_MODES)
        for control in self.controls:
            require_choice("control", control, defaults.CONTROLS)
        if self.resamples != 0 and self.resamples not in range(_MIN_RESAMPLES, _MAX_RESAMPLES + 1):
            limits = f"0, or from {_MIN_RESAMPLES} to {_MAX_RESAMPLES:,}"
            raise InputError(f"resamples must be {limits}, not {self.resamples!r}")

    def layers_of(self, spec: ModelSpec) -> list[int]:
        """With layer 0, which the gains are measured from, if the site has one. Refuses what the model lacks."""
        blocks, asked = len(spec.blocks), None if self.layers is None else list(self.layers)
        if asked is not None and not SITES[self.site].first_layer:
            asked.append(0)
        elif asked and any(asked):
            asked = [layer for layer in asked if layer != 0]
        layers = sorted(readable_layers(spec, self.site, asked))
        if not spec.head_shapes and (self.ablated or self.patched or self.sweep):
            raise InputError(f"there is no head to ablate or patch: {spec.why_no_heads}")
        for head in self.ablated + self.patched:
            if 1 <= head.layer <= blocks and head.layer not in spec.head_shapes:
                raise InputError(f"there is no head {head}: {spec.why_no_heads}")
            count = spec.head_shapes[head.layer].heads if head.layer in spec.head_shapes else spec.heads
            if not (1 <= head.layer <= blocks and 1 <= head.head <= count):
                raise InputError(
                    f"there is no head {head}: give K,H with layer K from 1 to {blocks} and head H from 1 to {count}"
                )
            if head.layer > layers[-1]:
                raise InputError(f"head {head} comes after every probed layer; add layer {head.layer} or a later one")
        if self.sweep and spec.head_shapes.keys().isdisjoint(layers):
            raise InputError(f"layer {layers[-1]} has no heads to ablate; probe layer {min(spec.head_shapes)}, say")
        if (self.ablated or self.patched or self.sweep) and not spec.projections:
            raise InputError(
                "to ablate or patch a head, `run` must call each of `atts` and keep its output as the slot"
            )
        return layers

    def choices(self) -> dict[str, object]:
        """What ranks must agree on. Their back ends, and the paths of their files, may differ."""
        solver = self.settings.l2, self.settings.seed, self.settings.max_iter
        return vars(self) | {"options": self.options.ambig_min, "settings": solver}

    def ablated_layers(self, layers: list[int]) -> list[int]:
        """Those that the ablated heads can change."""
        return [layer for layer in layers if self.ablated and layer >= self.ablated[0].layer]


def readable_layers(spec: ModelSpec, site: str, asked: Sequence[int] | None) -> list[int]:
    """Each of those asked for once, or all that the site has. Refuses what the model lacks."""
    blocks, first = len(spec.blocks), SITES[site].first_layer
    if spec.heads_are_slices and site != RESIDUAL:
        raise InputError(f"a slot-stack model is read only at its slots, not at the site {site}")
    SITES[site].width(spec)
    for layer in asked or ():
        if layer not in range(blocks + 1):
            raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {blocks}")
    layers = list(range(first, blocks + 1)) if asked is None else list(dict.fromkeys(map(int, asked)))
    if min(layers, default=-1) < first:
        problem = f"the site {site} has no layer 0" if first else "no layer was asked for"
        raise InputError(f"{problem}; probe a layer from {first} to {blocks}")
    return layers


class Extraction(NamedTuple):
    """One pass of a model over the whole text."""

    title: str  # for the progress bars
    model: LanguageModel
    layers: Sequence[int]
    wanted: Callable[[Cell], bool] = lambda cell: True
    edit: Callable[[], AbstractContextManager[object]] = nullcontext
    edit_key: object = None  # all that tells this edit from another


class _NoRoom(InputError):
    """A GPU ran out of memory in work that cannot be made any smaller."""


@dataclass(frozen=True)
class Study:
    """All that the probes, the controls and the causal checks work with. `probe` fits one task to one grid."""

    model: LanguageModel
    dataset: TokenizedDataset
    config: StudyConfig
    layers: list[int]
    tasks: list[Task]
    bootstrap: Bootstrap
    loader: ActivationLoader
    progress: Stages
    notes: list[str] = field(default_factory=list)  # on what was done about a lack of memory

    def __post_init__(self) -> None:
        self.loader.overhead = overhead_of(self.model, self.dataset, self.config, self.tasks, self.loader.together)

    def points(self, layers: Sequence[int]) -> list[HookPoint]:
        return hook_points(self.model.spec, layers, self.config.heads, self.config.site)

    def map_grids(self, extraction: Extraction, probe_grid: Callable[[Any, Grid], Result]) -> list[list[Result]]:
        """For each task, what was found on every rank's grids. All tasks see a grid before the next is fetched."""
        loader, spec, points = self.loader, self.model.spec, self.points(extraction.layers)
        found: list[list[Result]] = [[] for _ in self.tasks]
        finished: list[set[Cell]] = [set() for _ in self.tasks]
        on_host: list[HookPoint] = []

        def probe_unfinished(task: Task, grid: Grid, own: list[Result], done: set[Cell]) -> None:
            new = len(set(grid.cells) - done)
            for run in grid.runs(lambda cell: extraction.wanted(cell) and cell not in done):
                own.append(probe_grid(task, run))
                done.update(run.cells)
            done.update(grid.cells)
            advance(new * grid.values.shape[2])

        def use(group: list[HookPoint], values: Tensor) -> None:
            on_host.extend(group if values.device != loader.device else ())
            for grid in _grids_of(group, values, spec, self.config.heads):
                shared = grid._replace(grams=GramCache())
                for task, own, done in zip(self.tasks, found, finished, strict=True):
                    probe_unfinished(task, shared, own, done)

        try:
            with loader.open_store(extraction.model, points, extraction.edit_key) as store:
                with (
                    self.progress(f"reading {extraction.title}", sum(map(len, loader.chunks))) as advance,
                    extraction.edit(),
                ):
                    loader.read(extraction.model, store, points, advance)
                with self.progress(f"probing {extraction.title}", self._features(points) * len(self.tasks)) as advance:
                    loader.serve(store, points, use)
        except torch.OutOfMemoryError as error:
            raise _NoRoom(
                f"{loader.device} has too little free memory to run the model on one sentence; "
                "use a 16-bit dtype, a device map or the CPU"
            ) from error
        by_rank, fitted_on_host = zip(*loader.world.gather((found, on_host)), strict=True)
        self._note_moves(extraction, [point for own in fitted_on_host for point in own])
        return [[result for own in by_task for result in own] for by_task in zip(*by_rank, strict=True)]

    def unless_out_of_memory(self, stage: str, scores: Iterator[Score]) -> Iterator[Score]:
        """A later stage that a GPU has no room for at all is cut short, so that the finished ones are reported."""
        try:
            yield from scores
        except (torch.OutOfMemoryError, _NoRoom):
            if self.loader.world.size > 1:  # the other ranks would wait for this one
                raise
            self.note(f"{stage} was not finished: {self.loader.device} had no room to run the model on one sentence")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def settings_for(self, values: Tensor) -> SolverSettings:
        """What had to leave the GPU cannot take the GPU's back end along."""
        has_left = values.device != self.loader.device and self.config.settings.backend == "triton"
        return replace(self.config.settings, backend="auto") if has_left else self.config.settings

    def outcomes(self, extraction: Extraction) -> list[Outcome]:
        """Each task's, from new probes."""
        return list(map(in_order, self.map_grids(extraction, lambda task, grid: self.probe(task, grid).outcome)))

    def probe(self, task: Any, grid: Grid, like: Fit | None = None) -> Fit:
        """With `like`, each cell takes the penalty that it has there."""
        (values, cells, grams), split, settings = grid, self.dataset.training_rows, self.settings_for(grid.values)
        penalties = () if like is None else (like.probes.l2.to(values.device),)
        self.loader.trim_heap()
        fitted = task.fit(values[:split], replace(settings, validate=like is None, grams=grams), *penalties)
        self.loader.trim_heap()
        if isinstance(task, RowTask):  # one wait for the device in place of two
            predicted = task.predict(fitted, values[split:], settings.backend)
            predicted, *parts = download_together([predicted, *vars(fitted).values()])
            probes, draws = type(fitted)(*parts), task.measure(predicted, self.bootstrap)
        else:
            probes, draws = fitted.to(HOST), task.evaluate(fitted, values[split:], self.bootstrap, settings.backend)
        facts = {name: getattr(probes, name) for name in ("l2", "converged", "validation")}
        return Fit(probes, Outcome(cells, draws, facts))

    def random(self) -> torch.Generator:
        """A fresh one each time, so that no part of a study depends on which others ran."""
        return torch.Generator().manual_seed(int(self.config.settings.seed))

    def _features(self, points: Sequence[HookPoint]) -> int:
        """Of this rank's cells. A wide cell is that much more work, so the progress bar counts these."""
        spec, own = self.model.spec, self.loader.own(points)
        sliced = sum(self.config.heads and spec.heads_are_slices and point.layer > 0 for point in own)
        return sum(point.width(spec) for point in own) + sliced * spec.width

    def _note_moves(self, extraction: Extraction, fitted_on_host: list[HookPoint]) -> None:
        device = self.loader.device
        if extraction.model.network.device != self.model.network.device:
            self.note(f"The untrained model ran on the CPU, since {device} had no room for a second model")
        if layers := ", ".join(map(str, sorted({point.layer for point in fitted_on_host}))):
            self.note(f"{device} ran out of memory, so some probes were fitted on the CPU, at layers: {layers}")


class Grid(NamedTuple):
    """Whole layers, or heads."""

    values: Tensor  # [rows, cells, width]
    cells: list[Cell]
    grams: GramCache | None = None  # which the tasks share

    @property
    def of_layers(self) -> bool:
        return self.cells[0].head is None

    def runs(self, wanted: Callable[[Cell], bool]) -> Iterator[Grid]:
        """Each stretch of wanted cells, as a view."""
        start = 0
        for keep, run in groupby(self.cells, wanted):
            cells = list(run)
            if keep:
                yield Grid(self.values[:, start : start + len(cells)], cells, self.grams)
            start += len(cells)


def _grids_of(points: list[HookPoint], values: Tensor, spec: ModelSpec, with_heads: bool) -> Iterator[Grid]:
    """`values` is [rows, points, width], for points of one site."""
    if not points[0].of_heads:
        yield Grid(values, [Cell(point.layer) for point in points])
    if points[0].of_heads or (with_heads and spec.heads_are_slices):
        count, width = spec.head_shapes[points[-1].layer or 1]
        heads = [Cell(point.layer, head + 1) for point in points for head in range(count)]
        yield from Grid(values.view(len(values), -1, width), heads).runs(lambda cell: cell.layer != 0)


class Fit(NamedTuple):
    """Of one task to one grid. It is on the host."""

    probes: Any  # a ProbeGrid or TreeProbes
    outcome: Outcome


class Fitted(NamedTuple):
    """Of one task to every cell."""

    task: Task
    probes: list[Any]  # for the layers, then for any heads
    outcome: Outcome

    @classmethod
    def of(cls, task: Task, fits: Sequence[Fit]) -> Fitted:
        probes = by_grid([(fit.outcome.cells, fit.probes) for fit in fits])
        return cls(task, probes, in_order([fit.outcome for fit in fits]))

    @property
    def cells(self) -> list[list[Cell]]:
        """Those of each member of `probes`."""
        return [list(kind) for _, kind in groupby(self.outcome.cells, _is_head)]

    def of_layers(self, layers: Sequence[int], device: torch.device) -> Any:
        """The probes of these whole layers, which may repeat."""
        places = torch.tensor([self.outcome.cells.index(Cell(layer)) for layer in layers], device=HOST)
        return self.probes[0].select(places).to(device)


def by_grid(parts: Sequence[tuple[list[Cell], Any]]) -> list[Any]:
    """Records of some cells each, joined in order: one of the layers, then one of any heads."""
    grids = []
    for of_heads in (False, True):
        if own := [(cells, record) for cells, record in parts if _is_head(cells[0]) == of_heads]:
            cells, records = [cell for part, _ in own for cell in part], [record for _, record in own]
            order = torch.tensor(sorted(range(len(cells)), key=cells.__getitem__), device=HOST)
            grids.append(type(records[0]).join(_widened(records)).select(order))
    return grids


def _widened(records: list[Any]) -> list[Any]:
    """Heads differ in width in some models. `capture` fills the narrower with zeros, and so are their weights."""
    shapes = {name: max(vars(own)[name].shape[1:] for own in records) for name in vars(records[0])}

    def filled(part: Tensor, shape: torch.Size) -> Tensor:
        gaps = [gap for size, own in zip(shape, part.shape[1:], strict=True) for gap in (size - own, 0)]
        return torch.nn.functional.pad(part, gaps[::-1]) if any(gaps) else part

    return [type(own)(**{name: filled(part, shapes[name]) for name, part in vars(own).items()}) for own in records]


def in_order(parts: Sequence[Outcome]) -> Outcome:
    """As one, with the layers first, however the cells were grouped or shared out."""
    joined = Outcome.join(parts)
    return joined.at(sorted(joined.cells, key=lambda cell: (_is_head(cell), cell)))


def _is_head(cell: Cell) -> bool:
    return cell.head is not None
