"""A `Study`: what it is asked to do, the memory that this takes, and the step that all its parts share.

That step is to read the text with a model, then fit and score each task on each grid of cells.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.activations.budget import Overhead, most_shapes_kept
from lingprobe.activations.loader import Archive
from lingprobe.linear.grid import Features, SolverSettings
from lingprobe.linear.lbfgs import sample_size
from lingprobe.linear.structural import RANK, quickest_dtype
from lingprobe.models.capture import CPU_BATCH_TOKENS, Site, like_lengths, sites_of
from lingprobe.models.interventions import Head, variant_batch
from lingprobe.models.loading import LanguageModel
from lingprobe.models.spec import Anatomy
from lingprobe.models.tokenization import EncodedText
from lingprobe.probing.dataset import Material
from lingprobe.probing.probes import Fit, Grid, grids_of, in_order
from lingprobe.probing.statistics import Bootstrap, Cell, Outcome, Score
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task, TaskOptions, require_tasks
from lingprobe.utils.devices import download_together, operations_for
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.terminal import Stages
from lingprobe_kernels import HOST, fitting_device

Finding = TypeVar("Finding")

_ABLATION_MODES = ("zero", "mean")
# Fewer could not show a p-value below the error rate, or either end of an interval.
_FEWEST_RESAMPLES, _MOST_RESAMPLES = 100, 100_000

MOST_PATCHED_WORDS = 1000  # each needs a forward pass of its own

# Bytes of Python objects, with what the allocator wastes between them.
_PER_WINDOW, _PER_ROW, _PER_TOKEN, _PER_CHARACTER, _PER_EXAMPLE, _PER_SCORE = 1000, 500, 64, 6, 48, 2000
# Bytes of a solver's or a metric's arrays: for a row, for a row of one cell, and for a pair of features.
_PER_FITTED_ROW, _PER_FITTED_CELL_ROW, _PER_SCORED_ROW, _PER_SCORED_CELL_ROW, _PER_MATRIX_ENTRY = 150, 40, 300, 24, 64
# Bytes of the code that oneDNN compiles for one shape of product, unless that is too small to be given to it.
_PER_SHAPE, _FEWEST_COMPILED_MULTIPLICATIONS = 430_000, 2**22
_SHAPES_PER_BATCH, _BATCH_SIZES_OF_DISTINCT_TOKENS = 5, 32
_WEIGHT_COPIES = 40  # L-BFGS's history, and its other vectors
_LEAST_L2_FOR_16_BITS = 1e-5


@dataclass(frozen=True)
class Plan:
    """What a study is asked to do, checked before any of it starts."""

    tasks: list[str]
    options: TaskOptions
    layers: Sequence[int] | None  # None for all
    heads: bool
    settings: SolverSettings
    resamples: int
    controls: list[str]
    ablated: list[Head]  # together
    sweep: bool  # ablate each head in turn
    ablation_mode: str
    patched: list[Head]  # one at a time

    def __post_init__(self) -> None:
        require_tasks(self.tasks)
        require_choice("ablation mode", self.ablation_mode, _ABLATION_MODES)
        for control in self.controls:
            require_choice("control", control, defaults.CONTROLS)
        if self.resamples != 0 and self.resamples not in range(_FEWEST_RESAMPLES, _MOST_RESAMPLES + 1):
            limits = f"0, or from {_FEWEST_RESAMPLES} to {_MOST_RESAMPLES:,}"
            raise InputError(f"resamples must be {limits}, not {self.resamples!r}")

    def layers_of(self, anatomy: Anatomy) -> list[int]:
        """Always with layer 0, which the gains are measured from. Refuses any cell that the model lacks."""
        blocks = len(anatomy.blocks)
        if anatomy.why_no_heads and (self.heads or self.ablated or self.patched or self.sweep):
            raise InputError(f"{anatomy.why_no_heads}, so only its layers can be probed, with --no-heads")
        for layer in self.layers or ():
            if layer not in range(blocks + 1):
                raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {blocks}")
        layers = list(range(blocks + 1)) if self.layers is None else sorted({0, *map(int, self.layers)})
        for head in self.ablated + self.patched:
            if not (1 <= head.layer <= blocks and 1 <= head.head <= anatomy.heads):
                raise InputError(
                    f"there is no head {head}: give K,H with layer K from 1 to {blocks} "
                    f"and head H from 1 to {anatomy.heads}"
                )
            if head.layer > layers[-1]:
                raise InputError(f"head {head} comes after every probed layer; add layer {head.layer} or a later one")
        if self.sweep and not layers[-1]:
            raise InputError("layer 0 has no heads to ablate; probe a later layer")
        if (self.ablated or self.patched or self.sweep) and not anatomy.projections:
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


class Reading(NamedTuple):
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
class Workbench:
    model: LanguageModel
    material: Material
    plan: Plan
    layers: list[int]
    tasks: list[Task | TreeTask]
    bootstrap: Bootstrap
    archive: Archive
    progress: Stages
    notes: list[str] = field(default_factory=list)  # on what was done about a lack of memory

    def __post_init__(self) -> None:
        self.archive.overhead = overhead_of(self.model, self.material, self.plan, self.tasks, self.archive.together)

    def sites(self, layers: Sequence[int]) -> list[Site]:
        return sites_of(self.model.anatomy, layers, self.plan.heads)

    def survey(self, reading: Reading, examine: Callable[[Any, Grid], Finding]) -> list[list[Finding]]:
        """For each task, what was found on every rank's grids. All tasks see a grid before the next is fetched."""
        archive, anatomy, sites = self.archive, self.model.anatomy, self.sites(reading.layers)
        found: list[list[Finding]] = [[] for _ in self.tasks]
        finished: list[set[Cell]] = [set() for _ in self.tasks]
        on_host: list[Site] = []

        def examine_unfinished(task: Task | TreeTask, grid: Grid, own: list[Finding], done: set[Cell]) -> None:
            new = len(set(grid.cells) - done)
            for run in grid.runs(lambda cell: reading.wanted(cell) and cell not in done):
                own.append(examine(task, run))
                done.update(run.cells)
            done.update(grid.cells)
            advance(new * grid.values.shape[2])

        def use(group: list[Site], values: Tensor) -> None:
            on_host.extend(group if values.device != archive.device else ())
            for grid in grids_of(group, values, anatomy, self.plan.heads):
                for task, own, done in zip(self.tasks, found, finished, strict=True):
                    examine_unfinished(task, grid, own, done)

        try:
            with archive.shelf(reading.model, sites, reading.edit_key) as shelf:
                with (
                    self.progress(f"reading {reading.title}", sum(map(len, archive.chunks))) as advance,
                    reading.edit(),
                ):
                    archive.read(reading.model, shelf, sites, advance)
                with self.progress(f"probing {reading.title}", self._features(sites) * len(self.tasks)) as advance:
                    archive.serve(shelf, sites, use)
        except torch.OutOfMemoryError as error:
            raise _NoRoom(
                f"{archive.device} has too little free memory to run the model on one sentence; "
                "use a 16-bit dtype, a device map or the CPU"
            ) from error
        by_rank, fitted_on_host = zip(*archive.team.gather((found, on_host)), strict=True)
        self._note_moves(reading, [site for own in fitted_on_host for site in own])
        return [[finding for own in by_task for finding in own] for by_task in zip(*by_rank, strict=True)]

    def unless_out_of_memory(self, stage: str, scores: Iterator[Score]) -> Iterator[Score]:
        """A later stage that a GPU has no room for at all is cut short, so that the finished ones are reported."""
        try:
            yield from scores
        except (torch.OutOfMemoryError, _NoRoom):
            if self.archive.team.size > 1:  # the other ranks would wait for this one
                raise
            self.note(f"{stage} was not finished: {self.archive.device} had no room to run the model on one sentence")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def settings_for(self, values: Tensor) -> SolverSettings:
        """What had to leave the GPU cannot take the GPU's back end along."""
        has_left = values.device != self.archive.device and self.plan.settings.backend == "triton"
        return replace(self.plan.settings, backend="auto") if has_left else self.plan.settings

    def outcomes(self, reading: Reading) -> list[Outcome]:
        """Each task's, from new probes."""
        return list(map(in_order, self.survey(reading, lambda task, grid: self.probe(task, grid).outcome)))

    def probe(self, task: Any, grid: Grid, like: Fit | None = None) -> Fit:
        """With `like`, each cell takes the penalty that it has there."""
        (values, cells), split, settings = grid, self.material.training_rows, self.settings_for(grid.values)
        penalties = () if like is None else (like.probes.l2.to(values.device),)
        self.archive.trim_heap()
        fitted = task.fit(values[:split], replace(settings, validate=like is None), *penalties)
        self.archive.trim_heap()
        if isinstance(task, Task):
            predicted = task.predict(fitted, values[split:], settings.backend)
            predicted, *parts = download_together([predicted, *vars(fitted).values()])
            probes, draws = type(fitted)(*parts), task.measure(predicted, self.bootstrap)
        else:
            probes, draws = fitted.to(HOST), task.evaluate(fitted, values[split:], self.bootstrap, settings.backend)
        facts = {name: getattr(probes, name) for name in ("l2", "converged", "validation")}
        return Fit(probes, Outcome(cells, draws, facts))

    def random(self) -> torch.Generator:
        """A fresh one each time, so that no part of a study depends on which others ran."""
        return torch.Generator().manual_seed(int(self.plan.settings.seed))

    def _features(self, sites: Sequence[Site]) -> int:
        """Of this rank's cells. A wide cell is that much more work, so the progress bar counts these."""
        anatomy, own = self.model.anatomy, self.archive.own(sites)
        sliced = sum(self.plan.heads and anatomy.heads_are_slices and site.layer > 0 for site in own)
        return sum(site.width(anatomy) for site in own) + sliced * anatomy.width

    def _note_moves(self, reading: Reading, fitted_on_host: list[Site]) -> None:
        device = self.archive.device
        if reading.model.network.device != self.model.network.device:
            self.note(f"The untrained model ran on the CPU, since {device} had no room for a second model")
        if layers := ", ".join(map(str, sorted({site.layer for site in fitted_on_host}))):
            self.note(f"{device} ran out of memory, so some probes were fitted on the CPU, at layers: {layers}")


