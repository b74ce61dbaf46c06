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
from lingprobe.activations.budget import Overhead, max_shapes_kept
from lingprobe.activations.loader import ActivationLoader
from lingprobe.linear.grid import Features, SolverSettings
from lingprobe.linear.lbfgs import sample_size
from lingprobe.linear.structural import RANK, quickest_dtype
from lingprobe.models.capture import CPU_BATCH_TOKENS, Site, like_lengths, sites_of
from lingprobe.models.interventions import Head, variant_batch
from lingprobe.models.loading import LanguageModel
from lingprobe.models.spec import ModelSpec
from lingprobe.models.tokenization import EncodedText
from lingprobe.probing.dataset import TokenizedDataset
from lingprobe.probing.probes import Fit, Grid, grids_of, in_order
from lingprobe.probing.statistics import Bootstrap, Cell, Outcome, Score
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task, TaskOptions, require_tasks
from lingprobe.utils.devices import download_together, operations_for
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.terminal import Stages
from lingprobe_kernels import HOST, fitting_device

Result = TypeVar("Result")

_ABLATION_MODES = ("zero", "mean")
# Fewer could not show a p-value below the error rate, or either end of an interval.
_MIN_RESAMPLES, _MAX_RESAMPLES = 100, 100_000

MAX_PATCHED_WORDS = 1000  # each needs a forward pass of its own

# Bytes of Python objects, with what the allocator wastes between them.
_PER_WINDOW, _PER_ROW, _PER_TOKEN, _PER_CHARACTER, _PER_EXAMPLE, _PER_SCORE = 1000, 500, 64, 6, 48, 2000
# Bytes of a solver's or a metric's arrays: for a row, for a row of one cell, and for a pair of features.
_PER_FITTED_ROW, _PER_FITTED_CELL_ROW, _PER_SCORED_ROW, _PER_SCORED_CELL_ROW, _PER_MATRIX_ENTRY = 150, 40, 300, 24, 64
# Bytes of the code that oneDNN compiles for one shape of product, unless that is too small to be given to it.
_PER_SHAPE, _MIN_COMPILED_MULTIPLICATIONS = 430_000, 2**22
_SHAPES_PER_BATCH, _BATCH_SIZES_OF_DISTINCT_TOKENS = 5, 32
_WEIGHT_COPIES = 40  # L-BFGS's history, and its other vectors
_MIN_L2_FOR_16_BITS = 1e-5


