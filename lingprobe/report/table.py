"""The rows of results.csv, and the views of them that people read."""

from dataclasses import fields

import pandas
from pandas import DataFrame, Series

from lingprobe.probing.ablation import SWEEP
from lingprobe.probing.scores import Score, ranked_heads
from lingprobe.probing.study import Findings

FORMAT_VERSION = 1
_COLUMN_TYPES = {field.name: "float64" for field in fields(Score) if field.type is not str} | {
    "layer": "Int64",
    "head": "Int64",
    "converged": "boolean",
    "beats_baseline": "boolean",
    "train_rows": "Int64",
    "test_rows": "Int64",
}
_BEST_HEAD_COLUMNS = ["layer", "head", "validation", "value", "ci_low", "ci_high", "p_value", "beats_baseline"]


def results_table(findings: Findings) -> DataFrame:
    table = DataFrame([vars(score) for score in findings.scores])
    table[["train_rows", "test_rows"]] = [findings.rows.get(task, (None, None)) for task in table["task"]]
    return table.astype(_COLUMN_TYPES).assign(format_version=FORMAT_VERSION)


def probed_tasks(table: DataFrame) -> list[str]:
    return list(table.loc[table["condition"] == "probe", "task"].unique())


def main_metric(table: DataFrame, task: str) -> DataFrame:
    """A task's rows for the first of its metrics."""
    rows = table[table["task"] == task]
    return rows[rows["metric"] == rows["metric"].iloc[0]]


def conditions(table: DataFrame, kind: str) -> list[str]:
    """Those of one kind, such as "ablate"."""
    return [condition for condition in table["condition"].unique() if condition.startswith(f"{kind}:")]


def unconverged(table: DataFrame) -> int:
    return int((~table.drop_duplicates(["task", "condition", "layer", "head"])["converged"]).sum())


def baseline_rows(rows: DataFrame) -> DataFrame:
    return rows[rows["layer"].isna()].set_index("condition")


def layer_rows(rows: DataFrame, condition: str = "probe") -> DataFrame:
    return rows[(rows["condition"] == condition) & rows["layer"].notna() & rows["head"].isna()].set_index("layer")


def head_rows(rows: DataFrame, condition: str = "probe") -> DataFrame:
    return rows[(rows["condition"] == condition) & rows["head"].notna()]


def head_grid(rows: DataFrame, condition: str = "probe", column: str = "value") -> DataFrame:
    """Layers down and heads across, for the rows of one task and metric."""
    return head_rows(rows, condition).pivot(index="layer", columns="head", values=column)


def unsure_changes(rows: DataFrame) -> DataFrame:
    """For each head of a sweep, whether the interval of its change holds 0."""
    return (head_grid(rows, SWEEP, "change_ci_low") <= 0) & (head_grid(rows, SWEEP, "change_ci_high") >= 0)


def change_reach(rows: DataFrame) -> float:
    """Where a sweep's colours saturate. The last layer's heads feed a probe directly, and would wash out the rest."""
    changes, probed = head_grid(rows, SWEEP, "change"), (rows["condition"] == "probe").any()
    return max(1e-3, changes.iloc[: max(len(changes) - probed, 1)].abs().max(axis=None))


def best_heads(rows: DataFrame) -> DataFrame:
    return ranked_heads(rows)[_BEST_HEAD_COLUMNS].reset_index(drop=True)


def specific_heads(table: DataFrame) -> DataFrame:
    """Heads by pos-ambiguous over identity, on held-out training rows; the columns show the test rows' figures.

    A head at chance on both would rank high, so it must beat the majority baseline on pos-ambiguous.
    """
    tasks = ["pos-ambiguous", "identity"]
    if not set(tasks) <= set(head_rows(table)["task"]):
        return DataFrame(columns=["layer", "head", *tasks, "specificity"])
    syntax, identity = (head_rows(main_metric(table, task)).set_index(["layer", "head"]) for task in tasks)
    heads = pandas.concat([syntax["value"], identity["value"], syntax["value"] / identity["value"]], axis=1)
    heads.columns = [*tasks, "specificity"]
    order: Series = (syntax["validation"] / identity["validation"])[syntax["beats_baseline"].fillna(False)]
    return heads.loc[order.sort_values(ascending=False, kind="stable").index].reset_index()
