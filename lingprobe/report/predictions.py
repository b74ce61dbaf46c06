"""What saved probes make of new text, for a terminal or a spreadsheet."""

from pathlib import Path

from pandas import DataFrame
from rich.console import Console

from lingprobe.files import write_whole
from lingprobe.report.terminal import plain_table

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def show_predictions(table: DataFrame) -> None:
    cells = {
        task: f"\nlayer {layer}" if head is None else f"\nhead {layer},{head}"
        for task, (layer, head) in table.attrs["cells"].items()
    }
    entries = table.map(lambda entry: f"{entry:z.2f}" if isinstance(entry, float) else str(entry))
    Console().print(plain_table((name + cells.get(name, "") for name in table), entries.itertuples(index=False)))


def save_predictions(table: DataFrame, path: Path) -> None:
    """An apostrophe keeps a spreadsheet from running a word as a formula."""
    inert = table.map(
        lambda entry: f"'{entry}" if isinstance(entry, str) and entry.startswith(_FORMULA_STARTS) else entry
    )
    write_whole(path, inert.to_csv(index=False, lineterminator="\n").encode())