def overhead_of(
    model: LanguageModel, material: Material, plan: Plan, tasks: Sequence[Task | TreeTask], together: int
) -> Overhead:
    """What a study holds in memory beside its activations. The sizes are measured ones, rounded up.

    `together` is how many layers, or layers of heads, are fitted at once.
    """
    anatomy = model.anatomy
    grids = [(together, anatomy.width)] + [(together * anatomy.heads, anatomy.head_width)] * plan.heads
    fitting = max(_fitting_bytes(model, plan, task, cells, width) for task in tasks for cells, width in grids)
    if "random-projection" in plan.controls:
        projected = together * len(material.text.sources) * anatomy.head_width * max(model.network.dtype.itemsize, 4)
        narrow = max(_fitting_bytes(model, plan, task, together, anatomy.head_width) for task in tasks)
        fitting = max(fitting, projected + max(2 * projected, narrow))
    held = _text_bytes(material.text) + sum(map(_label_bytes, tasks)) + _result_bytes(model, material, plan, tasks)
    held += _PER_SHAPE * min(_product_shapes(model, material.text, plan, tasks, len(grids)), most_shapes_kept())
    return Overhead(held, fitting, _intervention_bytes(model, material, plan, tasks))


def _text_bytes(text: EncodedText) -> int:
    tokens = sum(len(window.token_ids) for window in text.windows)
    characters = sum(len(source.word.form) for source in text.sources)
    objects = _PER_WINDOW * len(text.windows) + _PER_ROW * len(text.sources)
    return objects + _PER_TOKEN * tokens + _PER_CHARACTER * characters


