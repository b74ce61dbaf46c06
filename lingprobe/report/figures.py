"""A task in pictures: its heatmap, and the curves, grids of heads and trees of report.html."""

import io
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate, cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy
from matplotlib import colormaps
from matplotlib.colors import Normalize, to_hex
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame, isna

from lingprobe.probing.causal import SWEEP
from lingprobe.probing.structure import ExampleTree
from lingprobe.report import MAKER
from lingprobe.report.tables import (
    BELOW_CHANCE,
    baseline_rows,
    best_heads,
    change_reach,
    conditions,
    estimate,
    head_grid,
    head_rows,
    layer_rows,
    metric_name,
    number,
    unsure_changes,
)
from lingprobe.utils.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CELL_INCHES = 0.42
_MAX_CELLS_WITH_NUMBERS = 400

_INSET, _LABEL_HEIGHT, _MAX_LAYER_TICKS = 10, 14, 14
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_CURVE_COLOURS = {
    "random-projection": "#009e73",
    "mean-difference": "#3f9bd0",
    "random-weights": "#b25c8d",
    "control-task": "#b87a00",
    "ablate": "#d55e00",
    "probe": "#0072b2",
}
_TRANSFER_COLOURS = ("#d55e00", "#007a5a", "#8a4fbf", "#b87a00", "#b25c8d", "#3a4450")
_MAX_NAME_LENGTH = 18
_BASELINE_COLOUR = "#66707c"

_MAX_COLUMNS_WITH_NUMBERS, _MAX_LAYERS_WITH_NUMBERS = 12, 24
_BEST_MARKED = 5

_CHARACTER_WIDTH, _GAP, _MAX_WORD_LENGTH = 8.4, 18, 24
_LEVEL_HEIGHT, _TEXT_HEIGHT, _MARGIN = 15, 12, 8


def heatmap_png(rows: DataFrame, model: str) -> bytes:
    """The whole layers, the grid of heads and any sweep's changes. `rows` are those of one task and metric."""
    from matplotlib.figure import Figure

    metric, layers = rows["metric"].iloc[0], layer_rows(rows)[["value"]].rename(columns={"value": "whole\nlayer"})
    changes = head_grid(rows, SWEEP, "change")
    index = layers.index.union(changes.index)
    probed = [panel.reindex(index) for panel in (layers, head_grid(rows)) if not panel.empty]
    panels = probed + ([] if changes.empty else [changes.reindex(index)])
    numbers = max(panel.size for panel in panels) <= _MAX_CELLS_WITH_NUMBERS
    cell, columns = _CELL_INCHES if numbers else _CELL_INCHES / 1.6, [panel.shape[1] for panel in panels]
    size = max(cell * sum(columns) + 1 + len(panels), 5.5), max(0.8 * cell * len(index) + 1.8, 3)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=columns)[0]
    if probed:
        scores = rows.loc[rows["condition"] == "probe", "value"]
        for axis, panel in zip(axes, probed, strict=False):
            _draw_panel(axis, panel, (scores.min(), max(scores.max(), scores.min() + 0.01)), "viridis", ".2f" * numbers)
        figure.colorbar(axes[0].images[0], ax=axes[: len(probed)], label=metric)
    if not changes.empty:
        reach = change_reach(rows)
        _draw_panel(axes[-1], panels[-1], (-reach, reach), red_for_harm(metric), ".3f" * numbers)
        axes[-1].set_title(f"layer {index[-1]} without each head" if probed else "without each head", size=10)
        figure.colorbar(axes[-1].images[0], ax=axes[-1], label=f"change in {metric}", extend="both")
    axes[0].set_ylabel("layer")
    for axis in axes[bool(probed) :]:
        axis.set_xlabel("head")
    baselines = ", ".join(f"{name} {value:z.2f}" for name, value in baseline_rows(rows)["value"].items())
    figure.suptitle(printable(f"{rows['task'].iloc[0]}: {model}") + f"\n{baselines}", parse_math=False, size=11)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120, metadata={"Software": MAKER})
    return picture.getvalue()


def _draw_panel(axis: "Axes", panel: DataFrame, limits: tuple[float, float], colours: str, number_format: str) -> None:
    image = axis.imshow(panel.to_numpy(float), colours, clim=limits, aspect="auto", interpolation="nearest")
    axis.set_xticks(range(panel.shape[1]), map(str, panel.columns), size=9)
    axis.set_yticks(range(len(panel)), map(str, panel.index), size=9)
    axis.tick_params(length=0)
    axis.set_frame_on(False)
    for (layer, column), value in panel.stack().dropna().items() if number_format else ():
        place = panel.columns.get_loc(column), panel.index.get_loc(layer)
        colour = "white" if is_dark(image.cmap(image.norm(value))) else "black"
        text = f"{value:z{number_format if abs(value) <= 1 else '.1f'}}"
        axis.text(*place, text, ha="center", va="center", size=8 if len(text) < 5 else 7, color=colour, in_layout=False)


