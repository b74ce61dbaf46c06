"""The tables of ablation and patching."""

from collections.abc import Iterator

from pandas import DataFrame

from lingprobe.probing.ablation import LOSS_TASK, SWEEP
from lingprobe.report.layout import Section, estimates, labelled_section, metric_name
from lingprobe.report.table import conditions, layer_rows


def ablation_sections(task: str, rows: DataFrame) -> Iterator[Section]:
    """For heads that went together. `rows` are those of the task's main metric."""
    for condition in conditions(rows, "ablate"):
        if condition == SWEEP:
            continue
        if task == LOSS_TASK:
            intact, ablated = (rows[rows["condition"] == own].set_axis(["all"]) for own in ("intact", condition))
        else:
            intact, ablated = layer_rows(rows), layer_rows(rows, condition)
        columns = {"intact": estimates(intact), "ablated": estimates(ablated), "change": estimates(ablated, "change")}
        heading = f"Ablating {condition.partition(':')[2]}: {task}, {metric_name(rows['metric'].iloc[0])}"
        yield labelled_section(heading, "layer", columns)


def patching_sections(table: DataFrame) -> Iterator[Section]:
    for condition in conditions(table, "patch"):
        head = condition.partition(":")[2]
        donated, control = layer_rows(table, condition), layer_rows(table, f"patch-control:{head}")
        columns = {
            "other-tag donor": estimates(donated),
            "same-tag donor": estimates(control),
            "difference": estimates(donated, "change"),
        }
        yield labelled_section(f"Patching {head}: % of ambiguous words that flip to the other tag", "layer", columns)