def _label_bytes(task: Task | TreeTask) -> int:
    forest = [*task.kept, *task.stopping, *task.held, *task.test] if isinstance(task, TreeTask) else []
    return _PER_EXAMPLE * sum(task.sizes) + sum(parses.trees.distances.nbytes for parses in forest)


def _product_shapes(
    model: LanguageModel, text: EncodedText, plan: Plan, tasks: Sequence[Task | TreeTask], grids: int
) -> int:
    """Those that vary with the text: a few for each size of batch, and for each stack of trees."""
    if model.network.device != HOST:
        return 0
    texts = [window.token_ids for window in text.windows]
    sizes = {len(batch) * len(texts[batch[0]]) for batch in like_lengths(texts, CPU_BATCH_TOKENS)}
    count = sum(4 * size * model.anatomy.width**2 >= _FEWEST_COMPILED_MULTIPLICATIONS for size in sizes)
    if model.anatomy.tokenwise:  # only interventions then read whole batches
        count = min(2 * count, _BATCH_SIZES_OF_DISTINCT_TOKENS) + count * bool(
            plan.ablated or plan.sweep or plan.patched
        )
    trees = sum(
        4 * len(own.kept) + len(own.stopping + own.held + own.test) for own in tasks if isinstance(own, TreeTask)
    )
    return _SHAPES_PER_BATCH * count + grids * trees


