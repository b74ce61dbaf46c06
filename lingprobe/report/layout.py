"""Numbers and tables as people read them, in a terminal or on a page."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas
from pandas import DataFrame, Series

LEGEND = (
    "Brackets hold 95% bootstrap intervals over test sentences, paired for differences. "
    "A head beats the baseline if it does better than any constant answer (for structure, the chain), "
    "at a 5% error rate for all of a task's heads together."
)
_PERCENTAGES = ("accuracy", "balanced_accuracy", "uuas", "root_accuracy", "flip_rate")
_METRIC_NAMES = {"r2": "R²", "uuas": "UUAS", "loss": "nats per token"}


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
