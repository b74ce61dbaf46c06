"""Probes on real activations: GPT-2's, of EWT."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from bench import ewt
from bench.contest import ORIGINAL, contest, peers_for
from bench.problems import L2
from bench.rows import Cases, Row
from lingprobe import defaults


def cases(device: torch.device) -> Cases:
    settings: list[tuple[str, float | str]] = [("pos", L2), ("depth", L2), *((task, "auto") for task in defaults.TASKS)]
    return {
        (case := f"{task}, {cells} {grid}" + ", auto" * (l2 == "auto")): partial(race, case, task, grid, l2, device)
        for task, l2 in settings
        for grid, cells in ewt.GRIDS.items()
    }


def race(case: str, task: str, grid: str, l2: float | str, device: torch.device) -> Iterator[Row]:
    problem = ewt.problem(task, grid, l2, device)
    if problem.classes and l2 == "auto":  # a search by scikit-learn takes minutes for each cell
        return contest(case, problem, {}, budget=0)
    peers = peers_for(problem)
    if ORIGINAL in peers:
        peers[ORIGINAL] = replace(peers[ORIGINAL], patience=6)
    return contest(case, problem, peers, budget=2.5 if problem.classes else 1)
