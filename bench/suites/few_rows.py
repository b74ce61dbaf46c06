"""The commonest job: few classes, few rows and wide layers, at a fixed penalty and at a cross-validated one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec

import pandas
import torch

from bench.contest import Peer, contest
from bench.peers import libraries, softmax
from bench.problems import L2, Problem, Shape, synthetic
from bench.rows import Cases, Row
from bench.timing import shared_folder
from lingprobe import defaults, extract

_TOLERANCES = 3e-4, 1e-4, 3e-5, 1e-5, 1e-6
_NEWTON_STEPS = 6, 8, 12, 20
_SENTIMENTS = {"very_negative": 0, "negative": 0, "neutral": 1, "positive": 2, "very_positive": 2}
_SHAPES = [
    Shape(300, 12, 768, 2),
    Shape(450, 16, 2560, 2),
    Shape(1500, 12, 2048, 3),
    Shape(5000, 12, 768, 2),
    Shape(300, 32, 8192, 2),
    Shape(3000, 2, 4096, 2),
]
_MAX_SEARCHED_NUMBERS = 1_500_000  # in a cell. The peers would cross-validate a larger one for minutes
_MAX_PROBEKIT_NUMBERS = 4_000_000  # likewise


def cases(device: torch.device) -> Cases:
    makers: dict[str, Callable[[], Problem]] = {
        "cities, 480 × 12 × 768, 2 classes": partial(_of_gpt2, "cities", "residual", device),
        "cities, 480 × 12 × 3,072, 2 classes": partial(_of_gpt2, "cities", "mlp", device),
        "SST, 300 × 12 × 3,072, 3 classes": partial(_of_gpt2, "SST", "mlp", device),
    }
    makers |= {str(shape): partial(synthetic, shape, device) for shape in _SHAPES}
    return {name: partial(race, name, make) for name, make in makers.items()}


def race(name: str, make: Callable[[], Problem], budget: float = 0.4) -> Iterator[Row]:
    problem = make()
    yield from contest(name, problem, peers_for(problem), budget)
    if problem.train[:, 0].numel() <= _MAX_SEARCHED_NUMBERS:
        problem = replace(problem, l2="auto")
        yield from contest(f"{name}, auto", problem, peers_for(problem), budget)


def peers_for(problem: Problem) -> dict[str, Peer]:
    """At a fixed penalty, each library gets the loosest of its settings that reaches lingprobe's objective."""
    peers = {}
    if problem.l2 == "auto":
        peers = {"scikit-learn": Peer(libraries.scikit_learn)} if problem.train.is_cpu else {}
        return peers | {"Newton-CG": Peer(softmax.cross_validated_newton_cg, batched=not problem.train.is_cpu)}
    for name, solver in {"scikit-learn": "lbfgs", "scikit-learn's newton-cg": "newton-cg"}.items():
        first, *tighter = (partial(libraries.scikit_learn, solver=solver, tolerance=own) for own in _TOLERANCES)
        peers |= {name: Peer(first, tighter=tighter)} if problem.train.is_cpu else {}
    if problem.classes == 2 and problem.train[:, 0].numel() <= _MAX_PROBEKIT_NUMBERS and find_spec("probekit"):
        first, *tighter = (partial(libraries.probekit, steps=own) for own in _NEWTON_STEPS)
        peers["probekit"] = Peer(first, batched=not problem.train.is_cpu, tighter=tighter)
    if problem.train.is_cpu:
        peers["Newton-CG, cell by cell"] = Peer(partial(softmax.newton_cg, batched=False))
    return peers | {"Newton-CG": Peer(softmax.newton_cg, batched=True)}


def _of_gpt2(name: str, site: str, device: torch.device) -> Problem:
    """The last fifth of the rows is the test."""
    table = _table(name)
    found = extract(
        defaults.MODEL, table[["text"]], layers=range(1, 13), heads=False, pool="last", site=site, device=device
    )
    values = torch.as_tensor(found.layers, device=device)
    labels, groups = (torch.tensor(table[column].to_numpy(), device=device) for column in ("label", "group"))
    end = len(table) * 4 // 5
    return Problem(values[:end], labels[:end], groups[:end], values[end:], labels[end:], L2)


@cache
def _table(name: str) -> pandas.DataFrame:
    if name == "cities":
        table = pandas.read_csv(shared_folder() / "data/truth/cities.csv")[:600]
        return table.assign(text=table["statement"], group=table["city"].factorize()[0])
    table = pandas.read_table(shared_folder() / "data/sst/test.tsv", names=["label", "text"], quoting=3)
    table = table.sample(375, random_state=0).reset_index(drop=True)
    return table.assign(label=table["label"].map(_SENTIMENTS), group=table.index)
