"""`probe`: the main job in one call."""

from collections.abc import Sequence
from pathlib import Path

import torch

from lingprobe import defaults
from lingprobe.backend import operations_for
from lingprobe.corpus.alignment import POOLS
from lingprobe.errors import require_choice
from lingprobe.files import require_writable
from lingprobe.models.language_model import ModelSource, device_for, open_model
from lingprobe.probing.splits import read_splits
from lingprobe.probing.study import Plan, run_study
from lingprobe.probing.tasks import TaskOptions, task_names
from lingprobe.progress import hidden_progress, shown_progress
from lingprobe.report.report import Report
from lingprobe.solvers.settings import Settings


def probe(
    model: ModelSource = defaults.MODEL,
    data: str | Path | None = None,
    test: str | Path | None = None,
    tasks: str | Sequence[str] = defaults.TASKS,
    *,
    layers: Sequence[int] | None = None,
    heads: bool = True,
    l2: float | str = "auto",
    pool: str = defaults.POOL,
    ambig_min: float = defaults.AMBIG_MIN,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str = "auto",
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Probe the layers and heads of `model`: a hub name, a folder, or a (model, tokenizer) pair.

    `data` and `test` are CoNLL-U files. Without `test`, a quarter of `data` is held out; without `data`,
    the built-in, model-labelled sample is used. With `out`, the report is also saved to that folder.
    """
    # Whatever can be refused is refused before the model loads.
    require_choice("pool", pool, POOLS)
    plan = Plan(task_names(tasks), TaskOptions(ambig_min), layers, heads, pool, Settings(l2, backend, seed))
    operations_for(backend, device_for(model, device))
    train_sentences, test_sentences = read_splits(data, test, seed)
    if out is not None:
        require_writable(Path(out))
    opened = open_model(model, device, dtype)
    findings = run_study(opened, train_sentences, test_sentences, plan, shown_progress if progress else hidden_progress)
    corpus = "the built-in sample (model-labelled)" if data is None else Path(data).name
    report = Report(opened.name, corpus, findings)
    if out is not None:
        report.save(out)
    return report
