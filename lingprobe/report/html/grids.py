"""Layers down and heads across, in colour."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy
from matplotlib import colormaps
from matplotlib.colors import Normalize, to_hex
from pandas import DataFrame, isna

from lingprobe.probing.ablation import SWEEP
from lingprobe.report.colours import is_dark, red_for_harm
from lingprobe.report.layout import estimate, metric_name, number
from lingprobe.report.table import best_heads, change_reach, head_rows, unsure_changes

_MOST_COLUMNS_WITH_NUMBERS, _MOST_LAYERS_WITH_NUMBERS = 12, 24
_BEST_MARKED = 5


class Tile(NamedTuple):
    text: str
    tip: str
    colour: str
    dark: bool
    unsure: bool
    best: bool = False


class Grid(NamedTuple):
    metric: str
    heads: list[int]
    tiles: dict[int, dict[int, Tile]]  # by layer and head
    scale: list[str]  # colours from the low end to the high
    ends: tuple[str, str]

    @property
    def dense(self) -> bool:
        """Too many tiles to hold their numbers."""
        return len(self.heads) > _MOST_COLUMNS_WITH_NUMBERS or len(self.tiles) > _MOST_LAYERS_WITH_NUMBERS


def score_grid(rows: DataFrame) -> Grid | None:
    """`rows` are those of one task's main metric. The colours span the heads' scores."""
    if (heads := head_rows(rows)).empty:
        return None
    metric, limits = rows["metric"].iloc[0], (heads["value"].min(), heads["value"].max())
    paint = _painter("viridis", *limits)
    best = set(best_heads(rows).head(_BEST_MARKED)[["layer", "head"]].itertuples(index=False, name=None))

    def tile(row: dict[str, Any]) -> Tile:
        fails = not isna(row["beats_baseline"]) and not row["beats_baseline"]
        tip = [estimate(row), f"held out {number(row['validation'], metric)}"]
        tip += ["not above chance"] * fails + ["did not converge"] * (not row["converged"])
        is_best = (row["layer"], row["head"]) in best
        return Tile(number(row["value"], metric), "\n".join(tip), *paint(row["value"]), fails, is_best)

    return _grid(heads, tile, paint, limits, "")


def sweep_grid(rows: DataFrame) -> Grid | None:
    if (heads := head_rows(rows, SWEEP)).empty:
        return None
    metric, reach, unsure = rows["metric"].iloc[0], change_reach(rows), unsure_changes(rows)
    paint = _painter(red_for_harm(metric), -reach, reach)

    def tile(row: dict[str, Any]) -> Tile:
        text, tip = number(row["change"], metric, "+"), f"{estimate(row, 'change')}\nto {estimate(row)}"
        return Tile(text, tip, *paint(row["change"]), unsure.at[row["layer"], row["head"]])

    return _grid(heads, tile, paint, (-reach, reach), "+")


_Painter = Callable[[float], tuple[str, bool]]


def _painter(colour_map: str, low: float, high: float) -> _Painter:
    colours, place = colormaps[colour_map].with_extremes(bad="white"), Normalize(low, high)
    return lambda value: (to_hex(colour := colours(place(value))), is_dark(colour))


def _grid(
    heads: DataFrame, tile: Callable[[dict[str, Any]], Tile], paint: _Painter, limits: Iterable[float], sign: str
) -> Grid:
    metric, (low, high) = heads["metric"].iloc[0], limits
    tiles: defaultdict[int, dict[int, Tile]] = defaultdict(dict)
    for row in heads.to_dict("records"):
        tiles[row["layer"]][row["head"]] = tile(row)
    scale = [paint(value)[0] for value in numpy.linspace(low, high, 9)]
    ends = number(low, metric, sign), number(high, metric, sign)
    return Grid(metric_name(metric), sorted(map(int, heads["head"].unique())), dict(tiles), scale, ends)
