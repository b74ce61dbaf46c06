"""One task as a picture: the whole layers, and beside them the grid of heads."""

import io
from typing import TYPE_CHECKING

from pandas import DataFrame

from lingprobe.printable import printable
from lingprobe.report.table import baseline_values, head_grid, layer_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CELL_INCHES = 0.42
_MOST_CELLS_WITH_NUMBERS = 400


def heatmap_png(rows: DataFrame, model: str) -> bytes:
    """`rows` are those of one task and metric."""
    from matplotlib.figure import Figure

    layers = layer_rows(rows)[["value"]].rename(columns={"value": "whole\nlayer"})
    heads = head_grid(rows).reindex(layers.index)
    panels = [panel for panel in (layers, heads) if not panel.empty]
    numbers = heads.size <= _MOST_CELLS_WITH_NUMBERS
    cell = _CELL_INCHES if numbers else _CELL_INCHES / 1.6
    size = max(cell * (heads.shape[1] + 1) + 2, 5.5), max(0.8 * cell * len(layers) + 1.6, 3)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=[p.shape[1] for p in panels])[0]
    scores = rows.loc[rows["layer"].notna(), "value"]
    for axis, panel in zip(axes, panels, strict=True):
        _draw(axis, panel, scores.min(), max(scores.max(), scores.min() + 0.01), numbers)
    axes[0].set_ylabel("layer")
    axes[-1].set_xlabel("" if heads.empty else "head")
    figure.colorbar(axes[0].images[0], ax=axes, label=rows["metric"].iloc[0])
    baselines = ", ".join(f"{name} {value:z.2f}" for name, value in baseline_values(rows).items())
    figure.suptitle(f"{rows['task'].iloc[0]}: {printable(model)}\nbaselines: {baselines}", parse_math=False, size=11)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()


def _draw(axis: "Axes", panel: DataFrame, low: float, high: float, numbers: bool) -> None:
    axis.imshow(panel.to_numpy(float), vmin=low, vmax=high, aspect="auto", interpolation="nearest")
    axis.set_xticks(range(panel.shape[1]), map(str, panel.columns), size=9)
    axis.set_yticks(range(len(panel)), map(str, panel.index), size=9)
    axis.tick_params(length=0)
    axis.set_frame_on(False)
    for (layer, column), value in panel.stack().dropna().items() if numbers else ():
        place = panel.columns.get_loc(column), panel.index.get_loc(layer)
        colour = "black" if value > (low + high) / 2 else "white"
        axis.text(*place, f"{value:z.2f}", ha="center", va="center", size=8, color=colour, in_layout=False)
