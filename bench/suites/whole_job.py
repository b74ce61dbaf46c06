"""`lingprobe probe` from start to end, against plain transformers followed by ling_probe.py's loop."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas
import torch

from bench import ewt
from bench.contest import ORIGINAL
from bench.peers.original import original_loop
from bench.problems import L2
from bench.rows import OURS, Cases, Row
from bench.timing import shares, timed, timed_python
from lingprobe import defaults
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model

_WHOLE, _READING = "the whole job", "reading the text"
# Its work is the same for every cell.
_TIMED_CELLS = {"layers": slice(6, 7), "heads": slice(9, None, 17)}


def cases(device: torch.device) -> Cases:
    return {_WHOLE: partial(whole_job, device), _READING: partial(reading, device)}


def whole_job(device: torch.device) -> Iterator[Row]:
    """The peer's time leaves out imports, loading and tokenizing. The score is the mean over the timed cells."""
    command = "-m", "lingprobe", "probe", "--data", ewt.treebank("dev"), "--test", ewt.treebank("test")
    with tempfile.TemporaryDirectory() as folder:
        timed_python("-m", "lingprobe", "probe", "--layers", "0", "--out", Path(folder, "warm"))  # fills the caches
        ours = timed_python(*command, "--out", Path(folder, "job"))
        table = pandas.read_csv(Path(folder, "job/results.csv"))
    table = table[(table["condition"] == "probe") & table["metric"].isin(["accuracy", "r2"])]
    loop, own_scores, their_scores = 0.0, [], []
    for task in defaults.TASKS:
        for grid, cells in _TIMED_CELLS.items():
            problem = ewt.problem(task, grid, L2, device).only(cells)
            seconds, _, fit = timed(partial(original_loop, problem), device)
            loop += seconds * ewt.GRIDS[grid] / problem.cells
            own = table[(table["task"] == task) & (table["head"].isna() == (grid == "layers"))]
            own_scores += own.sort_values(["layer", "head"])["value"][cells].tolist()
            their_scores += fit.scores.tolist()
    score, theirs = (sum(scores) / len(scores) for scores in (own_scores, their_scores))
    yield Row(_WHOLE, OURS, ours.seconds, megabytes=ours.megabytes, score=score)
    part = f"the loop on {len(own_scores) // len(defaults.TASKS)} of {sum(ewt.GRIDS.values())} cells"
    yield Row(_WHOLE, f"transformers, then {ORIGINAL}", ewt.extraction(device).seconds + loop, part, score=theirs)


def reading(device: torch.device) -> Iterator[Row]:
    """The error is the largest in any head's output. The arithmetic counts every token, shared or not."""
    model, text, plain = open_model(defaults.MODEL, device, "fp32"), ewt.dataset().text, ewt.extraction(device)
    read = partial(capture, model.network, model.spec, text, range(ewt.GRIDS["layers"]))
    seconds, megabytes, found = timed(read, device)
    error = float(found.heads.flatten(1, 2).sub_(plain.result[1]).abs_().max())
    weights = 12 * model.spec.width**2 * len(model.spec.blocks)
    arithmetic, _ = shares(device, seconds, 2 * weights * sum(len(own.token_ids) for own in text.windows), 0)
    yield Row(_READING, OURS, seconds, megabytes=megabytes, error=error, arithmetic=arithmetic)
    yield Row(_READING, "transformers", plain.seconds, megabytes=plain.megabytes)
