"""What every part of a study does: read the text with a model, then fit and score each task on each grid."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lingprobe.activations.archive import Archive
from lingprobe.errors import InputError
from lingprobe.models.capture import Site, sites_of
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.transfers import download_together
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.grids import Fit, Grid, grids_of, in_order
from lingprobe.probing.material import Material
from lingprobe.probing.overhead import overhead_of
from lingprobe.probing.plan import Plan
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task
from lingprobe.progress import Stages
from lingprobe.solvers.settings import Settings
from lingprobe_kernels import HOST

Finding = TypeVar("Finding")


class Reading(NamedTuple):
    """One pass of a model over the whole text."""

    title: str  # for the progress bars
    model: LanguageModel
    layers: Sequence[int]
    wanted: Callable[[Cell], bool] = lambda cell: True
    edit: Callable[[], AbstractContextManager[object]] = nullcontext
    edit_key: object = None  # all that tells this edit from another


class _NoRoom(InputError):
    """A GPU ran out of memory in work that cannot be made any smaller."""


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
    notes: list[str] = field(default_factory=list)  # on what was done about a lack of memory

    def __post_init__(self) -> None:
        self.archive.overhead = overhead_of(self.model, self.material, self.plan, self.tasks, self.archive.together)

    def sites(self, layers: Sequence[int]) -> list[Site]:
        return sites_of(self.model.anatomy, layers, self.plan.heads)

    def survey(self, reading: Reading, examine: Callable[[Any, Grid], Finding]) -> list[list[Finding]]:
        """For each task, what was found on every rank's grids. All tasks see a grid before the next is fetched."""
        archive, anatomy, sites = self.archive, self.model.anatomy, self.sites(reading.layers)
        found: list[list[Finding]] = [[] for _ in self.tasks]
        finished: list[set[Cell]] = [set() for _ in self.tasks]
        on_host: list[Site] = []

        def examine_unfinished(task: Task | TreeTask, grid: Grid, own: list[Finding], done: set[Cell]) -> None:
            new = len(set(grid.cells) - done)
            for run in grid.runs(lambda cell: reading.wanted(cell) and cell not in done):
                own.append(examine(task, run))
                done.update(run.cells)
            done.update(grid.cells)
            advance(new * grid.values.shape[2])

        def use(group: list[Site], values: Tensor) -> None:
            on_host.extend(group if values.device != archive.device else ())
            for grid in grids_of(group, values, anatomy, self.plan.heads):
                for task, own, done in zip(self.tasks, found, finished, strict=True):
                    examine_unfinished(task, grid, own, done)

        try:
            with archive.shelf(reading.model, sites, reading.edit_key) as shelf:
                with (
                    self.progress(f"reading {reading.title}", sum(map(len, archive.chunks))) as advance,
                    reading.edit(),
                ):
                    archive.read(reading.model, shelf, sites, advance)
                with self.progress(f"probing {reading.title}", self._features(sites) * len(self.tasks)) as advance:
                    archive.serve(shelf, sites, use)
        except torch.OutOfMemoryError as error:
            raise _NoRoom(
                f"{archive.device} has too little free memory to run the model on one sentence; "
                "use a 16-bit dtype, a device map or the CPU"
            ) from error
        by_rank, fitted_on_host = zip(*archive.team.gather((found, on_host)), strict=True)
        self._note_moves(reading, [site for own in fitted_on_host for site in own])
        return [[finding for own in by_task for finding in own] for by_task in zip(*by_rank, strict=True)]

    def unless_out_of_memory(self, stage: str, scores: Iterator[Score]) -> Iterator[Score]:
        """A later stage that a GPU has no room for at all is cut short, so that the finished ones are reported."""
        try:
            yield from scores
        except (torch.OutOfMemoryError, _NoRoom):
            if self.archive.team.size > 1:  # the other ranks would wait for this one
                raise
            self.note(f"{stage} was not finished: {self.archive.device} had no room to run the model on one sentence")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def settings_for(self, values: Tensor) -> Settings:
        """What had to leave the GPU cannot take the GPU's back end along."""
        has_left = values.device != self.archive.device and self.plan.settings.backend == "triton"
        return replace(self.plan.settings, backend="auto") if has_left else self.plan.settings

    def outcomes(self, reading: Reading) -> list[Outcome]:
        """Each task's, from new probes."""
        return list(map(in_order, self.survey(reading, lambda task, grid: self.probe(task, grid).outcome)))

    def probe(self, task: Any, grid: Grid, like: Fit | None = None) -> Fit:
        """With `like`, each cell takes the penalty that it has there."""
        (values, cells), split, settings = grid, self.material.training_rows, self.settings_for(grid.values)
        penalties = () if like is None else (like.probes.l2.to(values.device),)
        self.archive.trim_heap()
        fitted = task.fit(values[:split], replace(settings, validate=like is None), *penalties)
        self.archive.trim_heap()
        if isinstance(task, Task):
            predicted = task.predict(fitted, values[split:], settings.backend)
            predicted, *parts = download_together([predicted, *vars(fitted).values()])
            probes, draws = type(fitted)(*parts), task.measure(predicted, self.bootstrap)
        else:
            probes, draws = fitted.to(HOST), task.evaluate(fitted, values[split:], self.bootstrap, settings.backend)
        facts = {name: getattr(probes, name) for name in ("l2", "converged", "validation")}
        return Fit(probes, Outcome(cells, draws, facts))

    def random(self) -> torch.Generator:
        """A fresh one each time, so that no part of a study depends on which others ran."""
        return torch.Generator().manual_seed(int(self.plan.settings.seed))

    def _features(self, sites: Sequence[Site]) -> int:
        """Of this rank's cells. A wide cell is that much more work, so the progress bar counts these."""
        anatomy, own = self.model.anatomy, self.archive.own(sites)
        sliced = sum(self.plan.heads and anatomy.heads_are_slices and site.layer > 0 for site in own)
        return sum(site.width(anatomy) for site in own) + sliced * anatomy.width

    def _note_moves(self, reading: Reading, fitted_on_host: list[Site]) -> None:
        device = self.archive.device
        if reading.model.network.device != self.model.network.device:
            self.note(f"The untrained model ran on the CPU, since {device} had no room for a second model")
        if layers := ", ".join(map(str, sorted({site.layer for site in fitted_on_host}))):
            self.note(f"{device} ran out of memory, so some probes were fitted on the CPU, at layers: {layers}")
