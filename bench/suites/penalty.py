"""Does `l2="auto"` score as well as a search that fits every penalty to convergence? Nothing is timed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from bench import ewt
from bench.contest import fit_ours
from bench.problems import PATH
from bench.rows import OURS, Cases, Row

_CELLS = {"heads": slice(5, None, 7), "layers": slice(4, None, 8)}


def cases(device: torch.device) -> Cases:
    return {f"{task}, {grid}": partial(compare, task, grid, device) for task in ("pos", "depth") for grid in _CELLS}


def compare(task: str, grid: str, device: torch.device) -> Iterator[Row]:
    whole = ewt.problem(task, grid, "auto", device).only(_CELLS[grid])
    (kept, held), path, case = whole.validation_split(), PATH[:11].tolist(), f"{task}, {whole.cells} {grid}"
    inner = replace(whole, train=whole.train[kept], targets=whole.targets[kept], groups=whole.groups[kept])
    inner = replace(inner, test=whole.train[held], truth=whole.targets[held])
    best = torch.stack([fit_ours(replace(inner, l2=l2))[1] for l2 in path]).argmax(0).tolist()
    searched = [fit_ours(replace(cell, l2=path[own]))[1] for cell, own in zip(whole.one_by_one(), best, strict=True)]
    yield Row(case, OURS, score=float(fit_ours(whole)[1].mean()))
    yield Row(case, "the best of 11 penalties", score=float(torch.cat(searched).mean()))
