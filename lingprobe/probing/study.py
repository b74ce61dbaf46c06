"""The whole job: fit and score every task on every cell, then run the controls and the causal checks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from lingprobe.errors import InputError
from lingprobe.models.language_model import LanguageModel
from lingprobe.probing.ablation import ablation_scores
from lingprobe.probing.baselines import baseline_scores
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.code_length import code_length_scores
from lingprobe.probing.controls import random_projection_scores, random_weights_scores, selectivity_scores
from lingprobe.probing.material import Material
from lingprobe.probing.patching import PATCHED_TASK, Pairs, choose_pairs, patching_scores
from lingprobe.probing.plan import Plan
from lingprobe.probing.probes import Probes
from lingprobe.probing.scores import Score
from lingprobe.probing.structure import TreeTask, build_tree_task
from lingprobe.probing.tasks import Task, UnfitTask, build_task
from lingprobe.probing.workbench import Fitted, Grid, Progress, Workbench


@dataclass(frozen=True)
class Findings:
    scores: list[Score]
    rows: dict[str, tuple[int, int]]  # for each task, how many trained and how many tested
    skipped: dict[str, str]  # task -> why
    words_without_tokens: int
    notes: list[str]
    probes: Probes


def run_study(model: LanguageModel, material: Material, plan: Plan, progress: Progress) -> Findings:
    tasks, skipped = _tasks(plan, material)
    test = material.test
    bootstrap = Bootstrap(test[-1].sentence - test[0].sentence + 1, plan.resamples, int(plan.settings.seed))
    bench = Workbench(model, material, plan, plan.layers_of(model.anatomy), bootstrap, progress)
    pairs = _patched_pairs(bench, tasks, skipped)
    grids = bench.read("reading the text", model, bench.layers)
    intact = [bench.probe(f"probing {task.name}", task, grids) for task in tasks]
    scores: list[Score] = []
    for task, _, outcome in intact:
        scores += baseline_scores(task, bootstrap)
        scores += outcome.scores(task.name, "probe", test=partial(bootstrap.p_values, task.chance(bootstrap)))
    scores += _checks_on_activations(bench, grids, intact, pairs)
    probes = Probes.of(model, material.pool, int(plan.settings.seed), [grid.cells for grid in grids], intact)
    del grids  # what follows reads the text again, and needs the room
    if plan.ablated or plan.sweep:
        scores += ablation_scores(bench, intact)
    if "random-weights" in plan.controls:
        scores += random_weights_scores(bench, intact)
    rows = {task.name: task.sizes for task in tasks}
    return Findings(scores, rows, skipped, material.text.words_without_tokens, material.notes + _notes(bench), probes)


def _tasks(plan: Plan, material: Material) -> tuple[list[Task | TreeTask], dict[str, str]]:
    tasks: list[Task | TreeTask] = []
    skipped, train, test = {}, material.train, material.test
    for name in plan.tasks:
        try:
            if name == TreeTask.name:
                tasks.append(build_tree_task(train, test, int(plan.settings.seed)))
            else:
                tasks.append(build_task(name, train, test, plan.options))
        except UnfitTask as reason:
            skipped[name] = str(reason)
    if not tasks:
        raise InputError("no task can run. " + "; ".join(f"{name}: {why}" for name, why in skipped.items()))
    return tasks, skipped


def _patched_pairs(bench: Workbench, tasks: list[Task | TreeTask], skipped: dict[str, str]) -> Pairs | None:
    if not bench.plan.patched:
        return None
    if PATCHED_TASK in skipped:
        raise InputError(f"patching needs the {PATCHED_TASK} task, which cannot run: {skipped[PATCHED_TASK]}")
    (task,) = (task for task in tasks if isinstance(task, Task) and task.name == PATCHED_TASK)
    return choose_pairs(task, bench.random())


def _checks_on_activations(
    bench: Workbench, grids: list[Grid], intact: list[Fitted], pairs: Pairs | None
) -> Iterator[Score]:
    if "selectivity" in bench.plan.controls:
        yield from selectivity_scores(bench, grids, intact)
    if "code-length" in bench.plan.controls:
        yield from code_length_scores(bench, grids, intact)
    if "random-projection" in bench.plan.controls:
        yield from random_projection_scores(bench, grids[0], intact)
    if pairs is not None:
        (ambiguous,) = (fitted for fitted in intact if fitted.task.name == PATCHED_TASK)
        for head in bench.plan.patched:
            yield from patching_scores(bench, head, pairs, ambiguous, grids[0])


def _notes(bench: Workbench) -> list[str]:
    notes = []
    if not bench.model.trained:
        notes.append("No checkpoint was given: the weights are random, and the scores say nothing of a trained model")
    if (bench.plan.ablated or bench.plan.sweep) and bench.model.loss is None:
        notes.append("The model gives no next-token loss, so no change in it is reported")
    return notes
