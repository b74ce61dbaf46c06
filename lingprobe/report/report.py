"""`Report`, which `probe` returns, and the folder that it writes.

A rerun replaces the report's own files, all together, and touches no other. Its page says what it takes to repeat
the run: the command, the input files and the software.
"""

import hashlib
import os
import platform
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from pandas import DataFrame
from rich.console import Console

from lingprobe import __version__, defaults
from lingprobe.data.tables import is_path, named_sets
from lingprobe.models.identity import Signatures
from lingprobe.models.interventions import parse_heads
from lingprobe.probing.causal import LOSS_TASK, SWEEP
from lingprobe.probing.pipeline import StudyResults
from lingprobe.probing.probe_files import PROBES_FILE
from lingprobe.probing.structure import ExampleTree, TreeTask
from lingprobe.report import MAKER, fragment, machine_line, spelled, terminal, whole_page
from lingprobe.report.figures import (
    Curves,
    Matrix,
    TileGrid,
    TreeDrawing,
    heatmap_png,
    layer_curves,
    score_grid,
    sweep_grid,
    transfer_tiles,
    tree_drawing,
)
from lingprobe.report.tables import (
    LEGEND,
    Section,
    ablation_sections,
    best_head_sections,
    best_heads,
    best_layer,
    chance_level,
    control_sections,
    head_grid,
    layer_sections,
    main_metric,
    patching_sections,
    probed_tasks,
    results_table,
    specific_heads,
    specificity_sections,
    summary,
    unconverged,
)
from lingprobe.report.transfer import (
    Tasks,
    below_chance_notes,
    by_layer_sections,
    families,
    matrix_rows,
    transfer_matrix,
)
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.files import require_writable, staged, write_whole

RESULTS, PAGE = "results.csv", "report.html"
# What each file says of itself near its start. Pages and pictures name their maker; a picture that the
# folder's results.csv accounts for need not.
_MARKS = {RESULTS: b"task,condition,layer,head,metric", PROBES_FILE: b"lingprobe-probes"}
_START_BYTES = 2**22

_LOSS_DESCRIPTION = "The model's own loss in predicting the test text's next token."
_PACKAGES = ("torch", "transformers", "triton", "numba", "numpy", "spacy")
_SETS, _STAND_IN = ("data", "test", "transfer"), "TABLE.parquet"
_WITHOUT_EFFECT_ON_SCORES = ("out", "progress", "distributed", "memory", "cache")


