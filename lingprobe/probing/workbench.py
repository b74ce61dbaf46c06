"""What every part of a study does: read the text with a model, then fit and score each task on each grid."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch

from lingprobe.activations.archive import Archive
from lingprobe.activations.extraction import extract
from lingprobe.models.capture import Site, sites_of
from lingprobe.models.language_model import LanguageModel
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.grids import Fit, Grid, grids_of, in_order
from lingprobe.probing.material import Material
from lingprobe.probing.plan import Plan
from lingprobe.probing.scores import Cell, Outcome
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task
from lingprobe.progress import Stages

Finding = TypeVar("Finding")


class Reading(NamedTuple):
    """One pass of a model over the whole text."""

    title: str  # for the progress bars
    model: LanguageModel
    layers: Sequence[int]
    wanted: Callable[[Cell], bool] = lambda cell: True
    edit: Callable[[], AbstractContextManager[object]] = nullcontext
    edit_key: object = None  # all that tells this edit from another


@dataclass(frozen=True)
class Workbench:
    model: LanguageModel
    material: Material
    plan: Plan
    layers: list[int]
    tasks: list[Task | TreeTask]
    bootstrap: Bootstrap
    archive: Archive
    progress: Stages

    def sites(self, layers: Sequence[int]) -> list[Site]:
        return sites_of(self.model.anatomy, layers, self.plan.heads)

    def survey(self, reading: Reading, examine: Callable[[Any, Grid], Finding]) -> list[list[Finding]]:
        """For each task, what was found on every rank's grids. All tasks see a grid before the next is fetched."""
        found: list[list[Finding]] = [[] for _ in self.tasks]
        with closing(self._grids(reading)) as grids:
            for grid, advance in grids:
                for task, own in zip(self.tasks, found, strict=True):
                    own += [examine(task, run) for run in grid.runs(reading.wanted)]
                    advance(grid.values[0].numel())
        by_task = zip(*self.archive.team.gather(found), strict=True)
        return [[finding for own in by_rank for finding in own] for by_rank in by_task]

    def outcomes(self, reading: Reading) -> list[Outcome]:
        """Each task's, from new probes."""
        return list(map(in_order, self.survey(reading, lambda task, grid: self.probe(task, grid).outcome)))

    def probe(self, task: Any, grid: Grid, like: Fit | None = None) -> Fit:
        """With `like`, each cell takes the penalty that it has there."""
        (values, cells), split = grid, self.material.training_rows
        penalties = () if like is None else (like.probes.l2.to(values.device),)
        fitted = task.fit(values[:split], replace(self.plan.settings, validate=like is None), *penalties)
        draws = task.evaluate(fitted, values[split:], self.bootstrap, self.plan.settings.backend)
        probes = fitted.to(torch.device("cpu"))
        facts = {name: getattr(probes, name) for name in ("l2", "converged", "validation")}
        return Fit(probes, Outcome(cells, draws, facts))

    def random(self) -> torch.Generator:
        """A fresh one each time, so that no part of a study depends on which others ran."""
        return torch.Generator().manual_seed(int(self.plan.settings.seed))

    def _grids(self, reading: Reading) -> Generator[tuple[Grid, Callable[[int], None]], None, None]:
        archive, anatomy, sites = self.archive, self.model.anatomy, self.sites(reading.layers)
        own = archive.own(sites)
        # A wide cell is that much more work, so the bar counts features.
        sliced = sum(self.plan.heads and anatomy.heads_are_slices and site.layer > 0 for site in own)
        features = sum(site.width(anatomy) for site in own) + sliced * anatomy.width
        with archive.shelf(reading.model, sites, reading.edit_key) as shelf:
            with self.progress(f"reading {reading.title}", sum(map(len, archive.chunks))) as advance, reading.edit():
                extract(reading.model, archive.chunks, own, shelf, archive.team, advance)
            with self.progress(f"probing {reading.title}", features * len(self.tasks)) as advance:
                for group, values in archive.groups(shelf, sites):
                    yield from ((grid, advance) for grid in grids_of(group, values, anatomy, self.plan.heads))
