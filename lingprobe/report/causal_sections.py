"""The terminal's tables of ablation and patching."""

from collections.abc import Iterator

from pandas import DataFrame

from lingprobe.probing.ablation import LOSS_TASK, SWEEP
from lingprobe.report.layout import Section, estimates, grid_tables, labelled_table, metric_name, number
from lingprobe.report.table import head_grid, layer_rows, main_metric


def ablation_sections(table: DataFrame, width: int) -> Iterator[Section]:
    tasks = {task: main_metric(table, task) for task in table["task"].unique()}
    for condition in _conditions(table, "ablate"):
        for task, rows in tasks.items():
            name = f"{task}, {metric_name(rows['metric'].iloc[0])}"
            if condition == SWEEP:
                yield from _sweep(name + ("" if task == LOSS_TASK else f" at layer {rows['layer'].max()}"), rows, width)
                continue
            if task == LOSS_TASK:
                intact, ablated = (rows[rows["condition"] == own].set_axis(["all"]) for own in ("intact", condition))
            else:
                intact, ablated = layer_rows(rows), layer_rows(rows, condition)
            columns = {
                "intact": estimates(intact),
                "ablated": estimates(ablated),
                "change": estimates(ablated, "change"),
            }
            yield f"Ablating {condition.partition(':')[2]}: {name}", labelled_table("layer", columns)


def _sweep(name: str, rows: DataFrame, width: int) -> Iterator[Section]:
    """Changes whose interval holds 0 are dim."""
    changes, low, high = (head_grid(rows, SWEEP, f"change{part}") for part in ("", "_ci_low", "_ci_high"))
    styles = ((low <= 0) & (high >= 0)).map(lambda unsure: "dim" if unsure else "")
    for table in grid_tables(changes.map(number, metric=rows["metric"].iloc[0], sign="+"), styles, width):
        yield f"Change without each head: {name}", table


def patching_sections(table: DataFrame) -> Iterator[Section]:
    for condition in _conditions(table, "patch"):
        head = condition.partition(":")[2]
        donated, control = layer_rows(table, condition), layer_rows(table, f"patch-control:{head}")
        columns = {
            "other-tag donor": estimates(donated),
            "same-tag donor": estimates(control),
            "difference": estimates(donated, "change"),
        }
        yield f"Patching {head}: % of ambiguous words that flip to the other tag", labelled_table("layer", columns)


def _conditions(table: DataFrame, kind: str) -> list[str]:
    return [condition for condition in table["condition"].unique() if condition.startswith(f"{kind}:")]
