"""The report as terminal tables."""

from collections.abc import Iterator

from pandas import DataFrame
from rich.console import Console
from rich.text import Text

from lingprobe.printable import printable
from lingprobe.report.causal_sections import ablation_sections, patching_sections
from lingprobe.report.layout import Section
from lingprobe.report.probe_sections import control_sections, head_sections, layer_sections, specificity_sections
from lingprobe.report.table import main_metric, probed_tasks

_LEGEND = (
    "Brackets hold 95% bootstrap intervals over test sentences, paired for differences. "
    "A head beats the baseline at a 5% error rate for all of a task's heads together."
)


def show(console: Console, title: str, table: DataFrame, notes: list[str]) -> None:
    console.print(Text(printable(title), style="bold"), soft_wrap=True)
    if table["ci_low"].notna().any():
        console.print(_LEGEND, style="dim", highlight=False)
    for heading, section in _sections(table, console.width):
        console.print(Text(f"\n{heading}".rstrip(), style="bold"), soft_wrap=True)
        console.print(section)
    if unfinished := int((~table.drop_duplicates(["task", "condition", "layer", "head"])["converged"]).sum()):
        notes = [*notes, f"{unfinished} probes did not converge, and may score too low; see results.csv"]
    for note in notes:
        console.print(Text(printable(note), style="yellow"), soft_wrap=True)


def _sections(table: DataFrame, width: int) -> Iterator[Section]:
    for task in probed_tasks(table):
        rows = table[table["task"] == task]
        yield from layer_sections(task, rows)
        yield from head_sections(task, main_metric(table, task), width)
        yield from control_sections(task, rows)
    yield from specificity_sections(table)
    yield from ablation_sections(table, width)
    yield from patching_sections(table)
