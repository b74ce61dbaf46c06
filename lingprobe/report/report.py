"""What `probe` returns."""

from pathlib import Path

from pandas import DataFrame
from rich.console import Console

from lingprobe.errors import require_choice
from lingprobe.files import write_whole
from lingprobe.probing.study import Findings
from lingprobe.report import table, terminal
from lingprobe.report.heatmap import heatmap_png


class Report:
    """`table` holds the rows of results.csv; `skipped` maps each task that could not run to the reason."""

    def __init__(self, model: str, corpus: str, findings: Findings) -> None:
        self.model, self.corpus = model, corpus
        self.table = table.results_table(findings)
        self.skipped = findings.skipped
        self.words_without_tokens = findings.words_without_tokens

    def __repr__(self) -> str:
        return f"<Report of {self.model} on {self.corpus}: {', '.join(self.table['task'].unique())}>"

    def grid(self, task: str) -> DataFrame:
        """The heads' accuracy or R², with layers down and heads across."""
        require_choice("task in this report", task, list(self.table["task"].unique()))
        return table.head_grid(table.main_metric(self.table, task))

    def specific_heads(self) -> DataFrame:
        """The heads that beat the majority baseline on pos-ambiguous, most syntax-specific first."""
        return table.specific_heads(self.table)

    def show(self, console: Console | None = None) -> None:
        notes = [f"{task} was skipped: {reason}" for task, reason in self.skipped.items()]
        if self.words_without_tokens:
            notes.append(f"Words left out because they got no token of their own: {self.words_without_tokens:,}")
        terminal.show(console or Console(), f"{self.model} on {self.corpus}", self.table, notes)

    def save(self, folder: str | Path) -> None:
        """Write results.csv and a heatmap, TASK.png, for each task."""
        write_whole(Path(folder, "results.csv"), self.table.to_csv(index=False, lineterminator="\n").encode())
        for task in self.table["task"].unique():
            write_whole(Path(folder, f"{task}.png"), heatmap_png(table.main_metric(self.table, task), self.model))
