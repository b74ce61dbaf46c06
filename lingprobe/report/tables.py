"""The rows of results.csv, and the tables of them that people read, in a terminal or on a page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import pandas
from pandas import DataFrame, Series

from lingprobe.probing.causal import LOSS_TASK, SWEEP
from lingprobe.probing.pipeline import ColumnFacts, StudyResults
from lingprobe.probing.statistics import Score, ranked_heads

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

BELOW_CHANCE = "below chance"
_CLEARLY = 0.1  # a share of the chance level: of many cells, some intervals miss it by luck

LEGEND = (
    "Brackets hold 95% bootstrap intervals over test sentences or groups, paired for differences. "
    "A head beats the baseline if it does better than any constant answer (for structure, the chain), "
    "at a 5% error rate for all of a task's heads together."
)
_PERCENTAGES = ("accuracy", "balanced_accuracy", "uuas", "root_accuracy", "flip_rate", "recall_at_1pct_fpr")
_METRIC_NAMES = {
    "r2": "R²",
    "auroc": "AUROC",
    "recall_at_1pct_fpr": "recall at 1% FPR,",
    "uuas": "UUAS",
    "loss": "nats per token",
}

_HEADS_LISTED = 5
_CONTROLS = {"selectivity": "selectivity", "random-weights": "random weights", "random-projection": "random projection"}


def results_table(results: StudyResults) -> DataFrame:
    table = DataFrame([vars(score) for score in results.scores])
    table[["train_rows", "test_rows"]] = [results.rows.get(task, (None, None)) for task in table["task"]]
    table, chance = table.astype(_COLUMN_TYPES), Series(float("nan"), table.index)
    for task, facts in results.columns.items():
        own = table["task"] == task
        for name, rows in facts.transfer_rows.items():
            table.loc[own & (table["condition"] == f"transfer:{name}"), "test_rows"] = rows
        scored = own & (table["condition"] != "selectivity")  # which is a difference
        chance[scored] = table.loc[scored, "metric"].map(partial(chance_level, facts=facts))
    # Without an interval, this is at least two standard errors of any of these metrics.
    high = table["ci_high"].fillna(table["value"] + 2 / table["test_rows"].astype(float) ** 0.5)
    below = ((high < chance) & (table["value"] < chance * (1 - _CLEARLY) - _CLEARLY / 2 * (chance == 0))).astype(
        "boolean"
    )
    return table.assign(format_version=FORMAT_VERSION, below_chance=below.mask(chance.isna() | table["value"].isna()))


def chance_level(metric: str, facts: ColumnFacts) -> float:
    """What answers that know nothing score; NaN where that depends on the answers."""
    levels = {"auroc": 0.5, "spearman": 0.0, "balanced_accuracy": 1 / max(len(facts.classes), 1)}
    return levels.get(metric, float("nan"))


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


class Section(NamedTuple):
    heading: str
    headers: Sequence[str]
    lines: Sequence[Sequence[str]]


def number(value: float, metric: str, sign: str = "") -> str:
    if pandas.isna(value):
        return "-"
    return f"{100 * value:{sign}z.1f}" if metric in _PERCENTAGES else f"{value:{sign}z.3f}"


def estimate(row: Series | Mapping[str, Any], column: str = "value") -> str:
    """A value, or a signed difference such as `gain`, with its interval."""
    prefix, sign = ("", "") if column == "value" else (f"{column}_", "+")
    low, high = (number(row[f"{prefix}ci_{end}"], row["metric"]) for end in ("low", "high"))
    return number(row[column], row["metric"], sign) + ("" if low == "-" else f" [{low}, {high}]")


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.replace("_", " ")) + " %" * (metric in _PERCENTAGES)


def estimates(rows: DataFrame, column: str = "value") -> dict[str, str]:
    """A column for `labelled_section`, from rows indexed by their labels."""
    return {str(label): estimate(row, column) for label, row in rows.iterrows()}


def labelled_section(heading: str, corner: str, columns: Mapping[str, Mapping[str, str]]) -> Section:
    """Each column maps the lines' labels to its entries."""
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    lines = [[label, *(column.get(label, "") for column in columns.values())] for label in labels]
    return Section(heading, [corner, *columns], lines)


def layer_sections(task: str, rows: DataFrame) -> Iterator[Section]:
    """The baselines head the layers' table. Metrics go two to a table, so that it fits 80 columns."""
    scored = rows[rows["metric"].isin(rows.loc[rows["condition"] == "probe", "metric"])]
    metrics, first = list(scored.groupby("metric", sort=False)), rows.iloc[0]
    for start in range(0, len(metrics), 2):
        columns = {}
        for metric, own in metrics[start : start + 2]:
            layers = layer_rows(own).rename(index="layer {}".format)
            columns[metric_name(metric)] = estimates(baseline_rows(own)) | estimates(layers)
            if len(columns) == 1 and "layer 0" in layers.index:
                columns["gain over layer 0"] = estimates(layers.iloc[1:], "gain")
        sizes = f"{first['train_rows']:,} training rows, {first['test_rows']:,} test rows"
        yield labelled_section(f"Baselines and layers: {task} ({sizes})" if not start else "", "", columns)


