"""The report as terminal tables."""

from collections.abc import Iterable, Iterator

from pandas import DataFrame
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lingprobe.printable import printable
from lingprobe.report.table import baseline_values, head_grid, layer_rows, main_metric, specific_heads

_SPECIFIC_HEADS_SHOWN = 5
_METRIC_NAMES = {"accuracy": "accuracy %", "r2": "R²"}


def show(console: Console, title: str, table: DataFrame, notes: list[str]) -> None:
    tasks = {task: main_metric(table, task) for task in table["task"].unique()}
    console.print(Text(printable(title), style="bold"), soft_wrap=True)
    sections = [("Baselines", _baselines(tasks)), ("Layers (gain over layer 0)", _layers(tasks))]
    for task, rows in tasks.items():
        sections += [(f"Heads: {task}, {_metric_name(rows)}", grid) for grid in _head_grids(rows, console.width)]
    if len(ranking := specific_heads(table)):
        sections.append(("Most syntax-specific heads (pos-ambiguous / identity)", _ranking(ranking)))
    for heading, section in sections:
        console.print(Text(f"\n{heading}", style="bold"), section)
    if unfinished := int((~table.drop_duplicates(["task", "condition", "layer", "head"])["converged"]).sum()):
        notes = [*notes, f"{unfinished} probes did not converge, and may score too low; see results.csv"]
    for note in notes:
        console.print(Text(printable(note), style="yellow"), soft_wrap=True)


def _number(value: float, metric: str, sign: str = "") -> str:
    return f"{100 * value:{sign}.1f}" if metric == "accuracy" else f"{value:{sign}z.3f}"


def _metric_name(rows: DataFrame) -> str:
    return _METRIC_NAMES[rows["metric"].iloc[0]]


def _table(headers: Iterable[str], rows: Iterable[Iterable[str | Text]], compact: bool = False) -> Table:
    table = Table(box=None if compact else box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _task_headers(tasks: dict[str, DataFrame]) -> list[str]:
    return [f"{task}\n{_metric_name(rows)}" for task, rows in tasks.items()]


def _baselines(tasks: dict[str, DataFrame]) -> Table:
    columns = {}
    for task, rows in tasks.items():
        first = rows.iloc[0]
        column = {name: _number(value, first["metric"]) for name, value in baseline_values(rows).items()}
        columns[task] = column | {"training rows": f"{first['train_rows']:,}", "test rows": f"{first['test_rows']:,}"}
    return _table(["", *_task_headers(tasks)], DataFrame(columns).itertuples())


def _layers(tasks: dict[str, DataFrame]) -> Table:
    columns = {
        task: {
            str(layer): f"{_number(row['value'], row['metric'])} ({_number(row['gain'], row['metric'], '+')})"
            for layer, row in layer_rows(rows).iterrows()
        }
        for task, rows in tasks.items()
    }
    return _table(["layer", *_task_headers(tasks)], DataFrame(columns).itertuples())


def _head_grids(rows: DataFrame, width: int) -> Iterator[Table]:
    """As many tables as it takes to fit the terminal. The best tenth of the heads stand out."""
    grid, metric = head_grid(rows), rows["metric"].iloc[0]
    if grid.empty:
        return
    best = grid.stack().quantile(0.9)
    cells = grid.map(lambda value: Text(_number(value, metric), style="bold green" if value >= best else ""))
    step = max((width - len(" layer")) // (1 + max(map(len, cells.stack()))), 1)
    for first in range(0, grid.shape[1], step):
        part = cells.iloc[:, first : first + step]
        lines = ([str(layer), *line] for layer, *line in part.itertuples())
        yield _table(["layer", *(f"h{head}" for head in part.columns)], lines, compact=True)


def _ranking(ranking: DataFrame) -> Table:
    rows = (
        (str(layer), str(head), _number(syntax, "accuracy"), _number(identity, "accuracy"), f"{ratio:.2f}")
        for layer, head, syntax, identity, ratio in ranking.head(_SPECIFIC_HEADS_SHOWN).itertuples(index=False)
    )
    return _table(ranking.columns, rows)
