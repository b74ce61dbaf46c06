"""What every part of a study does: read the text with a model, then fit and score a task on grids of cells."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.models.capture import capture
from lingprobe.models.language_model import LanguageModel
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.material import Material
from lingprobe.probing.plan import Plan
from lingprobe.probing.scores import Cell, Outcome
from lingprobe.probing.structure import TreeTask
from lingprobe.probing.tasks import Task
from lingprobe.solvers.settings import Settings

# Opens a stage of the work, given its name and size, and yields a function to call with each advance.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


class Grid(NamedTuple):
    """Cells of one width."""

    values: Tensor  # [rows, cells, width]
    cells: list[Cell]

    def only(self, wanted: Callable[[Cell], bool]) -> "Grid":
        """Neighbouring cells stay a view."""
        places = [place for place, cell in enumerate(self.cells) if wanted(cell)]
        together = places and places[-1] - places[0] + 1 == len(places)
        values = self.values[:, places[0] : places[-1] + 1] if together else self.values[:, places]
        return Grid(values, [self.cells[place] for place in places])


class Fitted(NamedTuple):
    task: Task | TreeTask
    probes: list[Any]  # for each grid, a ProbeGrid or TreeProbes
    outcome: Outcome


@dataclass(frozen=True)
class Workbench:
    model: LanguageModel
    material: Material
    plan: Plan
    layers: list[int]
    bootstrap: Bootstrap
    progress: Progress

    def read(self, stage: str, model: LanguageModel, layers: Sequence[int]) -> list[Grid]:
        """The layers, then their heads if those are probed."""
        text, training_rows = self.material.text, self.material.training_rows
        with self.progress(stage, len(text.sources)) as advance:
            found = capture(model.network, model.anatomy, text, layers, self.plan.heads, training_rows, advance=advance)
        heads = [Cell(layer, head + 1) for layer in found.head_layer_numbers for head in range(model.anatomy.heads)]
        grids = Grid(found.layers, [Cell(layer) for layer in layers]), Grid(found.heads.flatten(1, 2), heads)
        return [grid for grid in grids if grid.cells]

    def probe(self, stage: str, task: Any, grids: Sequence[Grid], like: Fitted | None = None) -> Fitted:
        """With `like`, each cell takes the penalty that it has there."""
        probes, outcomes, split = [], [], self.material.training_rows
        with self.fitting(stage, grids) as settings:
            for number, (values, cells) in enumerate(grids):
                penalties = () if like is None else (like.probes[number].l2,)
                fitted = task.fit(values[:split], replace(settings[number], validate=like is None), *penalties)
                facts = {name: getattr(fitted, name).cpu() for name in ("l2", "converged", "validation")}
                outcomes.append(Outcome(cells, task.evaluate(fitted, values[split:], self.bootstrap), facts))
                probes.append(fitted)
        return Fitted(task, probes, Outcome.join(outcomes))

    @contextmanager
    def fitting(self, stage: str, grids: Sequence[Grid], fits: int = 1) -> Iterator[list[Settings]]:
        """Settings for each grid that report to one bar. A wide cell is that much more work, so it counts features."""

        def settings(width: int) -> Settings:
            return replace(self.plan.settings, advance=lambda cells: advance(cells * width))

        with self.progress(stage, fits * sum(grid.values[0].numel() for grid in grids)) as advance:
            yield [settings(grid.values.shape[2]) for grid in grids]

    def random(self) -> torch.Generator:
        """A fresh one each time, so that no part of a study depends on which others ran."""
        return torch.Generator().manual_seed(int(self.plan.settings.seed))

    def layer_probes(self, fitted: Fitted, layers: Sequence[int]) -> Any:
        """The probes of these whole layers, which may repeat."""
        places = torch.tensor([self.layers.index(layer) for layer in layers], device=self.model.network.device)
        return fitted.probes[0].select(places)
