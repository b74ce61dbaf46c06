"""Reports and predictions as plain text."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pandas import DataFrame
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from lingprobe.probing.causal import LOSS_TASK, SWEEP
from lingprobe.probing.structure import TreeTask
from lingprobe.report.tables import (
    LEGEND,
    Section,
    ablation_sections,
    best_head_sections,
    best_heads,
    control_sections,
    head_grid,
    layer_sections,
    main_metric,
    metric_name,
    number,
    patching_sections,
    probed_tasks,
    specificity_sections,
    summary,
    unsure_changes,
)
from lingprobe.report.transfer import Tasks, by_layer_sections, matrix_sections
from lingprobe.utils.files import write_whole
from lingprobe.utils.terminal import printable

_Headed = Iterator[tuple[str, Table]]

_SUMMARY_COLUMNS = ("task", "best baseline", "best layer", "best head")
_MAX_TASKS_BY_LAYER = 6
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def show(
    console: Console, title: str, machine: str, table: DataFrame, columns: Tasks, notes: list[str], full: bool
) -> None:
    """The notes and the summary come last, so that they stay on the screen however long the rest is."""
    has_intervals = table["ci_low"].notna().any()
    console.print(Text(printable(title), style="bold"), soft_wrap=True)
    console.print(machine, style="dim", highlight=False, soft_wrap=True)
    if full and has_intervals:
        console.print(LEGEND, style="dim", highlight=False)
    for heading, section in _sections(table, columns, console.width, full):
        console.print(Text(f"\n{printable(heading)}".rstrip(), style="bold"), soft_wrap=True)
        console.print(section)
    console.print()
    for note in notes:
        console.print(Text(printable(note), style="yellow"), soft_wrap=True)
    if not full:
        console.print("For every layer and head, use --full or show(full=True)", style="dim", highlight=False)
    heading = f"Test scores{' with 95% intervals' * bool(has_intervals)}; cells chosen on held-out training rows"
    console.print(Text(heading, style="bold"), soft_wrap=True)
    console.print(_summary_table(table))


def _summary_table(table: DataFrame) -> Table:
    """Two lines for each task: the figures, and under each what it is of."""
    lines = summary(table)
    columns = [column for column in _SUMMARY_COLUMNS if column in lines[0]]
    entries = ([line[column] for column in columns] for line in lines)
    rows = ([Text.assemble(printable(figure), "\n", (caption, "dim")) for figure, caption in own] for own in entries)
    return plain_table(columns, rows, justify="left")


def plain_table(
    headers: Iterable[str],
    rows: Iterable[Iterable[str | Text]],
    compact: bool = False,
    justify: JustifyMethod = "right",
) -> Table:
    table = Table(box=None if compact else box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    for header in headers:
        table.add_column(Text(printable(header, keep="\n")), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(entry)) if isinstance(entry, str) else entry for entry in row))
    return table


def _sections(table: DataFrame, columns: Tasks, width: int, full: bool) -> _Headed:
    """Without `full`, only what the summary leaves out of the results that an option asked for."""
    mains = {task: main_metric(table, task) for task in table["task"].unique()}
    for task in probed_tasks(table):
        rows = table[table["task"] == task]
        if full or task == TreeTask.name:
            yield from _tables(layer_sections(task, rows))
        if task in columns and (full or len(columns) <= _MAX_TASKS_BY_LAYER):
            yield from _tables(by_layer_sections(task, rows, columns[task]))
        if full:
            yield from _head_grid(task, mains[task], width)
            yield from _tables(best_head_sections(task, mains[task]))
        yield from _tables(control_sections(task, rows))
    if full:
        yield from _tables(specificity_sections(table))
    for task, rows in mains.items():
        yield from _tables(ablation_sections(task, rows))
    for task, rows in mains.items():
        yield from _sweep(task, rows, width)
    yield from _tables(patching_sections(table))
    yield from _tables(matrix_sections(table, columns))


def _tables(sections: Iterable[Section]) -> _Headed:
    return ((heading, plain_table(headers, lines)) for heading, headers, lines in sections)


def _head_grid(task: str, rows: DataFrame, width: int) -> _Headed:
    if (best := best_heads(rows)).empty:
        return
    metric = rows["metric"].iloc[0]
    styles = head_grid(rows, column="beats_baseline").fillna(True).map(lambda beats: "" if beats else "dim")
    for layer, head in best.head(max(len(best) // 10, 1))[["layer", "head"]].itertuples(index=False):
        styles.at[layer, head] = styles.at[layer, head] or "bold green"
    tested = best["beats_baseline"].notna().any()
    winners = f"; {best['beats_baseline'].sum()} of {len(best)} beat the baseline" * bool(tested)
    for table in _grid_tables(head_grid(rows).map(number, metric=metric), styles, width):
        yield f"Heads: {task}, {metric_name(metric)}{winners}", table


def _sweep(task: str, rows: DataFrame, width: int) -> _Headed:
    if (changes := head_grid(rows, SWEEP, "change")).empty:
        return
    metric, where = rows["metric"].iloc[0], "" if task == LOSS_TASK else f" at layer {rows['layer'].max()}"
    styles = unsure_changes(rows).map(lambda unsure: "dim" if unsure else "")
    for table in _grid_tables(changes.map(number, metric=metric, sign="+"), styles, width):
        yield f"Change without each head: {task}, {metric_name(metric)}{where}", table


def _grid_tables(entries: DataFrame, styles: DataFrame, width: int) -> Iterator[Table]:
    """A grid of heads, in as many tables as it takes to fit the terminal."""
    step = max((width - len(" layer")) // (1 + max(map(len, entries.stack()))), 1)
    for first in range(0, entries.shape[1], step):
        heads = entries.columns[first : first + step]
        lines = ([Text(str(k)), *(Text(entries.at[k, h], styles.at[k, h]) for h in heads)] for k in entries.index)
        yield plain_table(["layer", *(f"h{head}" for head in heads)], lines, compact=True)


def show_predictions(table: DataFrame) -> None:
    cells = {
        task: f"\nlayer {layer}" if head is None else f"\nhead {layer},{head}"
        for task, (layer, head) in table.attrs["cells"].items()
    }
    headers = {task: task + cell for task, cell in cells.items()} | {
        f"{task}_score": f"{task}\nscore" for task in cells
    }
    entries = table.map(lambda entry: f"{entry:z.2f}" if isinstance(entry, float) else str(entry))
    Console().print(plain_table((headers.get(name, name) for name in table), entries.itertuples(index=False)))


def save_predictions(table: DataFrame, path: Path) -> None:
    """An apostrophe keeps a spreadsheet from running a word as a formula."""
    inert = table.map(
        lambda entry: f"'{entry}" if isinstance(entry, str) and entry.startswith(_FORMULA_STARTS) else entry
    )
    write_whole(path, inert.to_csv(index=False, lineterminator="\n").encode())
