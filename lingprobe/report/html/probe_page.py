"""What report.html shows of each task."""

from collections.abc import Mapping
from typing import NamedTuple

from pandas import DataFrame

from lingprobe.probing.structure import ExampleTree, TreeTask
from lingprobe.report.causal_sections import ablation_sections, patching_sections
from lingprobe.report.html.curves import Curves, layer_curves
from lingprobe.report.html.grids import Grid, score_grid, sweep_grid
from lingprobe.report.html.rendering import fragment
from lingprobe.report.html.trees import TreeDrawing, tree_drawing
from lingprobe.report.layout import LEGEND, Section, estimate, metric_name, number
from lingprobe.report.probe_sections import best_head_sections, control_sections, layer_sections, specificity_sections
from lingprobe.report.table import baseline_rows, best_heads, layer_rows, main_metric, probed_tasks

_QUESTIONS = {
    "pos": "Each word's part of speech.",
    "pos-ambiguous": "The part of speech of words that have several, which takes their context.",
    "identity": "Which of the commonest words this is: how much of the word itself is kept.",
    "depth": "How many edges lie between a word and its sentence's root.",
    "structure": "The share of dependency edges that the distances between words recover.",
    "deprel": "Each word's relation to its head.",
    "xpos": "Each word's language-specific tag.",
    "valence": "Whether a listed word is positive or negative.",
    "label": "Each text's label.",
    "lm-loss": "The model's own loss in predicting the test text's next token.",
}


class TaskView(NamedTuple):
    name: str
    question: str
    sizes: tuple[int, int] | None
    curves: Curves | None
    heads: Grid | None
    sweep: Grid | None
    deepest: int
    trees: dict[int, list[TreeDrawing]]  # the best layer's, then layer 0's
    sections: list[Section]
    folded: list[Section]


def probe_fragment(table: DataFrame, trees: Mapping[int, list[ExampleTree]], **facts: object) -> str:
    tasks = [_task_view(table, task, trees if task == TreeTask.name else {}) for task in table["task"].unique()]
    others = [*specificity_sections(table), *patching_sections(table)]
    legend = LEGEND if table["ci_low"].notna().any() else ""
    return fragment("probe.html", summary=_summary(table), tasks=tasks, others=others, legend=legend, **facts)


def _task_view(table: DataFrame, task: str, trees: Mapping[int, list[ExampleTree]]) -> TaskView:
    rows, main, probed = table[table["task"] == task], main_metric(table, task), task in probed_tasks(table)
    shown = dict.fromkeys([_best_layer(main), 0]) if trees else {}
    ablations = list(ablation_sections(task, main))
    details = [*layer_sections(task, rows), *control_sections(task, rows)]
    return TaskView(
        name=task,
        question=_QUESTIONS.get(task, f"The feature {task.removeprefix('feat:')} of the words that have it."),
        sizes=(rows["train_rows"].iloc[0], rows["test_rows"].iloc[0]) if probed else None,
        curves=layer_curves(main),
        heads=score_grid(main),
        sweep=sweep_grid(main),
        deepest=main["layer"].max(),
        trees={layer: list(map(tree_drawing, trees[layer])) for layer in shown},
        sections=list(best_head_sections(task, main)) if probed else ablations,
        folded=details + ablations if probed else [],
    )


def _summary(table: DataFrame) -> list[dict[str, tuple[str, str]]]:
    """For each task and column, a figure and what it is of."""
    lines = []
    for task in probed_tasks(table):
        rows = main_metric(table, task)
        metric, layers, baselines = rows["metric"].iloc[0], layer_rows(rows), baseline_rows(rows)["value"]
        ceiling, baselines = baselines.get("ceiling"), baselines.drop("ceiling", errors="ignore")
        layer, baseline = _best_layer(rows), baselines.fillna(-float("inf")).idxmax()
        line = {
            "task": (task, metric_name(metric)),
            "best baseline": (number(baselines[baseline], metric), baseline),
            "embeddings": (number(layers.at[0, "value"], metric), "layer 0"),
            "best layer": (estimate(layers.loc[layer]), f"layer {layer}"),
        }
        if not (heads := best_heads(rows).assign(metric=metric)).empty:
            line["best head"] = estimate(heads.iloc[0]), f"head {heads.at[0, 'layer']},{heads.at[0, 'head']}"
            if table["beats_baseline"].notna().any():
                line["heads above chance"] = str(heads["beats_baseline"].sum()), f"of {len(heads)}"
        if ceiling is not None:
            line["best possible"] = number(ceiling, metric), "ceiling"
        lines.append(line)
    columns = dict.fromkeys((column for line in lines for column in line), ("", ""))
    return [columns | line for line in lines]


def _best_layer(rows: DataFrame) -> int:
    """On held-out training rows."""
    return int(layer_rows(rows)["validation"].fillna(-float("inf")).idxmax())
