"""The whole job: fit and score every task on every cell, then run the controls and the causal checks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from lingprobe.activations.loader import ActivationLoader, Resources
from lingprobe.models.identity import digest
from lingprobe.models.loading import LanguageModel
from lingprobe.probing.causal import PATCHED_TASK, Pairs, ablation_scores, choose_pairs, patching_scores
from lingprobe.probing.columns import ColumnTask, build_column_task
from lingprobe.probing.controls import ON_INTACT_ACTIVATIONS, baseline_scores, ceiling_scores, random_weights_scores
from lingprobe.probing.dataset import TokenizedDataset
from lingprobe.probing.directions import MEAN_DIFFERENCE, DirectionGrid, find_directions
from lingprobe.probing.probes import Probes
from lingprobe.probing.registry import Task, UnfitTask, build_task
from lingprobe.probing.statistics import Bootstrap, Outcome, Score
from lingprobe.probing.structure import ExampleTree, TreeTask, example_trees
from lingprobe.probing.study import Extraction, Fit, Fitted, Grid, Study, StudyConfig, by_grid, in_order
from lingprobe.probing.tasks import RowTask
from lingprobe.utils.devices import download_together
from lingprobe.utils.errors import InputError
from lingprobe.utils.terminal import Stages
from lingprobe_kernels import HOST


def run_study(
    model: LanguageModel, dataset: TokenizedDataset, config: StudyConfig, resources: Resources, progress: Stages
) -> StudyResults:
    """Fit the probes to the intact model's activations, then add whatever else `config` asks for."""
    tasks, skipped = _tasks(config, dataset)
    study = _set_up(model, dataset, config, tasks, resources, progress)
    pairs, bootstrap = _patched_pairs(study, skipped), study.bootstrap
    by_task = study.map_grids(Extraction("the text", model, study.layers), partial(_probe_grid, study))
    intact = [Fitted.of(task, [part.fit for part in parts]) for task, parts in zip(tasks, by_task, strict=True)]
    scores: list[Score] = []
    ceilings = list(ceiling_scores(tasks, dataset, bootstrap))
    directions = {}
    for (task, _, outcome), parts in zip(intact, by_task, strict=True):
        scores += [*baseline_scores(task, bootstrap), *(own for own in ceilings if own.task == task.name)]
        groups = len(task.test.sentences.unique()) if isinstance(task, ColumnTask) else None
        test = partial(bootstrap.p_values, task.chance(bootstrap), sentences=groups)
        scores += outcome.scores(task.name, "probe", test=test)
        for condition in parts[0].others:
            scores += in_order([part.others[condition] for part in parts]).scores(task.name, condition)
        if parts[0].directions:
            directions[task.name] = by_grid([(part.fit.outcome.cells, part.directions) for part in parts])
    for name, control in ON_INTACT_ACTIVATIONS.items():
        for fitted, parts in zip(intact, by_task, strict=True):
            if outcomes := [found for part in parts if (found := part.controls.get(name))]:
                scores += control.scores(fitted, in_order(outcomes))
    if pairs is not None:
        scores += patching_scores(study, pairs, next(own for own in intact if own.task.name == PATCHED_TASK))
    if config.ablated or config.sweep:
        scores += ablation_scores(study, intact)
    if "random-weights" in config.controls:
        scores += study.unless_out_of_memory("The random-weights control", random_weights_scores(study, intact))
    rows, descriptions = {task.name: task.sizes for task in tasks}, {task.name: task.description for task in tasks}
    notes = dataset.notes + _notes(study) + _text_notes(study, ceilings) + study.notes
    probes = Probes.of(model, dataset, int(config.settings.seed), intact, directions, config.site)
    trees = dict(sorted(item for parts in by_task for part in parts for item in part.trees.items()))
    columns = {
        task.name: ColumnFacts(task.set, task.classes, {name: len(own.rows) for name, own in task.transfer.items()})
        for task in tasks
        if isinstance(task, ColumnTask)
    }
    left_out = dataset.text.words_without_tokens
    return StudyResults(scores, rows, descriptions, skipped, left_out, notes, probes, trees, columns)


