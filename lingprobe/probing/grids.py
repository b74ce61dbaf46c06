"""Cells with their activations, and the probes fitted to them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.models.anatomy import Anatomy
from lingprobe.models.capture import Site
from lingprobe.probing.scores import Cell, Outcome
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task
from lingprobe_kernels import HOST


class Grid(NamedTuple):
    """Whole layers, or heads."""

    values: Tensor  # [rows, cells, width]
    cells: list[Cell]

    @property
    def of_layers(self) -> bool:
        return self.cells[0].head is None

    def runs(self, wanted: Callable[[Cell], bool]) -> Iterator["Grid"]:
        """Each stretch of wanted cells, as a view."""
        start = 0
        for keep, run in groupby(self.cells, wanted):
            cells = list(run)
            if keep:
                yield Grid(self.values[:, start : start + len(cells)], cells)
            start += len(cells)


def grids_of(sites: list[Site], values: Tensor, anatomy: Anatomy, with_heads: bool) -> Iterator[Grid]:
    """`values` is [rows, sites, width], for sites of one kind."""
    if not sites[0].of_heads:
        yield Grid(values, [Cell(site.layer) for site in sites])
    if sites[0].of_heads or (with_heads and anatomy.heads_are_slices):
        heads = [Cell(site.layer, head + 1) for site in sites for head in range(anatomy.heads)]
        yield from Grid(values.view(len(values), -1, anatomy.head_width), heads).runs(lambda cell: cell.layer != 0)


class Fit(NamedTuple):
    """Of one task to one grid. It is on the host."""

    probes: Any  # a ProbeGrid or TreeProbes
    outcome: Outcome


class Fitted(NamedTuple):
    """Of one task to every cell."""

    task: Task | TreeTask
    probes: list[Any]  # for the layers, then for any heads
    outcome: Outcome

    @classmethod
    def of(cls, task: Task | TreeTask, fits: Sequence[Fit]) -> "Fitted":
        probes, outcome = [], in_order([fit.outcome for fit in fits])
        for of_heads in (False, True):
            if own := [fit for fit in fits if _is_head(fit.outcome.cells[0]) == of_heads]:
                cells = [cell for fit in own for cell in fit.outcome.cells]
                order = torch.tensor(sorted(range(len(cells)), key=cells.__getitem__), device=HOST)
                probes.append(type(own[0].probes).join([fit.probes for fit in own]).select(order))
        return cls(task, probes, outcome)

    @property
    def cells(self) -> list[list[Cell]]:
        """Those of each member of `probes`."""
        return [list(kind) for _, kind in groupby(self.outcome.cells, _is_head)]

    def of_layers(self, layers: Sequence[int], device: torch.device) -> Any:
        """The probes of these whole layers, which may repeat."""
        places = torch.tensor([self.outcome.cells.index(Cell(layer)) for layer in layers], device=HOST)
        return self.probes[0].select(places).to(device)


def in_order(parts: Sequence[Outcome]) -> Outcome:
    """As one, with the layers first, however the cells were grouped or shared out."""
    joined = Outcome.join(parts)
    return joined.at(sorted(joined.cells, key=lambda cell: (_is_head(cell), cell)))


def _is_head(cell: Cell) -> bool:
    return cell.head is not None