@dataclass(frozen=True)
class StudyConfig:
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
        if self.resamples != 0 and self.resamples not in range(_MIN_RESAMPLES, _MAX_RESAMPLES + 1):
            limits = f"0, or from {_MIN_RESAMPLES} to {_MAX_RESAMPLES:,}"
            raise InputError(f"resamples must be {limits}, not {self.resamples!r}")

    def layers_of(self, spec: ModelSpec) -> list[int]:
        """Always with layer 0, which the gains are measured from. Refuses any cell that the model lacks."""
        blocks = len(spec.blocks)
        if spec.why_no_heads and (self.heads or self.ablated or self.patched or self.sweep):
            raise InputError(f"{spec.why_no_heads}, so only its layers can be probed, with --no-heads")
        for layer in self.layers or ():
            if layer not in range(blocks + 1):
                raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {blocks}")
        layers = list(range(blocks + 1)) if self.layers is None else sorted({0, *map(int, self.layers)})
        for head in self.ablated + self.patched:
            if not (1 <= head.layer <= blocks and 1 <= head.head <= spec.heads):
                raise InputError(
                    f"there is no head {head}: give K,H with layer K from 1 to {blocks} "
                    f"and head H from 1 to {spec.heads}"
                )
            if head.layer > layers[-1]:
                raise InputError(f"head {head} comes after every probed layer; add layer {head.layer} or a later one")
        if self.sweep and not layers[-1]:
            raise InputError("layer 0 has no heads to ablate; probe a later layer")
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
    tasks: list[Task | TreeTask]
    bootstrap: Bootstrap
    loader: ActivationLoader
    progress: Stages
    notes: list[str] = field(default_factory=list)  # on what was done about a lack of memory

    def __post_init__(self) -> None:
        self.loader.overhead = overhead_of(self.model, self.dataset, self.config, self.tasks, self.loader.together)

    def sites(self, layers: Sequence[int]) -> list[Site]:
        return sites_of(self.model.spec, layers, self.config.heads)

    def map_grids(self, extraction: Extraction, probe_grid: Callable[[Any, Grid], Result]) -> list[list[Result]]:
        """For each task, what was found on every rank's grids. All tasks see a grid before the next is fetched."""
        loader, spec, sites = self.loader, self.model.spec, self.sites(extraction.layers)
        found: list[list[Result]] = [[] for _ in self.tasks]
        finished: list[set[Cell]] = [set() for _ in self.tasks]
        on_host: list[Site] = []

        def probe_unfinished(task: Task | TreeTask, grid: Grid, own: list[Result], done: set[Cell]) -> None:
            new = len(set(grid.cells) - done)
            for run in grid.runs(lambda cell: extraction.wanted(cell) and cell not in done):
                own.append(probe_grid(task, run))
                done.update(run.cells)
            done.update(grid.cells)
            advance(new * grid.values.shape[2])

        def use(group: list[Site], values: Tensor) -> None:
            on_host.extend(group if values.device != loader.device else ())
            for grid in grids_of(group, values, spec, self.config.heads):
                for task, own, done in zip(self.tasks, found, finished, strict=True):
                    probe_unfinished(task, grid, own, done)

        try:
            with loader.open_store(extraction.model, sites, extraction.edit_key) as store:
                with (
                    self.progress(f"reading {extraction.title}", sum(map(len, loader.chunks))) as advance,
                    extraction.edit(),
                ):
                    loader.read(extraction.model, store, sites, advance)
                with self.progress(f"probing {extraction.title}", self._features(sites) * len(self.tasks)) as advance:
                    loader.serve(store, sites, use)
        except torch.OutOfMemoryError as error:
            raise _NoRoom(
                f"{loader.device} has too little free memory to run the model on one sentence; "
                "use a 16-bit dtype, a device map or the CPU"
            ) from error
        by_rank, fitted_on_host = zip(*loader.world.gather((found, on_host)), strict=True)
        self._note_moves(extraction, [site for own in fitted_on_host for site in own])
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
        (values, cells), split, settings = grid, self.dataset.training_rows, self.settings_for(grid.values)
        penalties = () if like is None else (like.probes.l2.to(values.device),)
        self.loader.trim_heap()
        fitted = task.fit(values[:split], replace(settings, validate=like is None), *penalties)
        self.loader.trim_heap()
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
        return torch.Generator().manual_seed(int(self.config.settings.seed))

    def _features(self, sites: Sequence[Site]) -> int:
        """Of this rank's cells. A wide cell is that much more work, so the progress bar counts these."""
        spec, own = self.model.spec, self.loader.own(sites)
        sliced = sum(self.config.heads and spec.heads_are_slices and site.layer > 0 for site in own)
        return sum(site.width(spec) for site in own) + sliced * spec.width

    def _note_moves(self, extraction: Extraction, fitted_on_host: list[Site]) -> None:
        device = self.loader.device
        if extraction.model.network.device != self.model.network.device:
            self.note(f"The untrained model ran on the CPU, since {device} had no room for a second model")
        if layers := ", ".join(map(str, sorted({site.layer for site in fitted_on_host}))):
            self.note(f"{device} ran out of memory, so some probes were fitted on the CPU, at layers: {layers}")


def overhead_of(
    model: LanguageModel,
    dataset: TokenizedDataset,
    config: StudyConfig,
    tasks: Sequence[Task | TreeTask],
    together: int,
) -> Overhead:
    """What a study holds in memory beside its activations. The sizes are measured ones, rounded up.

    `together` is how many layers, or layers of heads, are fitted at once.
    """
    spec = model.spec
    grids = [(together, spec.width)] + [(together * spec.heads, spec.head_width)] * config.heads
    fitting = max(_fitting_bytes(model, config, task, cells, width) for task in tasks for cells, width in grids)
    if "random-projection" in config.controls:
        projected = together * len(dataset.text.sources) * spec.head_width * max(model.network.dtype.itemsize, 4)
        narrow = max(_fitting_bytes(model, config, task, together, spec.head_width) for task in tasks)
        fitting = max(fitting, projected + max(2 * projected, narrow))
    held = _text_bytes(dataset.text) + sum(map(_label_bytes, tasks)) + _result_bytes(model, dataset, config, tasks)
    held += _PER_SHAPE * min(_product_shapes(model, dataset.text, config, tasks, len(grids)), max_shapes_kept())
    return Overhead(held, fitting, _intervention_bytes(model, dataset, config, tasks))


