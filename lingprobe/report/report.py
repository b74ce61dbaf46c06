"""What `probe` returns."""

from pathlib import Path
from typing import cast

from pandas import DataFrame
from rich.console import Console

from lingprobe.errors import InputError, require_choice
from lingprobe.files import staged, write_whole
from lingprobe.models.signature import Signatures
from lingprobe.probing.ablation import SWEEP
from lingprobe.probing.probe_file import FILE_NAME
from lingprobe.probing.study import Findings
from lingprobe.report import provenance, table, terminal
from lingprobe.report.folder import PAGE, RESULTS, picture_name, require_report_folder
from lingprobe.report.heatmap import heatmap_png
from lingprobe.report.html.probe_page import probe_fragment
from lingprobe.report.html.rendering import whole_page


class Report:
    """`table` holds the rows of results.csv, and `probes` the fitted probes.

    `skipped` maps each task that could not run to the reason; `notes` lists that and every other warning.
    `settings` holds the arguments of `probe` that repeat the run, and `versions` the software that ran it.
    `backend` names the back end that fitted the probes.
    A notebook shows a report as the page that `save` writes.
    """

    def __init__(self, model: str, corpus: str, findings: Findings, settings: dict[str, object], backend: str) -> None:
        self.model, self.corpus, self.settings, self.backend = model, corpus, settings, backend
        self._signature = str(cast(Signatures, findings.probes.stored.signatures).final)
        self._was_in_memory = isinstance(settings["model"], tuple | list)
        if self._was_in_memory:  # it may have changed since it was loaded under this name
            self.settings = settings | {"model": model, "signature": self._signature}
        self.table = table.results_table(findings)
        self.versions, self._checksums = provenance.versions(settings["device"]), provenance.checksums(settings)
        self.probes, self._trees = findings.probes, findings.trees
        self.skipped = findings.skipped
        self.words_without_tokens = findings.words_without_tokens
        self.notes = findings.notes + [f"{task} was skipped: {reason}" for task, reason in self.skipped.items()]
        if self.words_without_tokens:
            self.notes.append(f"Words left out because they got no token of their own: {self.words_without_tokens:,}")
        if unfinished := table.unconverged(self.table):
            self.notes.append(f"{unfinished} probes did not converge, and may score too low; see results.csv")

    def __repr__(self) -> str:
        return f"<Report of {self.model} on {self.corpus}: {', '.join(table.probed_tasks(self.table))}>"

    def _repr_html_(self) -> str:
        checked = self.settings | {"signature": self._signature} | ({"model": "MODEL"} if self._was_in_memory else {})
        machine = {name: provenance.spelled(self.settings[name]) for name in ("device", "dtype")}
        run = {"command": provenance.command_parts(checked), "was_in_memory": self._was_in_memory}
        run["versions"] = {"back end": self.backend} | machine | self.versions
        facts = {"model": self.model, "corpus": self.corpus, "notes": self.notes, "checksums": self._checksums}
        return probe_fragment(self.table, self._trees, **facts, **run)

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
        machine = provenance.machine_line(self.backend, self.settings["device"], self.settings["dtype"])
        terminal.show(console or Console(), f"{self.model} on {self.corpus}", machine, self.table, self.notes)

    def save(self, folder: str | Path) -> None:
        """Write results.csv, report.html, probes.safetensors and a heatmap, TASK.png, for each task."""
        pictured = self.table.loc[self.table["layer"].notna(), "task"].unique()
        require_report_folder(Path(folder), pictured)
        with staged(Path(folder)) as stage:
            write_whole(stage / RESULTS, self.table.to_csv(index=False, lineterminator="\n").encode())
            write_whole(stage / PAGE, whole_page(f"Probes of {self.model}", self._repr_html_()).encode())
            self.probes.save(stage / FILE_NAME)
            for task in pictured:
                write_whole(stage / picture_name(task), heatmap_png(self._rows(task), self.model))

    def _rows(self, task: str) -> DataFrame:
        require_choice("task in this report", task, list(self.table["task"].unique()))
        return table.main_metric(self.table, task)
