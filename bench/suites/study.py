"""The parts of a study beyond linear probes, and training an attribute head."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import Tensor

from bench import ewt
from bench.peers.structural import adam_loop
from bench.rows import OURS, Cases, Row
from bench.timing import shared_folder, timed
from lingprobe import defaults
from lingprobe.data.conllu import SAMPLE_CORPUS, read_conllu
from lingprobe.data.labelled import read_labelled
from lingprobe.decoding.model import open_causal_model
from lingprobe.linear.grid import SolverSettings
from lingprobe.linear.structural import DISTANCE, fit_maps
from lingprobe.models.capture import Batch, HookPoint, capture
from lingprobe.models.interventions import Head, replacing, run_variants
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import encode
from lingprobe.probing.dataset import Files
from lingprobe.probing.registry import TaskOptions, build_task
from lingprobe.probing.statistics import Bootstrap
from lingprobe.probing.structure import TreeProbes, build_tree_task, chain
from lingprobe.probing.tasks import RowTask
from lingprobe.steering.classifier import fit_head, text_states


def cases(device: torch.device) -> Cases:
    measures = {"intervals": intervals, "ablation sweep": sweep, "attribute head": head, "structure": structure}
    return {case: partial(measure, case, device) for case, measure in measures.items()}


def intervals(case: str, device: torch.device) -> Iterator[Row]:
    """Scoring made-up predictions of every default task on GPT-2's cells and EWT test."""
    text, cells = ewt.dataset(), sum(ewt.GRIDS.values())
    options = TaskOptions(defaults.AMBIG_MIN)
    tasks = [cast(RowTask, build_task(name, text.train, text.test, options)) for name in defaults.TASKS]
    guesses = [task.test.targets[torch.randint(task.sizes[1], (task.sizes[1], cells))] for task in tasks]

    def score(resamples: int) -> None:
        bootstrap = Bootstrap(text.test[-1].sentence - text.test[0].sentence + 1, resamples, 0)
        for task, guess in zip(tasks, guesses, strict=True):
            task.measure(guess, bootstrap)

    for resamples in (defaults.RESAMPLES, 0):
        seconds, megabytes, _ = timed(partial(score, resamples), device, 2)
        yield Row(case, f"{OURS}, {resamples:,} resamples", seconds, megabytes=megabytes)


def sweep(case: str, device: torch.device) -> Iterator[Row]:
    """Each head of GPT-2's layers 3 and 10 ablated in turn, with the loss, on 20 sentences of the sample."""
    model = open_model(defaults.MODEL, device, with_loss=True)
    text = encode(read_conllu(SAMPLE_CORPUS)[:20], model.tokenizer, model.spec, defaults.POOL)

    def zeroing(head: Head, batch: Batch) -> Any:
        return replacing(model.spec, head, torch.zeros(()))

    def losses(reuse: bool) -> Tensor:
        found = []
        for layer in (3, 10):
            edits = [partial(zeroing, Head(layer, head)) for head in range(1, 13)]
            found.append(
                run_variants(model, text, edits, layer if reuse else 1, [HookPoint(12)], model.loss, lambda rows: None)
            )
        return torch.cat([variants.losses for variants in found])

    ours, whole = (timed(partial(losses, reuse), device) for reuse in (True, False))
    yield Row(case, OURS, ours.seconds, megabytes=ours.megabytes, error=float((ours.result - whole.result).abs().max()))
    yield Row(case, "every layer run again", whole.seconds, megabytes=whole.megabytes)


def head(case: str, device: torch.device) -> Iterator[Row]:
    """The five classes of every fifth sentence of SST, from GPT-2's mean states, with five-fold cross-validation."""
    training, testing = (read_labelled(shared_folder() / f"data/sst/{part}.tsv")[::5] for part in ("train", "test"))
    rows, count = training + testing, len(training)
    states = text_states(open_causal_model(defaults.MODEL, device, None, "torch"), [row.text for row in rows]).cpu()
    classes = sorted({row.label for row in rows})
    labels = torch.tensor([classes.index(row.label) for row in rows])
    fit_head(states[:100], labels[:100], torch.arange(100), l2=1)  # loads the compiled code
    methods = {
        OURS: partial(fit_head, groups=torch.arange(count)),
        "LogisticRegressionCV": make_pipeline(StandardScaler(), LogisticRegressionCV()).fit,
    }
    for method, fit in methods.items():
        # One thread is scikit-learn's quickest.
        with threadpool_limits(None if method == OURS else 1), warnings.catch_warnings(action="ignore"):
            seconds, megabytes, fitted = timed(partial(fit, states[:count], labels[:count]), states.device)
        yield Row(case, method, seconds, megabytes=megabytes, score=fitted.score(states[count:], labels[count:]))


def structure(case: str, device: torch.device) -> Iterator[Row]:
    """bert-base-cased, layer 7, mean pooling, EWT train to test. The score is UUAS."""
    model = open_model("google-bert/bert-base-cased", device)
    dataset = Files(ewt.treebank("train"), ewt.treebank("test"), defaults.SPACY_MODEL).dataset(model, "mean", 0)
    values = capture(model.network, model.spec, dataset.text, [7], with_heads=False).layers
    train, test = values.tensor_split([dataset.training_rows])
    task = build_tree_task(dataset.train, dataset.test, 0)
    kept, held = ([parses.trees.to(device) for parses in part] for part in (task.kept, task.held))
    once = Bootstrap(len({source.sentence for source in dataset.test}), 0, 0)

    def distance_alone(weights: Tensor) -> TreeProbes:
        return TreeProbes(weights, weights, torch.ones(1), torch.ones(1))

    def row(method: str, seconds: float | None, draws: dict[str, Tensor], metrics: int) -> Row:
        uuas, *others = ((name, own.item()) for name, own in list(draws.items())[:metrics])
        return Row(case, method, seconds, score=uuas[1], note=", ".join(f"{name} {own:.3f}" for name, own in others))

    methods: dict[str, Callable[[], TreeProbes]] = {
        OURS: lambda: distance_alone(fit_maps(train, kept, held, [DISTANCE], SolverSettings())[0].weights),
        f"{OURS}, with the depth probe": partial(task.fit, train, SolverSettings()),
        "Adam loop": lambda: distance_alone(adam_loop(task, train[:, 0])[None]),
    }
    for method, fit in methods.items():
        seconds, _, probes = timed(fit, device)
        yield row(method, seconds, task.evaluate(probes, test, once), 4 if "depth" in method else 2)
    yield row("the chain baseline", None, task.measure(chain, once), 4)