def _text_bytes(text: EncodedText) -> int:
    tokens = sum(len(window.token_ids) for window in text.windows)
    characters = sum(len(source.word.form) for source in text.sources)
    objects = _PER_WINDOW * len(text.windows) + _PER_ROW * len(text.sources)
    return objects + _PER_TOKEN * tokens + _PER_CHARACTER * characters


def _label_bytes(task: Task | TreeTask) -> int:
    forest = [*task.kept, *task.stopping, *task.held, *task.test] if isinstance(task, TreeTask) else []
    return _PER_EXAMPLE * sum(task.sizes) + sum(parses.trees.distances.nbytes for parses in forest)


def _product_shapes(
    model: LanguageModel, text: EncodedText, config: StudyConfig, tasks: Sequence[Task | TreeTask], grids: int
) -> int:
    """Those that vary with the text: a few for each size of batch, and for each stack of trees."""
    if model.network.device != HOST:
        return 0
    texts = [window.token_ids for window in text.windows]
    sizes = {len(batch) * len(texts[batch[0]]) for batch in like_lengths(texts, CPU_BATCH_TOKENS)}
    count = sum(4 * size * model.spec.width**2 >= _MIN_COMPILED_MULTIPLICATIONS for size in sizes)
    if model.spec.tokenwise:  # only interventions then read whole batches
        count = min(2 * count, _BATCH_SIZES_OF_DISTINCT_TOKENS) + count * bool(
            config.ablated or config.sweep or config.patched
        )
    trees = sum(
        4 * len(own.kept) + len(own.stopping + own.held + own.test) for own in tasks if isinstance(own, TreeTask)
    )
    return _SHAPES_PER_BATCH * count + grids * trees


def _outputs(task: Task | TreeTask) -> int:
    return 2 * RANK if isinstance(task, TreeTask) else len(task.classes) + 1


def _result_bytes(
    model: LanguageModel, dataset: TokenizedDataset, config: StudyConfig, tasks: Sequence[Task | TreeTask]
) -> int:
    """The resamples, and each cell's probes and draws. Joining the grids' results makes a second copy."""
    spec, layers, sources = model.spec, len(config.layers_of(model.spec)), dataset.text.sources
    heads = (layers - 1) * spec.heads * (config.heads or config.sweep)
    counts = (sources[-1].sentence - sources[dataset.training_rows].sentence + 1) * (1 + config.resamples)
    metrics = sum(4 if isinstance(task, TreeTask) else 2 for task in tasks)
    conditions = 2 + len(config.controls) + 2 * bool(config.ablated) + config.sweep
    draws = (layers + heads) * (metrics * conditions + 6) * (8 * config.resamples + _PER_SCORE)
    probes = 3 * 4 * sum(map(_outputs, tasks)) * (layers * spec.width + heads * spec.head_width)
    return counts + draws + probes


def _fitting_bytes(model: LanguageModel, config: StudyConfig, task: Task | TreeTask, cells: int, width: int) -> int:
    """To fit a grid, or to score it. A solver takes its cells in groups, and makes a standardised copy of each."""
    (rows, _), device, stored = task.sizes, fitting_device(model.network.device), model.network.dtype
    least = 8 if stored == torch.float64 else 0
    if isinstance(task, TreeTask):
        number, grouped_by = quickest_dtype(device).itemsize, max(least, 4)
        matrices = _PER_MATRIX_ENTRY * width**2 + 4 * 8 * RANK * width
    elif task.classes:
        is_weak = config.settings.l2 != "auto" and float(config.settings.l2) < _MIN_L2_FOR_16_BITS
        number = grouped_by = max(operations_for(config.settings.backend, device).feature_dtype.itemsize, 4 * is_weak)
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


def _intervention_bytes(
    model: LanguageModel, dataset: TokenizedDataset, config: StudyConfig, tasks: Sequence[Task | TreeTask]
) -> int:
    """The least that they need. A GPU can read as little as one window at a time."""
    if not (config.ablated or config.sweep or config.patched):
        return 0
    text, layers = dataset.text, config.layers_of(model.spec)
    tested, row_bytes = len(text.sources) - dataset.training_rows, model.spec.width * model.network.dtype.itemsize
    tokens, held = variant_batch(model, text.windows, max(layers[-1], 1), model.loss, room=0)
    batch = held * max(tokens, *(len(window.token_ids) for window in text.windows))
    sweep = tested * row_bytes + max(_scoring_bytes(task, 1, model.spec.width) for task in tasks)
    patch = min(MAX_PATCHED_WORDS, tested) * (3 * len(layers) + 4) * row_bytes
    return _PER_ROW * tested + batch + max(sweep * config.sweep, patch * bool(config.patched))
