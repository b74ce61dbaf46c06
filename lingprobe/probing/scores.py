"""From draws to the lines of the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.probing.bootstrap import ERROR_RATE, interval

if TYPE_CHECKING:
    from pandas import DataFrame


class Cell(NamedTuple):
    layer: int | None = None  # None for a score that uses no activations
    head: int | None = None  # from 1; None for a whole layer


@dataclass(frozen=True)
class Score:
    """One line of results.csv, which docs/formats.md explains."""

    task: str
    condition: str
    layer: int | None
    head: int | None
    metric: str
    value: float
    ci_low: float
    ci_high: float
    l2: float | None = None
    converged: bool | None = None
    gain: float | None = None
    gain_ci_low: float | None = None
    gain_ci_high: float | None = None
    change: float | None = None
    change_ci_low: float | None = None
    change_ci_high: float | None = None
    validation: float | None = None
    p_value: float | None = None
    beats_baseline: bool | None = None


@dataclass(frozen=True)
class Outcome:
    """What some cells score on one task under one condition."""

    cells: list[Cell]
    draws: dict[str, Tensor]  # for each metric, the main one first: [1 + resamples, cells]
    facts: dict[str, Tensor] = field(default_factory=dict)  # l2, converged, validation: each [cells]

    @classmethod
    def join(cls, parts: Sequence["Outcome"]) -> "Outcome":
        draws = {metric: torch.cat([part.draws[metric] for part in parts], dim=1) for metric in parts[0].draws}
        facts = {name: torch.cat([part.facts[name] for part in parts]) for name in parts[0].facts}
        return cls([cell for part in parts for cell in part.cells], draws, facts)

    def at(self, cells: Sequence[Cell]) -> "Outcome":
        """Of a cell that is here twice, the later counts."""
        places = {cell: place for place, cell in enumerate(self.cells)}
        chosen = [places[cell] for cell in cells]
        draws = {metric: values[:, chosen] for metric, values in self.draws.items()}
        return Outcome(list(cells), draws, {name: values[chosen] for name, values in self.facts.items()})

    def scores(
        self,
        task: str,
        condition: str,
        reference: "Outcome | None" = None,
        test: Callable[[Tensor], Tensor] | None = None,
    ) -> Iterator[Score]:
        """`change` is measured from `reference`, cell by cell. `test` turns the main metric's draws into p-values."""
        everything = list(range(len(self.cells)))
        layers = [place for place in everything if self.cells[place].head is None]
        for number, (metric, draws) in enumerate(self.draws.items()):
            lines: list[dict[str, Any]] = [{} for _ in everything]
            _fill(lines, everything, _estimates(draws, "value", "ci"))
            _fill(lines, everything, {name: v for name, v in self.facts.items() if name != "validation" or not number})
            if Cell(0) in self.cells:
                gains = draws[:, layers] - draws[:, self.cells.index(Cell(0)), None]
                _fill(lines, layers, _estimates(gains, "gain", "gain_ci"))
            if reference is not None:
                _fill(lines, everything, _estimates(draws - reference.draws[metric], "change", "change_ci"))
            if test is not None and not number and len(draws) > 1:
                for family in filter(None, (layers, sorted(set(everything) - set(layers)))):
                    p_values = test(draws[:, family])
                    _fill(lines, family, {"p_value": p_values, "beats_baseline": p_values <= ERROR_RATE})
            for cell, line in zip(self.cells, lines, strict=True):
                yield Score(task, condition, cell.layer, cell.head, metric, **line)


def ranked_heads(rows: "DataFrame") -> "DataFrame":
    """The heads among the lines of one task's main metric, the best on held-out training rows first.

    So their test scores carry no winner's luck.
    """
    heads = rows[(rows["condition"] == "probe") & rows["head"].notna()]
    return heads.sort_values("validation", ascending=False, kind="stable")


def _estimates(draws: Tensor, name: str, bounds: str) -> dict[str, Tensor]:
    low, high = interval(draws)
    return {name: draws[0], f"{bounds}_low": low, f"{bounds}_high": high}


def _fill(lines: list[dict[str, Any]], places: list[int], columns: dict[str, Tensor]) -> None:
    for name, values in columns.items():
        for place, value in zip(places, values.tolist(), strict=True):
            lines[place][name] = value
