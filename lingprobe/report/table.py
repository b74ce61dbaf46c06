"""The rows of results.csv, and the views of them that people read."""

import pandas
from pandas import DataFrame, Series

from lingprobe.probing.study import Findings

FORMAT_VERSION = 1
_NULLABLE = {"layer": "Int64", "head": "Int64", "l2": "float64", "converged": "boolean"}


def results_table(findings: Findings) -> DataFrame:
    table = DataFrame([vars(score) for score in findings.scores]).astype(_NULLABLE)
    layers = _whole_layers(table)
    table["gain"] = layers["value"] - layers.groupby(["task", "metric"])["value"].transform("first")
    table[["train_rows", "test_rows"]] = [findings.rows[task] for task in table["task"]]
    return table.assign(format_version=FORMAT_VERSION)


def main_metric(table: DataFrame, task: str) -> DataFrame:
    """A task's rows for the first of its metrics."""
    rows = table[table["task"] == task]
    return rows[rows["metric"] == rows["metric"].iloc[0]]


def baseline_values(rows: DataFrame) -> Series:
    return rows[rows["layer"].isna()].set_index("condition")["value"]


def layer_rows(rows: DataFrame) -> DataFrame:
    return _whole_layers(rows).set_index("layer")


def head_grid(rows: DataFrame) -> DataFrame:
    """Layers down and heads across, for the rows of one task and metric."""
    heads = rows[(rows["condition"] == "probe") & rows["head"].notna()]
    return heads.pivot(index="layer", columns="head", values="value")


def specific_heads(table: DataFrame) -> DataFrame:
    """Heads by pos-ambiguous over identity. One at chance on both would rank high, so it must beat the majority."""
    if not {"pos-ambiguous", "identity"} <= set(table["task"][table["head"].notna()]):
        return DataFrame(columns=["layer", "head", "pos-ambiguous", "identity", "specificity"])
    grids = {task: head_grid(main_metric(table, task)).stack() for task in ("pos-ambiguous", "identity")}
    heads = pandas.concat(grids, axis=1)
    heads = heads[heads["pos-ambiguous"] > baseline_values(main_metric(table, "pos-ambiguous"))["majority"]]
    heads = heads.assign(specificity=heads["pos-ambiguous"] / heads["identity"])
    return heads.sort_values("specificity", ascending=False, kind="stable").reset_index()


def _whole_layers(table: DataFrame) -> DataFrame:
    return table[(table["condition"] == "probe") & table["head"].isna()]
