"""What `probe` returns."""

from pathlib import Path

from pandas import DataFrame
from rich.console import Console

from lingprobe.errors import InputError, require_choice
from lingprobe.files import write_whole
from lingprobe.probing.ablation import SWEEP
from lingprobe.probing.probe_file import FILE_NAME
from lingprobe.probing.study import Findings
from lingprobe.report import table, terminal
from lingprobe.report.heatmap import heatmap_png


class Report:
    """`table` holds the rows of results.csv, and `probes` the fitted probes.

    `skipped` maps each task that could not run to the reason; `notes` lists that and every other warning.
    `settings` holds the arguments of `probe` that repeat the run.
    """

    def __init__(self, model: str, corpus: str, findings: Findings, settings: dict[str, object]) -> None:
        self.model, self.corpus, self.settings = model, corpus, settings
        self.table = table.results_table(findings)
        self.probes = findings.probes
        self.skipped = findings.skipped
        self.words_without_tokens = findings.words_without_tokens
        self.notes = findings.notes + [f"{task} was skipped: {reason}" for task, reason in self.skipped.items()]
        if self.words_without_tokens:
            self.notes.append(f"Words left out because they got no token of their own: {self.words_without_tokens:,}")

    def __repr__(self) -> str:
        return f"<Report of {self.model} on {self.corpus}: {', '.join(table.probed_tasks(self.table))}>"

    def grid(self, task: str) -> DataFrame:
        """The heads' accuracy, R² or UUAS, with layers down and heads across."""
        return table.head_grid(self._rows(task))

    def causal_grid(self, task: str) -> DataFrame:
        """The same for what ablating each head changes: the deepest layer's score, or for "lm-loss" the loss."""
        if (grid := table.head_grid(self._rows(task), SWEEP, "change")).empty:
            raise InputError('the causal grid comes from ablate="all"')
        return grid

    def best_heads(self, task: str) -> DataFrame:
        """The heads with their test scores, the best on held-out training rows first."""
        return table.best_heads(self._rows(task))

    def specific_heads(self) -> DataFrame:
        """The heads that beat the majority baseline on pos-ambiguous, most syntax-specific first."""
        return table.specific_heads(self.table)

    def show(self, console: Console | None = None) -> None:
        terminal.show(console or Console(), f"{self.model} on {self.corpus}", self.table, self.notes)

    def save(self, folder: str | Path) -> None:
        """Write results.csv, probes.safetensors and a heatmap, TASK.png, for each task."""
        write_whole(Path(folder, "results.csv"), self.table.to_csv(index=False, lineterminator="\n").encode())
        self.probes.save(Path(folder, FILE_NAME))
        for task in self.table.loc[self.table["layer"].notna(), "task"].unique():
            # Windows allows no colon in a file's name.
            write_whole(Path(folder, f"{task.replace(':', '-')}.png"), heatmap_png(self._rows(task), self.model))

    def _rows(self, task: str) -> DataFrame:
        require_choice("task in this report", task, list(self.table["task"].unique()))
        return table.main_metric(self.table, task)