class Report:
    """`table` holds the rows of results.csv, and `probes` the fitted probes.

    `skipped` maps each task that could not run to the reason; `notes` lists that and every other warning.
    `settings` holds the arguments of `probe` that repeat the run, and `versions` the software that ran it.
    `backend` names the back end that fitted the probes.
    A notebook shows a report as the page that `save` writes.
    """

    __module__ = "lingprobe"

    def __init__(
        self, model: str, corpus: str, results: StudyResults, settings: dict[str, object], backend: str
    ) -> None:
        self.model, self.corpus, self.settings, self.backend = model, corpus, settings, backend
        self._title = model if settings["site"] == defaults.SITE else f"{model} ({settings['site']})"
        self._signature = str(cast(Signatures, results.probes.stored.signatures).final)
        self._was_in_memory = isinstance(settings["model"], tuple | list)
        if self._was_in_memory:  # it may have changed since it was loaded under this name
            self.settings = settings | {"model": model, "signature": self._signature}
        self.table = results_table(results)
        self.versions, self._checksums = versions(settings["device"]), checksums(settings)
        self.probes, self._trees, self._columns = results.probes, results.trees, results.columns
        self._descriptions = results.descriptions | {LOSS_TASK: _LOSS_DESCRIPTION}
        self.skipped = results.skipped
        self.words_without_tokens = results.words_without_tokens
        self.notes = results.notes + [f"{task} was skipped: {reason}" for task, reason in self.skipped.items()]
        if self.words_without_tokens:
            self.notes.append(f"Words left out because they got no token of their own: {self.words_without_tokens:,}")
        self.notes += below_chance_notes(self.table, self._columns)
        if unfinished := unconverged(self.table):
            self.notes.append(f"{unfinished} probes did not converge, and may score too low; see results.csv")

    def __repr__(self) -> str:
        return f"<Report of {self.model} on {self.corpus}: {', '.join(probed_tasks(self.table))}>"

    def _repr_html_(self) -> str:
        checked = self.settings | {"signature": self._signature} | ({"model": "MODEL"} if self._was_in_memory else {})
        machine = {name: spelled(self.settings[name]) for name in ("device", "dtype")}
        run = {"command": command_parts(checked), "was_in_memory": self._was_in_memory}
        run["tables_in_memory"] = not all(map(is_path, _all_sets(self.settings)))
        run["versions"] = {"back end": self.backend} | machine | self.versions
        facts = {"model": self._title, "corpus": self.corpus, "notes": self.notes, "checksums": self._checksums}
        return probe_fragment(self.table, self._descriptions, self._trees, self._columns, **facts, **run)

    def grid(self, task: str) -> DataFrame:
        """The heads' accuracy, R² or UUAS, with layers down and heads across."""
        return head_grid(self._rows(task))

    def causal_grid(self, task: str) -> DataFrame:
        """The same for what ablating each head changes: the deepest layer's score, or for "lm-loss" the loss."""
        if (grid := head_grid(self._rows(task), SWEEP, "change")).empty:
            raise InputError('the causal grid comes from ablate="all"')
        return grid

    def transfer(self, layer: int | None = None, metric: str | None = None, task: str | None = None) -> DataFrame:
        """Each training set's probe, down, scored on each set, across. On its own set it has the test rows' score.

        `metric` is "auroc" for two classes, "balanced_accuracy" for more and "spearman" for numbers, unless given.
        Without `layer`, each probe is of its best layer on held-out training rows; `attrs["layers"]` says which.
        With several columns, `task` picks one, such as "label:COLUMN"; without it, there is a row for every task.
        """
        return transfer_matrix(self.table, self._columns, layer, metric, task)

    def best_heads(self, task: str) -> DataFrame:
        """The heads with their test scores, the best on held-out training rows first."""
        return best_heads(self._rows(task))

    def specific_heads(self) -> DataFrame:
        """The heads that beat the majority baseline on pos-ambiguous, most syntax-specific first."""
        return specific_heads(self.table)

    def show(self, console: Console | None = None, *, full: bool = False) -> None:
        """Print any checks that were asked for, the notes, and last each task's best layer and head.

        With `full`, every layer's scores and the grids of heads come first.
        """
        machine = machine_line(self.backend, self.settings["device"], self.settings["dtype"])
        title = f"{self._title} on {self.corpus}"
        terminal.show(console or Console(), title, machine, self.table, self._columns, self.notes, full)

    def save(self, folder: str | Path) -> None:
        """Write results.csv, report.html, probes.safetensors and a heatmap, TASK.png, for each task."""
        pictured = self.table.loc[self.table["layer"].notna(), "task"].unique()
        require_report_folder(Path(folder), pictured)
        with staged(Path(folder)) as stage:
            write_whole(stage / RESULTS, self.table.to_csv(index=False, lineterminator="\n").encode())
            write_whole(stage / PAGE, whole_page(f"Probes of {self._title}", self._repr_html_()).encode())
            self.probes.save(stage / PROBES_FILE)
            for task in pictured:
                write_whole(stage / picture_name(task), heatmap_png(self._rows(task), self._title))

    def _rows(self, task: str) -> DataFrame:
        require_choice("task in this report", task, list(self.table["task"].unique()))
        return main_metric(self.table, task)


def picture_name(task: str) -> str:
    """Windows allows no colon in a file's name. A column's name may hold anything, and must still get its own file."""
    plain = re.sub(r"[^\w@.\[\]-]", "_", spelling := task.replace(":", "-"))[:60]
    return (
        f"{plain}.png" if plain == spelling else f"{plain}-{hashlib.sha256(ascii(task).encode()).hexdigest()[:6]}.png"
    )


def require_report_folder(folder: Path, tasks: Iterable[str]) -> None:
    """Fail now if a report of these tasks cannot go there, or would replace a file that no report wrote."""
    require_writable(folder)
    earlier = re.findall(rb"(?m)^([\w:\[\]-]+),(?:probe|intact),", _start(folder / RESULTS))
    its_pictures = {picture_name(task.decode()) for task in earlier}
    for name in sorted({RESULTS, PROBES_FILE, PAGE, *map(picture_name, tasks)} - its_pictures):
        if (folder / name).exists() and _MARKS.get(name, MAKER.encode()) not in _start(folder / name):
            raise InputError(f"cannot write to {folder}: its {name} is not from a report; choose another folder")


def _start(path: Path) -> bytes:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(_START_BYTES)


def command_parts(settings: Mapping[str, Any]) -> list[str]:
    """`lingprobe probe`, then each option with its value, quoted for a shell. Defaults are spelled out too."""
    given = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT_ON_SCORES}
    if given["device_map"] is not None:  # the command takes a strategy's name, and no device beside it
        given |= {"device": None, "device_map": given["device_map"] if isinstance(given["device_map"], str) else "auto"}
    elif torch.device(given["device"]).type == "cuda":  # the default where there is one; another machine may have none
        given["device"] = None
    given["signature"] = given.pop("signature")  # last, since it is long
    return ["lingprobe probe", *(shlex.join(words) for name in given for words in _options(name, given[name]))]