def _outputs(task: Task | TreeTask) -> int:
    return 2 * RANK if isinstance(task, TreeTask) else len(task.classes) + 1


def _result_bytes(model: LanguageModel, material: Material, plan: Plan, tasks: Sequence[Task | TreeTask]) -> int:
    """The resamples, and each cell's probes and draws. Joining the grids' results makes a second copy."""
    anatomy, layers, sources = model.anatomy, len(plan.layers_of(model.anatomy)), material.text.sources
    heads = (layers - 1) * anatomy.heads * (plan.heads or plan.sweep)
    counts = (sources[-1].sentence - sources[material.training_rows].sentence + 1) * (1 + plan.resamples)
    metrics = sum(4 if isinstance(task, TreeTask) else 2 for task in tasks)
    conditions = 2 + len(plan.controls) + 2 * bool(plan.ablated) + plan.sweep
    draws = (layers + heads) * (metrics * conditions + 6) * (8 * plan.resamples + _PER_SCORE)
    probes = 3 * 4 * sum(map(_outputs, tasks)) * (layers * anatomy.width + heads * anatomy.head_width)
    return counts + draws + probes


def _fitting_bytes(model: LanguageModel, plan: Plan, task: Task | TreeTask, cells: int, width: int) -> int:
    """To fit a grid, or to score it. A solver takes its cells in groups, and makes a standardised copy of each."""
    (rows, _), device, stored = task.sizes, fitting_device(model.network.device), model.network.dtype
    least = 8 if stored == torch.float64 else 0
    if isinstance(task, TreeTask):
        number, grouped_by = quickest_dtype(device).itemsize, max(least, 4)
        matrices = _PER_MATRIX_ENTRY * width**2 + 4 * 8 * RANK * width
    elif task.classes:
        is_weak = plan.settings.l2 != "auto" and float(plan.settings.l2) < _LEAST_L2_FOR_16_BITS
        number = grouped_by = max(operations_for(plan.settings.backend, device).feature_dtype.itemsize, 4 * is_weak)
        classes = len(task.classes)
        matrices = 4 * (sample_size(rows, width, classes) * (5 * width + classes) + _WEIGHT_COPIES * classes * width)
    else:
        number = grouped_by = 0 if rows >= width else 8
        matrices = _PER_MATRIX_ENTRY * width * min(rows, width)
    shape = Features.of(torch.empty((), dtype=stored, device=HOST).expand(rows, cells, width))
    group = shape.group_size(rows * width * grouped_by + matrices // 2) if device == HOST else 1
    per_row = width * number + _PER_FITTED_CELL_ROW * bool(number)
    return max(_PER_FITTED_ROW * rows + group * (rows * per_row + matrices), _scoring_bytes(task, cells, width))


def _scoring_bytes(task: Task | TreeTask, cells: int, width: int) -> int:
    forest = task.test + task.held if isinstance(task, TreeTask) else []
    # Sentences of one length are projected together.
    words = max((parses.scored.numel() for parses in forest), default=0)
    return task.sizes[1] * (_PER_SCORED_ROW + _PER_SCORED_CELL_ROW * cells) + words * cells * 8 * (width + 4 * RANK)


def _intervention_bytes(model: LanguageModel, material: Material, plan: Plan, tasks: Sequence[Task | TreeTask]) -> int:
    """The least that they need. A GPU can read as little as one window at a time."""
    if not (plan.ablated or plan.sweep or plan.patched):
        return 0
    text, layers = material.text, plan.layers_of(model.anatomy)
    tested, row_bytes = len(text.sources) - material.training_rows, model.anatomy.width * model.network.dtype.itemsize
    tokens, held = variant_batch(model, text.windows, max(layers[-1], 1), model.loss, room=0)
    batch = held * max(tokens, *(len(window.token_ids) for window in text.windows))
    sweep = tested * row_bytes + max(_scoring_bytes(task, 1, model.anatomy.width) for task in tasks)
    patch = min(MOST_PATCHED_WORDS, tested) * (3 * len(layers) + 4) * row_bytes
    return _PER_ROW * tested + batch + max(sweep * plan.sweep, patch * bool(plan.patched))
