"""What a study holds in memory beside its activations. The sizes are measured ones, rounded up."""

from collections.abc import Sequence

import torch

from lingprobe.activations.budget import Overhead, most_shapes_kept
from lingprobe.backend import operations_for
from lingprobe.models.batches import CPU_BATCH_TOKENS, like_lengths
from lingprobe.models.encoding import EncodedText
from lingprobe.models.interventions import variant_batch
from lingprobe.models.language_model import LanguageModel
from lingprobe.probing.material import Material
from lingprobe.probing.plan import Plan
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task
from lingprobe.solvers.curvature import sample_size
from lingprobe.solvers.features import Features
from lingprobe.solvers.structural import RANK, quickest_dtype
from lingprobe_kernels import HOST, fitting_device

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


def overhead_of(
    model: LanguageModel, material: Material, plan: Plan, tasks: Sequence[Task | TreeTask], together: int
) -> Overhead:
    """`together` is how many layers, or layers of heads, are fitted at once."""
    anatomy = model.anatomy
    grids = [(together, anatomy.width)] + [(together * anatomy.heads, anatomy.head_width)] * plan.heads
    fitting = max(_fitting(model, plan, task, cells, width) for task in tasks for cells, width in grids)
    if "random-projection" in plan.controls:
        projected = together * len(material.text.sources) * anatomy.head_width * max(model.network.dtype.itemsize, 4)
        narrow = max(_fitting(model, plan, task, together, anatomy.head_width) for task in tasks)
        fitting = max(fitting, projected + max(2 * projected, narrow))
    held = _text(material.text) + sum(map(_labels, tasks)) + _results(model, material, plan, tasks)
    held += _PER_SHAPE * min(_product_shapes(model, material.text, plan, tasks, len(grids)), most_shapes_kept())
    return Overhead(held, fitting, _interventions(model, material, plan, tasks))


def _text(text: EncodedText) -> int:
    tokens = sum(len(window.token_ids) for window in text.windows)
    characters = sum(len(source.word.form) for source in text.sources)
    objects = _PER_WINDOW * len(text.windows) + _PER_ROW * len(text.sources)
    return objects + _PER_TOKEN * tokens + _PER_CHARACTER * characters


def _labels(task: Task | TreeTask) -> int:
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


def _results(model: LanguageModel, material: Material, plan: Plan, tasks: Sequence[Task | TreeTask]) -> int:
    """The resamples, and each cell's probes and draws. Joining the grids' results makes a second copy."""
    anatomy, layers, sources = model.anatomy, len(plan.layers_of(model.anatomy)), material.text.sources
    heads = (layers - 1) * anatomy.heads * (plan.heads or plan.sweep)
    counts = (sources[-1].sentence - sources[material.training_rows].sentence + 1) * (1 + plan.resamples)
    metrics = sum(4 if isinstance(task, TreeTask) else 2 for task in tasks)
    conditions = 2 + len(plan.controls) + 2 * bool(plan.ablated) + plan.sweep
    draws = (layers + heads) * (metrics * conditions + 6) * (8 * plan.resamples + _PER_SCORE)
    probes = 3 * 4 * sum(map(_outputs, tasks)) * (layers * anatomy.width + heads * anatomy.head_width)
    return counts + draws + probes


def _fitting(model: LanguageModel, plan: Plan, task: Task | TreeTask, cells: int, width: int) -> int:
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
    return max(_PER_FITTED_ROW * rows + group * (rows * per_row + matrices), _scoring(task, cells, width))


def _scoring(task: Task | TreeTask, cells: int, width: int) -> int:
    forest = task.test + task.held if isinstance(task, TreeTask) else []
    # Sentences of one length are projected together.
    words = max((parses.scored.numel() for parses in forest), default=0)
    return task.sizes[1] * (_PER_SCORED_ROW + _PER_SCORED_CELL_ROW * cells) + words * cells * 8 * (width + 4 * RANK)


def _interventions(model: LanguageModel, material: Material, plan: Plan, tasks: Sequence[Task | TreeTask]) -> int:
    """The least that they need. A GPU can read as little as one window at a time."""
    if not (plan.ablated or plan.sweep or plan.patched):
        return 0
    text, layers = material.text, plan.layers_of(model.anatomy)
    tested, row_bytes = len(text.sources) - material.training_rows, model.anatomy.width * model.network.dtype.itemsize
    tokens, held = variant_batch(model, text.windows, max(layers[-1], 1), model.loss, room=0)
    batch = held * max(tokens, *(len(window.token_ids) for window in text.windows))
    sweep = tested * row_bytes + max(_scoring(task, 1, model.anatomy.width) for task in tasks)
    patch = min(MOST_PATCHED_WORDS, tested) * (3 * len(layers) + 4) * row_bytes
    return _PER_ROW * tested + batch + max(sweep * plan.sweep, patch * bool(plan.patched))