class ColumnFacts(NamedTuple):
    """Of a table's task."""

    set: str  # that it was trained on
    classes: list[str]
    transfer_rows: dict[str, int]


@dataclass(frozen=True)
class StudyResults:
    scores: list[Score]
    rows: dict[str, tuple[int, int]]  # for each task, how many trained and how many tested
    descriptions: dict[str, str]  # of each task
    skipped: dict[str, str]  # task -> why
    words_without_tokens: int
    notes: list[str]
    probes: Probes
    trees: dict[int, list[ExampleTree]]  # what each layer's structural probe makes of a few test sentences
    columns: dict[str, ColumnFacts]


class _GridResults(NamedTuple):
    """All that one task makes of one grid of the intact model."""

    fit: Fit
    controls: dict[str, Outcome | None]
    trees: dict[int, list[ExampleTree]]
    directions: DirectionGrid | None
    others: dict[str, Outcome]  # by condition: of the mean-difference probe, and on each transfer set


def _set_up(
    model: LanguageModel,
    dataset: TokenizedDataset,
    config: StudyConfig,
    tasks: list[Task],
    resources: Resources,
    progress: Stages,
) -> Study:
    """Refuses a study that will not fit in memory or on the disk."""
    if resources.world.size > 1:
        targets = [
            part.targets.tolist() for task in tasks if isinstance(task, RowTask) for part in (task.train, task.test)
        ]
        words = [(source.word, source.text_number) for source in dataset.text.sources]
        resources.world.require_same(options=config.choices(), labels=digest(targets, words, dataset.columns))
    test, layers = dataset.test, config.layers_of(model.spec)
    groups = dataset.scored_groups or len({source.text_number for source in test})
    bootstrap = Bootstrap(groups, config.resamples, int(config.settings.seed))
    loader = ActivationLoader(model, dataset.text, dataset.training_rows, resources, config.site)
    study = Study(model, dataset, config, layers, tasks, bootstrap, loader, progress)
    later = {
        f"{config.ablation_mode} for {config.ablated}": config.ablated_layers(layers),
        f"untrained {config.settings.seed}": layers if "random-weights" in config.controls else [],
    }
    loader.require_room(study.points(layers), {name: study.points(own) for name, own in later.items() if own})
    return study


def _probe_grid(study: Study, task: Task, grid: Grid) -> _GridResults:
    fit, trees = study.probe(task, grid), {}
    asked = (item for item in ON_INTACT_ACTIVATIONS.items() if item[0] in study.config.controls)
    if isinstance(task, TreeTask) and grid.of_layers:
        probes, values = fit.probes.to(grid.values.device), grid.values[study.dataset.training_rows :]
        examples = example_trees(task, probes, values, study.dataset.test)
        trees = {cell.layer or 0: own for cell, own in zip(grid.cells, examples, strict=True)}
    controls = {name: control.measure(study, task, grid, fit) for name, control in asked}
    return _GridResults(fit, controls, trees, *_directions_and_transfer(study, task, grid, fit))


def _directions_and_transfer(
    study: Study, task: Task, grid: Grid, fit: Fit
) -> tuple[DirectionGrid | None, dict[str, Outcome]]:
    if not (isinstance(task, ColumnTask) or (isinstance(task, RowTask) and len(task.classes) == 2)):
        return None, {}
    probes, backend = fit.probes.to(grid.values.device), study.settings_for(grid.values).backend
    (train, test), directions, scored = grid.values.tensor_split([study.dataset.training_rows]), None, {}
    if len(task.classes) <= 2:
        directions, cut = find_directions(task, probes, train, backend)
        if isinstance(task, ColumnTask) and task.classes:
            scored[MEAN_DIFFERENCE] = task, cut
    if isinstance(task, ColumnTask):
        scored |= {f"transfer:{name}": (task.on(name), probes) for name in task.transfer}
    predicted = download_together([own.predict(its, test, backend) for own, its in scored.values()]) if scored else []
    facts = {name: fit.outcome.facts[name] for name in ("l2", "converged")}
    outcomes = {
        name: Outcome(grid.cells, own.measure(answers, study.bootstrap), {} if name == MEAN_DIFFERENCE else facts)
        for (name, (own, _)), answers in zip(scored.items(), predicted, strict=True)
    }
    return directions and directions.to(HOST), outcomes


