"""What only a table's tasks show: AUROC by layer, the transfer matrix, and the scores that are below chance."""

from collections.abc import Iterator, Mapping
from numbers import Integral

import pandas
from pandas import DataFrame

from lingprobe.probing.directions import MEAN_DIFFERENCE
from lingprobe.probing.pipeline import ColumnFacts
from lingprobe.report.tables import (
    BELOW_CHANCE,
    Section,
    best_layer,
    chance_level,
    conditions,
    estimate,
    labelled_section,
    layer_rows,
    main_metric,
    metric_name,
    number,
)
from lingprobe.utils.errors import InputError, require_choice

Tasks = Mapping[str, ColumnFacts]


def usual_metric(facts: ColumnFacts) -> str:
    """One whose chance level does not depend on the set."""
    return "auroc" if len(facts.classes) == 2 else "balanced_accuracy" if facts.classes else "spearman"


def families(tasks: Tasks) -> dict[str, dict[str, ColumnFacts]]:
    """Of each column, the tasks of the sets that it was trained on, if they were scored on any other."""
    found: dict[str, dict[str, ColumnFacts]] = {}
    for task, facts in tasks.items():
        if facts.transfer_rows:
            found.setdefault(task.removesuffix(f"@{facts.set}"), {})[task] = facts
    return found


def matrix_rows(table: DataFrame, tasks: Tasks, layer: int | None = None, metric: str | None = None) -> DataFrame:
    """The matrix's lines of results.csv, with the set that each was `trained` and `tested` on, by column."""
    parts = []
    for task, facts in tasks.items():
        rows = table[(table["task"] == task) & table["head"].isna()]
        rows = rows[rows["condition"].isin(["probe", *conditions(rows, "transfer")])]
        require_choice(f"metric of {task}", own_metric := metric or usual_metric(facts), list(rows["metric"].unique()))
        if layer is not None and not (isinstance(layer, Integral) and layer in rows["layer"].tolist()):
            layers = ", ".join(map(str, rows["layer"].unique()))
            raise InputError(f"there is no probe of layer {layer!r}; there are layers {layers}")
        rows = rows[rows["layer"] == (best_layer(main_metric(table, task)) if layer is None else layer)]
        rows = rows[rows["metric"] == own_metric]
        own = f"{facts.set} (test)" if facts.set in facts.transfer_rows else facts.set
        tested = [own if name == "probe" else name.removeprefix("transfer:") for name in rows["condition"]]
        parts.append(rows.assign(trained=facts.set, tested=tested))
    lines = pandas.concat(parts)
    order = list(dict.fromkeys([*lines.loc[lines["condition"] == "probe", "tested"], *lines["tested"]]))
    return lines.assign(column=lines["tested"].map(order.index)).sort_values("column", kind="stable")


def transfer_matrix(
    table: DataFrame, tasks: Tasks, layer: int | None, metric: str | None, task: str | None
) -> DataFrame:
    if not (found := families(tasks)):
        raise InputError("a transfer matrix needs transfer sets, or several sets as data")
    if task is not None:
        require_choice("task", task, found)
    chosen = {name: facts for family in found if task in (None, family) for name, facts in found[family].items()}
    lines = matrix_rows(table, chosen, layer, metric)
    lines["trained"] = lines["trained" if task or len(found) == 1 else "task"]
    matrix = lines.pivot(index="trained", columns="tested", values="value")
    matrix = matrix.reindex(index=lines["trained"].unique(), columns=lines["tested"].unique())
    matrix.attrs["layers"] = dict(zip(lines["trained"], map(int, lines["layer"]), strict=True))
    return matrix


def _marked(row: pandas.Series) -> str:
    figure = estimate(row) if row["condition"] == "probe" else number(row["value"], row["metric"])
    return figure + ("*" if row["below_chance"] is True else " ")


def matrix_sections(table: DataFrame, tasks: Tasks) -> Iterator[Section]:
    for family, own in families(tasks).items():
        lines, columns = matrix_rows(table, own), dict[str, dict[str, str]]()
        for _, row in lines.iterrows():
            entry = number(row["value"], row["metric"]) + f" {BELOW_CHANCE}" * (row["below_chance"] is True)
            columns.setdefault(row["tested"], {})[f"{row['trained']}, layer {row['layer']}"] = entry
        heading = f"Transfer: {family}, {metric_name(lines['metric'].iloc[0])}; trained down, tested across"
        yield labelled_section(heading, "", columns)


def by_layer_sections(task: str, rows: DataFrame, facts: ColumnFacts) -> Iterator[Section]:
    """The probe with its interval, beside the mean-difference probe and each transfer set."""
    if len(facts.classes) != 2 and not facts.transfer_rows:
        return
    rows = rows[rows["metric"] == usual_metric(facts)]
    columns = {}
    for condition in ("probe", MEAN_DIFFERENCE, *conditions(rows, "transfer")):
        if entries := {str(layer): _marked(row) for layer, row in layer_rows(rows, condition).iterrows()}:
            columns[condition.replace("transfer:", "on ", 1)] = entries
    legend = f"; * is {BELOW_CHANCE}" * any(entry.endswith("*") for own in columns.values() for entry in own.values())
    yield labelled_section(f"By layer: {task}, {metric_name(usual_metric(facts))}{legend}", "layer", columns)


def below_chance_notes(table: DataFrame, tasks: Tasks) -> Iterator[str]:
    for task, facts in tasks.items():
        metric = usual_metric(facts)
        own = layer_rows(table[(table["task"] == task) & (table["metric"] == metric)])
        if layers := ", ".join(map(str, own.index[own["below_chance"].fillna(False)])):
            yield (
                f"{task}: the test rows score {BELOW_CHANCE} at layers: {layers}. That happens when the split parts "
                "rows that share words and have opposite labels; a --group-column can keep them together"
            )
        lines = matrix_rows(table, {task: facts})
        lines = lines[lines["below_chance"].fillna(False) & (lines["condition"] != "probe")]
        if scores := ", ".join(f"{row['tested']} ({number(row['value'], metric)})" for _, row in lines.iterrows()):
            chance = f"{metric_name(metric)}, where chance is {number(chance_level(metric, facts), metric)}"
            yield f"{task}: the probe of layer {lines['layer'].iloc[0]} is {BELOW_CHANCE} on {scores}, in {chance}"
