"""Made-up grids of shapes that nothing was tuned for: a base, and one change at a time."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.contest import contest, peers_for
from bench.problems import Shape, synthetic
from bench.rows import Cases, Row

_BASE = Shape(rows=8000, cells=100, width=64, classes=17)
_SIZES = [
    _BASE,
    _BASE._replace(rows=500),
    _BASE._replace(rows=200_000, cells=12),
    _BASE._replace(cells=1),
    _BASE._replace(cells=1024),
    _BASE._replace(width=80),
    _BASE._replace(width=128),
    _BASE._replace(width=768, cells=12),
    _BASE._replace(width=4096, cells=1),
    _BASE._replace(rows=500, cells=1),
    _BASE._replace(rows=500, width=4096, cells=12),
    _BASE._replace(l2="auto"),
]
_SHAPES = [
    *_SIZES,
    *(_BASE._replace(classes=classes) for classes in (2, 60)),
    _BASE._replace(classes=500, cells=12),
    *(shape._replace(classes=0) for shape in _SIZES),
    _BASE._replace(width=768, cells=12, classes=0, l2="auto"),
]


def cases(device: torch.device) -> Cases:
    return {str(shape): partial(race, shape, device) for shape in _SHAPES}


def race(shape: Shape, device: torch.device) -> Iterator[Row]:
    problem = synthetic(shape, device)
    return contest(str(shape), problem, peers_for(problem), budget=0.6)