def _options(name: str, value: Any) -> Iterator[list[str]]:
    flag = "--" + name.replace("_", "-")
    if name in ("ablate", "patch"):
        heads, sweep = parse_heads(name, value)
        yield from ([flag, str(head)] for head in [*heads, *["all"] * sweep])
    elif name == "heads":
        yield from [] if value else [["--no-heads"]]
    elif isinstance(value, bool | None):
        yield from [[flag]] if value else []
    elif name in _SETS:
        files = {key: os.fspath(own) if is_path(own) else _STAND_IN for key, own in named_sets(value, name).items()}
        words = [file if Path(file).stem == key else f"{key}={file}" for key, file in files.items()]
        yield from [[flag, *words]] if words else []
    elif name == "role" and value == defaults.ROLE:
        return
    elif name == "valence" or (name.endswith("_column") and not isinstance(value, str | int)):
        yield [flag, *map(str, value)]
    elif name == "layers":
        yield [flag, ",".join(str(int(layer)) for layer in value) or "0"]
    elif name in ("tasks", "controls") and not isinstance(value, str):
        yield from [[flag, ",".join(value)]] if len(value) else []
    else:
        yield [flag, spelled(value)]


def versions(device: Any) -> dict[str, str]:
    found = {"lingprobe": __version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    gpu = f", {torch.cuda.get_device_name(device)}" if torch.device(device).type == "cuda" else ""
    return found | {"machine": f"{platform.system()} {platform.machine()}{gpu}"}


def _all_sets(settings: Mapping[str, Any]) -> list[Any]:
    return [own for name in _SETS for own in named_sets(settings[name], name).values()]


def checksums(settings: Mapping[str, Any]) -> dict[str, str]:
    """The SHA-256 of each file of text. A pipe cannot be read again, and has none."""
    found = {}
    for path in filter(is_path, (*_all_sets(settings), *(settings["valence"] or ()))):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                found[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


class TaskView(NamedTuple):
    name: str
    question: str
    sizes: tuple[int, int] | None
    curves: list[Curves]
    heads: TileGrid | None
    sweep: TileGrid | None
    deepest: int
    trees: dict[int, list[TreeDrawing]]  # the best layer's, then layer 0's
    sections: list[Section]
    folded: list[Section]


def probe_fragment(
    table: DataFrame,
    descriptions: Mapping[str, str],
    trees: Mapping[int, list[ExampleTree]],
    columns: Tasks,
    **facts: object,
) -> str:
    tasks = [
        _task_view(table, task, descriptions[task], trees if task == TreeTask.name else {}, columns)
        for task in table["task"].unique()
    ]
    others = [*specificity_sections(table), *patching_sections(table)]
    legend = LEGEND if table["ci_low"].notna().any() else ""
    facts["matrices"] = [_matrix(table, family, own) for family, own in families(columns).items()]
    return fragment("probe.html", summary=summary(table), tasks=tasks, others=others, legend=legend, **facts)


def _matrix(table: DataFrame, family: str, tasks: Tasks) -> Matrix:
    lines = matrix_rows(table, tasks)
    return transfer_tiles(family, lines, chance_level(lines["metric"].iloc[0], next(iter(tasks.values()))))


def _task_view(
    table: DataFrame, task: str, description: str, trees: Mapping[int, list[ExampleTree]], columns: Tasks
) -> TaskView:
    rows, main, probed = table[table["task"] == task], main_metric(table, task), task in probed_tasks(table)
    shown = [layer for layer in dict.fromkeys([best_layer(main), 0]) if layer in trees] if trees else []
    ablations = list(ablation_sections(task, main))
    details = [*layer_sections(task, rows), *control_sections(task, rows)]
    details += by_layer_sections(task, rows, columns[task]) if task in columns else []
    drawn = (own for own in (rows[rows["metric"] == "auroc"], main) if len(own))
    return TaskView(
        name=task,
        question=description,
        sizes=(rows["train_rows"].iloc[0], rows["test_rows"].iloc[0]) if probed else None,
        curves=list(filter(None, map(layer_curves, drawn))),
        heads=score_grid(main),
        sweep=sweep_grid(main),
        deepest=main["layer"].max(),
        trees={layer: list(map(tree_drawing, trees[layer])) for layer in shown},
        sections=list(best_head_sections(task, main)) if probed else ablations,
        folded=details + ablations if probed else [],
    )
