"""A score against the layer, with its interval, baselines and controls."""

from typing import NamedTuple

import numpy
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame

from lingprobe.report.layout import estimate, metric_name, number
from lingprobe.report.table import baseline_rows, layer_rows

_INSET, _LABEL_HEIGHT, _MOST_LAYER_TICKS = 10, 14, 14
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = {
    "random-projection": "#009e73",
    "random-weights": "#b25c8d",
    "control-task": "#b87a00",
    "ablate": "#d55e00",
    "probe": "#0072b2",
}
_BASELINE_COLOUR = "#66707c"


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
    drawn = rows[kinds.isin(_COLOURS) | rows["layer"].isna()]
    highest = min(drawn["high"].max() + 1e-3, 1)  # no main metric exceeds 1
    ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(min(drawn["low"].min(), highest - 0.01), highest)
    layers = list(probed.index)

    def x(layer: int) -> float:
        return float(numpy.interp(layer, [0, max(layers[-1], 1)], [_BOX.left + _INSET, _BOX.right - _INSET]))

    def y(value: float) -> float:
        return float(numpy.interp(value, [ticks[0], ticks[-1]], [_BOX.bottom, _BOX.top]))

    def point(across: float, row: DataFrame, name: str) -> Point:
        return Point(across, y(row["value"]), y(row["low"]), y(row["high"]), f"{name}: {estimate(row)}")

    lines = [
        Line(name, _BASELINE_COLOUR, [point(float(end), row, name) for end in (_BOX.left, _BOX.right)], True)
        for name, row in baseline_rows(rows).iterrows()
    ]
    for kind, colour in _COLOURS.items():
        for condition in rows.loc[kinds == kind, "condition"].unique():
            name = "ablated" if kind == "ablate" else kind.replace("-", " ")
            points = [point(x(k), row, f"{name}, layer {k}") for k, row in layer_rows(rows, condition).iterrows()]
            lines.append(Line(name, colour, points, False))
    step = layers[-1] // _MOST_LAYER_TICKS + 1
    x_ticks = [(x(layer), layer) for layer in range(0, layers[-1] + 1, step)]
    y_ticks = [(y(tick), number(tick, metric).rstrip("0").rstrip(".")) for tick in ticks]
    return Curves(metric_name(metric), _with_labels_apart(lines), x_ticks, y_ticks)


def _with_labels_apart(lines: list[Line]) -> list[Line]:
    """Each label stands as near to its line's end as the others allow."""
    ends = numpy.array([line.points[-1].y for line in lines])
    order, room = ends.argsort(kind="stable"), _LABEL_HEIGHT * numpy.arange(len(lines))
    ends[order] = numpy.maximum.accumulate(ends[order] - room).clip(max=_BOX.bottom - room[-1]) + room
    return [line._replace(label_y=float(end)) for line, end in zip(lines, ends, strict=True)]
