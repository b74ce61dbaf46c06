"""One task as a picture: the whole layers, the grid of heads and, after a sweep, what each head's loss changes."""

import io
from typing import TYPE_CHECKING

from pandas import DataFrame

from lingprobe.printable import printable
from lingprobe.probing.ablation import SWEEP
from lingprobe.report.colours import is_dark, red_for_harm
from lingprobe.report.folder import MAKER
from lingprobe.report.table import baseline_rows, change_reach, head_grid, layer_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CELL_INCHES = 0.42
_MOST_CELLS_WITH_NUMBERS = 400


def heatmap_png(rows: DataFrame, model: str) -> bytes:
    """`rows` are those of one task and metric."""
    from matplotlib.figure import Figure

    metric, layers = rows["metric"].iloc[0], layer_rows(rows)[["value"]].rename(columns={"value": "whole\nlayer"})
    changes = head_grid(rows, SWEEP, "change")
    index = layers.index.union(changes.index)
    probed = [panel.reindex(index) for panel in (layers, head_grid(rows)) if not panel.empty]
    panels = probed + ([] if changes.empty else [changes.reindex(index)])
    numbers = max(panel.size for panel in panels) <= _MOST_CELLS_WITH_NUMBERS
    cell, columns = _CELL_INCHES if numbers else _CELL_INCHES / 1.6, [panel.shape[1] for panel in panels]
    size = max(cell * sum(columns) + 1 + len(panels), 5.5), max(0.8 * cell * len(index) + 1.8, 3)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=columns)[0]
    if probed:
        scores = rows.loc[rows["condition"] == "probe", "value"]
        for axis, panel in zip(axes, probed, strict=False):
            _draw(axis, panel, (scores.min(), max(scores.max(), scores.min() + 0.01)), "viridis", ".2f" * numbers)
        figure.colorbar(axes[0].images[0], ax=axes[: len(probed)], label=metric)
    if not changes.empty:
        reach = change_reach(rows)
        _draw(axes[-1], panels[-1], (-reach, reach), red_for_harm(metric), ".3f" * numbers)
        axes[-1].set_title(f"layer {index[-1]} without each head" if probed else "without each head", size=10)
        figure.colorbar(axes[-1].images[0], ax=axes[-1], label=f"change in {metric}", extend="both")
    axes[0].set_ylabel("layer")
    for axis in axes[bool(probed) :]:
        axis.set_xlabel("head")
    baselines = ", ".join(f"{name} {value:z.2f}" for name, value in baseline_rows(rows)["value"].items())
    figure.suptitle(f"{rows['task'].iloc[0]}: {printable(model)}\n{baselines}", parse_math=False, size=11)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120, metadata={"Software": MAKER})
    return picture.getvalue()


def _draw(axis: "Axes", panel: DataFrame, limits: tuple[float, float], colours: str, number_format: str) -> None:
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
