"""The tables of one task's scores and controls."""

from collections.abc import Iterator

from pandas import DataFrame

from lingprobe.report.layout import Section, estimate, estimates, labelled_section, metric_name, number
from lingprobe.report.table import baseline_rows, best_heads, head_rows, layer_rows, specific_heads

_HEADS_LISTED = 5
_CONTROLS = {"selectivity": "selectivity", "random-weights": "random weights", "random-projection": "random projection"}


def layer_sections(task: str, rows: DataFrame) -> Iterator[Section]:
    """The baselines head the layers' table. Metrics go two to a table, so that it fits 80 columns."""
    scored = rows[rows["metric"].isin(rows.loc[rows["condition"] == "probe", "metric"])]
    metrics, first = list(scored.groupby("metric", sort=False)), rows.iloc[0]
    for start in range(0, len(metrics), 2):
        columns = {}
        for metric, own in metrics[start : start + 2]:
            layers = layer_rows(own).rename(index="layer {}".format)
            columns[metric_name(metric)] = estimates(baseline_rows(own)) | estimates(layers)
            if len(columns) == 1:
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