def best_head_sections(task: str, rows: DataFrame) -> Iterator[Section]:
    """`rows` are those of the main metric."""
    if (best := best_heads(rows)).empty:
        return
    metric, tested = rows["metric"].iloc[0], best["beats_baseline"].notna().any()
    lines = (
        [
            f"{row['layer']},{row['head']}",
            number(row["validation"], metric),
            estimate(row),
            ("yes" if row["beats_baseline"] else "no") if tested else "-",
        ]
        for _, row in best.head(_HEADS_LISTED).assign(metric=metric).iterrows()
    )
    headers = ["head", "held out", "test", "beats the baseline"]
    yield Section(f"Best heads: {task}, chosen on held-out training rows", headers, list(lines))


def control_sections(task: str, rows: DataFrame) -> Iterator[Section]:
    """For the layers and the best heads."""
    metric = rows["metric"].iloc[0]
    main = rows[rows["metric"] == metric]
    best = [tuple(cell) for cell in best_heads(main).head(_HEADS_LISTED)[["layer", "head"]].to_numpy()]

    def column(own: DataFrame, condition: str) -> dict[str, str]:
        heads = head_rows(own, condition).set_index(["layer", "head"])
        listed = {f"head {k},{h}": estimate(heads.loc[k, h]) for k, h in best if len(heads)}
        return estimates(layer_rows(own, condition).rename(index="layer {}".format)) | listed

    columns = {name: column(main, condition) for condition, name in _CONTROLS.items()}
    columns["MDL"] = column(rows[rows["metric"] == "compression"], "online-code")
    if columns := {name: entries for name, entries in columns.items() if entries}:
        legend = "; MDL is the online code's compression" * ("MDL" in columns)
        yield labelled_section(f"Controls: {task}, {metric_name(metric)}{legend}", "", columns)


def specificity_sections(table: DataFrame) -> Iterator[Section]:
    ranking = specific_heads(table)
    lines = [
        (f"{layer},{head}", number(syntax, "accuracy"), number(identity, "accuracy"), f"{ratio:.2f}")
        for layer, head, syntax, identity, ratio in ranking.head(_HEADS_LISTED).itertuples(index=False)
    ]
    if lines:
        heading = "Most syntax-specific heads (pos-ambiguous / identity), chosen on held-out training rows"
        yield Section(heading, list(ranking.columns[1:]), lines)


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


def summary(table: DataFrame) -> list[dict[str, tuple[str, str]]]:
    """For each task and column, a figure and what it is of."""
    lines = []
    for task in probed_tasks(table):
        main = main_metric(table, task)
        auroc = table[(table["task"] == task) & (table["metric"] == "auroc")]
        lines += [_summary_line(task, main, rows) for rows in (main, auroc) if len(rows)]
    columns = dict.fromkeys((column for line in lines for column in line), ("", ""))
    return [columns | line for line in lines]


def _summary_line(task: str, main: DataFrame, rows: DataFrame) -> dict[str, tuple[str, str]]:
    """`rows` are those of one metric, and the cells are the best by the `main` one."""
    metric, layers, baselines = rows["metric"].iloc[0], layer_rows(rows), baseline_rows(rows)["value"]
    ceiling, baselines = baselines.get("ceiling"), baselines.drop("ceiling", errors="ignore")
    layer, baseline = best_layer(main), baselines.fillna(-float("inf")).idxmax()
    line = {"task": (task, metric_name(metric)), "best baseline": (number(baselines[baseline], metric), baseline)}
    if 0 in layers.index:
        line["embeddings"] = number(layers.at[0, "value"], metric), "layer 0"
    is_below = layers["below_chance"].fillna(False)[layer]
    line["best layer"] = estimate(layers.loc[layer]), f"layer {layer}" + f", {BELOW_CHANCE}" * bool(is_below)
    if not (heads := best_heads(main)).empty:
        best = heads.at[0, "layer"], heads.at[0, "head"]
        line["best head"] = estimate(head_rows(rows).set_index(["layer", "head"]).loc[best]), "head {},{}".format(*best)
        if rows["beats_baseline"].notna().any():
            line["heads above chance"] = str(heads["beats_baseline"].sum()), f"of {len(heads)}"
    if ceiling is not None:
        line["best possible"] = number(ceiling, metric), "ceiling"
    return line


def best_layer(rows: DataFrame) -> int:
    """On held-out training rows. `rows` are those of a main metric."""
    return int(layer_rows(rows)["validation"].fillna(-float("inf")).idxmax())
