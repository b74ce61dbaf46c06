"""Numbers and tables as a terminal shows them."""

from collections.abc import Iterable, Iterator, Mapping

import pandas
from pandas import DataFrame, Series
from rich import box
from rich.table import Table
from rich.text import Text

Section = tuple[str, Table]

_PERCENTAGES = ("accuracy", "balanced_accuracy", "uuas", "root_accuracy", "flip_rate")
_METRIC_NAMES = {"r2": "R²", "uuas": "UUAS", "loss": "nats per token"}


def number(value: float, metric: str, sign: str = "") -> str:
    if pandas.isna(value):
        return "-"
    return f"{100 * value:{sign}z.1f}" if metric in _PERCENTAGES else f"{value:{sign}z.3f}"


def estimate(row: Series, column: str = "value") -> str:
    """A value, or a signed difference such as `gain`, with its interval."""
    prefix, sign = ("", "") if column == "value" else (f"{column}_", "+")
    low, high = (number(row[f"{prefix}ci_{end}"], row["metric"]) for end in ("low", "high"))
    return number(row[column], row["metric"], sign) + ("" if low == "-" else f" [{low}, {high}]")


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric.replace("_", " ")) + " %" * (metric in _PERCENTAGES)


def estimates(rows: DataFrame, column: str = "value") -> dict[str, str]:
    """A column for `labelled_table`, from rows indexed by their labels."""
    return {str(label): estimate(row, column) for label, row in rows.iterrows()}


def labelled_table(corner: str, columns: Mapping[str, Mapping[str, str]]) -> Table:
    """Each column maps the lines' labels to its entries."""
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    lines = [[label, *(column.get(label, "") for column in columns.values())] for label in labels]
    return plain_table([corner, *columns], lines)


def plain_table(headers: Iterable[str], rows: Iterable[Iterable[str | Text]], compact: bool = False) -> Table:
    table = Table(box=None if compact else box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for header in headers:
        table.add_column(Text(header), justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(entry) if isinstance(entry, str) else entry for entry in row))
    return table


def grid_tables(entries: DataFrame, styles: DataFrame, width: int) -> Iterator[Table]:
    """A grid of heads, in as many tables as it takes to fit the terminal."""
    step = max((width - len(" layer")) // (1 + max(map(len, entries.stack()))), 1)
    for first in range(0, entries.shape[1], step):
        heads = entries.columns[first : first + step]
        lines = ([Text(str(k)), *(Text(entries.at[k, h], styles.at[k, h]) for h in heads)] for k in entries.index)
        yield plain_table(["layer", *(f"h{head}" for head in heads)], lines, compact=True)