def red_for_harm(metric: str) -> str:
    """The name of matplotlib's colour map for changes in this metric."""
    return "RdBu_r" if metric == "loss" else "RdBu"


def is_dark(colour: Iterable[float]) -> bool:
    red, green, blue, _ = colour
    return 0.3 * red + 0.6 * green + 0.1 * blue <= 0.45


class Box(NamedTuple):
    """The picture's size, and the edges of the plot within it."""

    width: int = 520
    height: int = 340
    left: int = 42
    right: int = 394
    top: int = 10
    bottom: int = 300


_BOX = Box()


class Point(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    tip: str


class Line(NamedTuple):
    name: str
    colour: str
    points: list[Point]
    is_baseline: bool
    label_y: float = 0


class Curves(NamedTuple):
    """A score against the layer, with its interval, baselines and controls."""

    metric: str
    lines: list[Line]
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    box: Box = _BOX


def layer_curves(rows: DataFrame) -> Curves | None:
    """`rows` are those of one task and metric."""
    metric, rows = rows["metric"].iloc[0], rows[rows["head"].isna() & numpy.isfinite(rows["value"])]
    rows = rows.assign(low=rows["ci_low"].fillna(rows["value"]), high=rows["ci_high"].fillna(rows["value"]))
    if (probed := layer_rows(rows)).empty:
        return None
    kinds = rows["condition"].str.partition(":")[0]
    drawn = rows[kinds.isin([*_CURVE_COLOURS, "transfer"]) | rows["layer"].isna()]
    highest = min(drawn["high"].max() + 1e-3, 1)  # no main metric exceeds 1
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(min(drawn["low"].min(), highest - 0.01), highest)
    layers = list(probed.index)

    def x(layer: int) -> float:
        return float(numpy.interp(layer, [0, max(layers[-1], 1)], [_BOX.left + _INSET, _BOX.right - _INSET]))

    def y(value: float) -> float:
        return float(numpy.interp(value, [ticks[0], ticks[-1]], [_BOX.bottom, _BOX.top]))

    def point(across: float, row: DataFrame, name: str) -> Point:
        tip = f"{name}: {estimate(row)}" + f", {BELOW_CHANCE}" * (row["below_chance"] is True)
        return Point(across, y(row["value"]), y(row["low"]), y(row["high"]), tip)

    lines = [
        Line(name, _BASELINE_COLOUR, [point(float(end), row, name) for end in (_BOX.left, _BOX.right)], True)
        for name, row in baseline_rows(rows).iterrows()
    ]
    others = zip(conditions(rows, "transfer"), cycle(_TRANSFER_COLOURS), strict=False)
    curves = [(condition, condition.replace("transfer:", "on ", 1), colour) for condition, colour in others]
    for kind, colour in _CURVE_COLOURS.items():
        name = "ablated" if kind == "ablate" else kind.replace("-", " ")
        curves += [(condition, name, colour) for condition in rows.loc[kinds == kind, "condition"].unique()]
    for condition, name, colour in curves:
        points = [point(x(k), row, f"{name}, layer {k}") for k, row in layer_rows(rows, condition).iterrows()]
        lines.append(Line(_shortened(name, _MAX_NAME_LENGTH), colour, points, False))
    step = layers[-1] // _MAX_LAYER_TICKS + 1
    x_ticks = [(x(layer), layer) for layer in range(0, layers[-1] + 1, step)]
    y_ticks = [(y(tick), number(tick, metric).rstrip("0").rstrip(".")) for tick in ticks]
    return Curves(metric_name(metric), _with_labels_apart(lines), x_ticks, y_ticks)


def _with_labels_apart(lines: list[Line]) -> list[Line]:
    """Each label stands as near to its line's end as the others allow."""
    ends = numpy.array([line.points[-1].y for line in lines])
    order, room = ends.argsort(kind="stable"), _LABEL_HEIGHT * numpy.arange(len(lines))
    ends[order] = numpy.maximum.accumulate(ends[order] - room).clip(max=_BOX.bottom - room[-1]) + room
    return [line._replace(label_y=float(end)) for line, end in zip(lines, ends, strict=True)]


class Tile(NamedTuple):
    text: str
    tip: str
    colour: str
    dark: bool
    marked: bool  # as unsure in a grid of heads, and as below chance in a matrix
    best: bool = False


class TileGrid(NamedTuple):
    """Layers down and heads across, in colour."""

    metric: str
    heads: list[int]
    tiles: dict[int, dict[int, Tile]]  # by layer and head
    scale: list[str]  # colours from the low end to the high
    ends: tuple[str, str]

    @property
    def dense(self) -> bool:
        """Too many tiles to hold their numbers."""
        return len(self.heads) > _MAX_COLUMNS_WITH_NUMBERS or len(self.tiles) > _MAX_LAYERS_WITH_NUMBERS


def score_grid(rows: DataFrame) -> TileGrid | None:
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

    return _tile_grid(heads, tile, paint, limits, "")


def sweep_grid(rows: DataFrame) -> TileGrid | None:
    if (heads := head_rows(rows, SWEEP)).empty:
        return None
    metric, reach, unsure = rows["metric"].iloc[0], change_reach(rows), unsure_changes(rows)
    paint = _painter(red_for_harm(metric), -reach, reach)

    def tile(row: dict[str, Any]) -> Tile:
        text, tip = number(row["change"], metric, "+"), f"{estimate(row, 'change')}\nto {estimate(row)}"
        return Tile(text, tip, *paint(row["change"]), unsure.at[row["layer"], row["head"]])

    return _tile_grid(heads, tile, paint, (-reach, reach), "+")


_Painter = Callable[[float], tuple[str, bool]]


def _painter(colour_map: str, low: float, high: float) -> _Painter:
    colours, place = colormaps[colour_map].with_extremes(bad="white"), Normalize(low, high)
    return lambda value: (to_hex(colour := colours(place(value))), is_dark(colour))


def _tile_grid(
    heads: DataFrame, tile: Callable[[dict[str, Any]], Tile], paint: _Painter, limits: Iterable[float], sign: str
) -> TileGrid:
    metric, (low, high) = heads["metric"].iloc[0], limits
    tiles: defaultdict[int, dict[int, Tile]] = defaultdict(dict)
    for row in heads.to_dict("records"):
        tiles[row["layer"]][row["head"]] = tile(row)
    scale = [paint(value)[0] for value in numpy.linspace(low, high, 9)]
    ends = number(low, metric, sign), number(high, metric, sign)
    return TileGrid(metric_name(metric), sorted(map(int, heads["head"].unique())), dict(tiles), scale, ends)


class Matrix(NamedTuple):
    """Training sets down and test sets across, in colour."""

    task: str
    metric: str
    columns: list[str]
    tiles: dict[str, list[Tile]]
    scale: list[str]
    levels: tuple[str, str, str]  # the lowest, chance and the highest


def transfer_tiles(task: str, lines: DataFrame, chance: float) -> Matrix:
    """`lines` are from `matrix_rows`. The colours are fixed: chance is white, above it blue, and below it red."""
    metric, colours = lines["metric"].iloc[0], colormaps["RdBu"].with_extremes(bad="white")
    levels = -1.0 if metric == "spearman" else 0.0, chance, 1.0
    tiles: defaultdict[str, list[Tile]] = defaultdict(list)
    for _, row in lines.iterrows():
        colour = colours(numpy.interp(row["value"], levels, (0, 0.5, 1)))
        tile = Tile(
            number(row["value"], metric), estimate(row), to_hex(colour), is_dark(colour), row["below_chance"] is True
        )
        tiles[f"{row['trained']}, layer {row['layer']}"].append(tile)
    low, middle, high = (number(level, metric) for level in levels)
    scale = [to_hex(colours(place)) for place in numpy.linspace(0, 1, 9)]
    return Matrix(task, metric_name(metric), list(lines["tested"].unique()), dict(tiles), scale, (low, middle, high))


class Arc(NamedTuple):
    start: float
    end: float
    base: float
    top: float
    kind: str  # gold, missed, right or wrong


class TreeDrawing(NamedTuple):
    width: float
    height: float
    middle: float
    words: list[tuple[float, str]]
    arcs: list[Arc]
    found: int
    edges: int


def tree_drawing(tree: ExampleTree) -> TreeDrawing:
    """A sentence with its gold edges as arcs above, and the predicted ones below."""
    words = [_shortened(word, _MAX_WORD_LENGTH) for word in tree.words]
    widths = [_GAP + _CHARACTER_WIDTH * _display_width(word) for word in words]
    centres = [end - width / 2 for end, width in zip(accumulate(widths), widths, strict=True)]
    above, below = _arc_levels(tree.gold), _arc_levels(tree.predicted)
    reach = [_MARGIN + _TEXT_HEIGHT + _LEVEL_HEIGHT * max(side.values(), default=0) for side in (above, below)]
    middle, arcs = float(reach[0]), []
    for levels, other, way, kinds in (above, below, -1, ("missed", "gold")), (below, above, 1, ("wrong", "right")):
        base = middle + way * _TEXT_HEIGHT
        for (low, high), level in levels.items():
            top = base + way * _LEVEL_HEIGHT * level
            arcs.append(Arc(centres[low] + 2, centres[high] - 2, base, top, kinds[(low, high) in other]))
    placed = list(zip(centres, words, strict=True))
    return TreeDrawing(sum(widths), float(sum(reach)), middle, placed, arcs, len(above.keys() & below), len(above))


def _arc_levels(edges: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Each arc clears the shorter ones that it overlaps."""
    levels: dict[tuple[int, int], int] = {}
    for low, high in sorted(edges, key=lambda edge: edge[1] - edge[0]):
        levels[low, high] = 1 + max((level for (a, b), level in levels.items() if a < high and low < b), default=0)
    return levels


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _display_width(word: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in word)
