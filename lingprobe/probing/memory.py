"""What a study holds in memory beside its activations, so that the budget can leave room for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from lingprobe.activations.budget import Overhead, max_shapes_kept
from lingprobe.linear.grid import Features
from lingprobe.linear.ridge import ridge_scratch
from lingprobe.linear.softmax import softmax_scratch
from lingprobe.linear.structural import RANK, quickest_dtype
from lingprobe.models.capture import CPU_BATCH_TOKENS, like_lengths
from lingprobe.models.interventions import variant_batch
from lingprobe.models.loading import LanguageModel
from lingprobe.models.sites import SITES
from lingprobe.models.tokenization import EncodedText
from lingprobe.probing.columns import ColumnTask
from lingprobe.probing.dataset import TokenizedDataset
from lingprobe.probing.registry import Task
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import RowTask
from lingprobe_kernels import HOST, fitting_device

if TYPE_CHECKING:
    from lingprobe.probing.study import StudyConfig

MAX_PATCHED_WORDS = 1000  # each needs a forward pass of its own

# Bytes of Python objects, with what the allocator wastes between them.
_PER_WINDOW, _PER_ROW, _PER_TOKEN, _PER_CHARACTER, _PER_EXAMPLE, _PER_SCORE = 1000, 500, 64, 6, 48, 2000
# Bytes of a solver's or a metric's arrays: for a row, for a row of one cell, and for a pair of features.
_PER_FITTED_ROW, _PER_FITTED_CELL_ROW, _PER_SCORED_ROW, _PER_SCORED_CELL_ROW, _PER_MATRIX_ENTRY = 150, 40, 300, 24, 64
# Bytes of the code that oneDNN compiles for one shape of product, unless that is too small to be given to it.
_PER_SHAPE, _MIN_COMPILED_MULTIPLICATIONS = 430_000, 2**22
_SHAPES_PER_BATCH, _BATCH_SIZES_OF_DISTINCT_TOKENS = 5, 32


def overhead_of(
    model: LanguageModel,
    dataset: TokenizedDataset,
    config: StudyConfig,
    tasks: Sequence[Task],
    together: int,
) -> Overhead:
    """The sizes are measured ones, rounded up.

    `together` is how many layers, or layers of heads, are fitted at once.
    """
    spec = model.spec
    grids = [(together, SITES[config.site].width(spec))] + [(together * spec.heads, spec.head_width)] * (
        config.heads and spec.heads > 0
    )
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


def _label_bytes(task: Task) -> int:
    forest = [*task.kept, *task.stopping, *task.held, *task.test] if isinstance(task, TreeTask) else []
    return _PER_EXAMPLE * sum(task.sizes) + sum(parses.trees.distances.nbytes for parses in forest)


def _product_shapes(
    model: LanguageModel, text: EncodedText, config: StudyConfig, tasks: Sequence[Task], grids: int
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


def _outputs(task: Task) -> int:
    return 2 * RANK if isinstance(task, TreeTask) else len(task.classes) + 3  # with the centre, and directions


def _result_bytes(model: LanguageModel, dataset: TokenizedDataset, config: StudyConfig, tasks: Sequence[Task]) -> int:
    """The resamples, and each cell's probes and draws. Joining the grids' results makes a second copy."""
    spec, probed, sources = model.spec, config.layers_of(model.spec), dataset.text.sources
    layers, heads = len(probed), sum(layer > 0 for layer in probed) * spec.heads * (config.heads or config.sweep)
    counts = (sources[-1].sentence - sources[dataset.training_rows].sentence + 1) * (1 + config.resamples)
    columns = [task for task in tasks if isinstance(task, ColumnTask)]
    metrics = sum(2 if isinstance(task, RowTask) and not isinstance(task, ColumnTask) else 4 for task in tasks)
    conditions = 2 + len(config.controls) + 2 * bool(config.ablated) + config.sweep
    conditions += max((1 + len(task.transfer) for task in columns), default=0)
    draws = (layers + heads) * (metrics * conditions + 6) * (8 * config.resamples + _PER_SCORE)
    probes = 3 * 4 * sum(map(_outputs, tasks)) * (layers * SITES[config.site].width(spec) + heads * spec.head_width)
    return counts + draws + probes


def _fitting_bytes(model: LanguageModel, config: StudyConfig, task: Task, cells: int, width: int) -> int:
    """To fit a grid, or to score it. A solver takes its cells in groups, and makes a standardised copy of each."""
    (rows, _), device, stored = task.sizes, fitting_device(model.network.device), model.network.dtype
    shape = Features.of(torch.empty((), dtype=stored, device=HOST).expand(rows, cells, width))
    if isinstance(task, TreeTask):
        matrices = _PER_MATRIX_ENTRY * width**2 + 4 * 8 * RANK * width
        group = shape.group_size(rows * width * max(stored.itemsize, 4) + matrices // 2) if device == HOST else 1
        solver = group * (rows * (width * quickest_dtype(device).itemsize + _PER_FITTED_CELL_ROW) + matrices)
    else:
        scratch = softmax_scratch if task.classes else ridge_scratch
        solver = scratch(shape, len(task.classes) or 1, config.settings, device)
    return max(_PER_FITTED_ROW * rows + solver, _scoring_bytes(task, cells, width))


def _scoring_bytes(task: Task, cells: int, width: int) -> int:
    forest = task.test + task.held if isinstance(task, TreeTask) else []
    # Sentences of one length are projected together.
    words = max((parses.scored.numel() for parses in forest), default=0)
    others = [task.train, *task.transfer.values()] if isinstance(task, ColumnTask) else []
    rows = max([task.sizes[1], *(len(own.rows) for own in others)])
    return rows * (_PER_SCORED_ROW + _PER_SCORED_CELL_ROW * cells * (1 + bool(others))) + words * cells * 8 * (
        width + 4 * RANK
    )


def _intervention_bytes(
    model: LanguageModel, dataset: TokenizedDataset, config: StudyConfig, tasks: Sequence[Task]
) -> int:
    """The least that they need. A GPU can read as little as one window at a time."""
    if not (config.ablated or config.sweep or config.patched):
        return 0
    text, layers, width = dataset.text, config.layers_of(model.spec), SITES[config.site].width(model.spec)
    tested, row_bytes = len(text.sources) - dataset.training_rows, width * model.network.dtype.itemsize
    tokens, held = variant_batch(model, text.windows, max(layers[-1], 1), model.loss, room=0)
    batch = held * max(tokens, *(len(window.token_ids) for window in text.windows))
    sweep = tested * row_bytes + max(_scoring_bytes(task, 1, width) for task in tasks)
    patch = min(MAX_PATCHED_WORDS, tested) * (3 * len(layers) + 4) * row_bytes
    return _PER_ROW * tested + batch + max(sweep * config.sweep, patch * bool(config.patched))