def _tasks(config: StudyConfig, dataset: TokenizedDataset) -> tuple[list[Task], dict[str, str]]:
    tasks: list[Task] = []
    skipped, train, test = {}, dataset.train, dataset.test
    for name in config.tasks:
        try:
            if name in dataset.columns:
                tasks.append(build_column_task(name, dataset.columns[name], dataset))
            else:
                tasks.append(build_task(name, train, test, config.options, int(config.settings.seed)))
        except UnfitTask as reason:
            skipped[name] = str(reason)
    if not tasks:
        raise InputError("no task can run. " + "; ".join(f"{name}: {why}" for name, why in skipped.items()))
    return tasks, skipped


def _patched_pairs(study: Study, skipped: dict[str, str]) -> Pairs | None:
    if not study.config.patched:
        return None
    if PATCHED_TASK in skipped:
        raise InputError(f"patching needs the {PATCHED_TASK} task, which cannot run: {skipped[PATCHED_TASK]}")
    (task,) = (task for task in study.tasks if isinstance(task, RowTask) and task.name == PATCHED_TASK)
    return choose_pairs(task, study.random())


def _notes(study: Study) -> list[str]:
    notes = []
    if study.config.heads and study.model.spec.why_no_heads:
        notes.append(f"Some layers have no heads to probe: {study.model.spec.why_no_heads}")
    if not study.model.trained:
        notes.append("No checkpoint was given: the weights are random, and the scores say nothing of a trained model")
    if (study.config.ablated or study.config.sweep) and study.model.loss is None:
        notes.append("The model gives no next-token loss, so no change in it is reported")
    return notes


def _text_notes(study: Study, ceilings: list[Score]) -> list[str]:
    text, train, test = study.dataset.text, study.dataset.train, study.dataset.test
    words, notes = "Texts" if (table := study.dataset.table) and not table.per_word else "Words", []
    tested = {source.sentence: source.text_number for source in test}
    if repeats := sum(number <= train[-1].sentence for number in tested.values()):  # a table counts its own
        notes.append(
            f"{repeats:,} of {len(tested):,} test sentences also occur in training, which can raise the scores"
        )
    if text.words_sharing_tokens:
        notes.append(f"Words that share a token with a neighbour: {text.words_sharing_tokens:,}")
    if text.unknown_words:
        notes.append(f"{words} that the model sees, wholly or in part, as its unknown token: {text.unknown_words:,}")
    if ceilings:
        notes.append(f"The ceiling is the best score that those {words.lower()} leave possible: {_listed(ceilings)}")
    if lower := list(ceiling_scores(study.tasks, study.dataset, study.bootstrap, unknown_alike=True)):
        notes.append(f"Only context tells unknown {words.lower()} apart; without it the best is {_listed(lower)}")
    for task in study.tasks:
        if isinstance(task, RowTask) and task.classes and (unseen := int((task.test.targets < 0).sum())):
            notes.append(f"{task.name}: test rows that count as missed because training lacks their class: {unseen:,}")
        if isinstance(task, ColumnTask) and len(task.classes) == 2:
            parts = [("its test rows", task.test), *task.transfer.items()]
            if lone := [name for name, own in parts if not {0, 1} <= set(own.targets.tolist())]:
                notes.append(f"{task.name} has no AUROC or recall where a class is missing: {', '.join(lone)}")
    return notes


def _listed(scores: list[Score]) -> str:
    return ", ".join(f"{score.task} {score.value:.3f}" for score in scores)
