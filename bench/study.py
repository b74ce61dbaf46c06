"""The figures of docs/study-performance.md: `python -m bench.study [CASE ...]`."""

import argparse
import os
import tempfile
from collections.abc import Callable
from cProfile import Profile
from functools import partial
from pathlib import Path
from pstats import Stats
from typing import Any

import torch

from bench import original_script, simulations
from bench.structural_baseline import adam_loop
from bench.timing import machine, shared_folder, timed
from lingprobe import defaults, probe
from lingprobe.corpus.conllu import SAMPLE_CORPUS, read_conllu
from lingprobe.models.batches import Batch
from lingprobe.models.capture import capture
from lingprobe.models.encoding import encode
from lingprobe.models.interventions import Head, replacing, run_variants
from lingprobe.models.language_model import open_model
from lingprobe.models.loading import resolve_device
from lingprobe.probing.bootstrap import Bootstrap
from lingprobe.probing.material import Files
from lingprobe.probing.structure import TreeProbes, build_tree_task, chain
from lingprobe.solvers.settings import Settings
from lingprobe.solvers.structural import DISTANCE, fit_maps


def original() -> None:
    """Rows, labels and scores beside ling_probe.py's."""
    script = shared_folder() / "originals/ling_probe.py"
    with tempfile.TemporaryDirectory() as folder:
        environment, checkpoint = original_script.prepare_example(Path(folder), steps=150)
        os.environ.update(environment)
        rows = original_script.own_rows(checkpoint, defaults.SEQUENCES)
        print("| Options | l2 | Same rows, labels and split | pos, less the script's | depth |\n|---|---|---|---|---|")
        for options in ((), ("--ablate", "2,1")):
            theirs, scores = original_script.run_original(script, checkpoint, defaults.SEQUENCES, *options)
            for l2 in (original_script.scripts_penalty(rows), "auto"):
                gaps = original_script.own_scores(checkpoint, l2, *options) - scores
                spans = (f"{gaps[task].min():+z.3f} to {gaps[task].max():+z.3f} |" for task in gaps)
                print(f"| {' '.join(options)} | {l2:.4} | {rows.equals(theirs)}, {len(rows):,} |", *spans)


def structure() -> None:
    """bert-base-cased, layer 7, mean pooling, EWT train to test."""
    model, files = open_model("google-bert/bert-base-cased"), shared_folder() / "data/ud"
    corpus = Files(files / "en_ewt-ud-train.conllu", files / "en_ewt-ud-test.conllu", [], defaults.SPACY_MODEL)
    material = corpus.material(model, "mean", 0)
    values = capture(model.network, model.anatomy, material.text, [7], with_heads=False).layers
    train, test = values[: material.training_rows], values[material.training_rows :]
    task = build_tree_task(material.train, material.test, 0)
    kept, held = ([parses.trees.to(values.device) for parses in part] for part in (task.kept, task.held))

    def distance_alone(weights: torch.Tensor) -> TreeProbes:
        return TreeProbes(weights, weights, torch.ones(1), torch.ones(1))

    def ours() -> TreeProbes:
        return distance_alone(fit_maps(train, kept, held, [DISTANCE], Settings())[0].weights)

    methods: dict[str, tuple[Callable[[], TreeProbes], int]] = {
        "lingprobe, distance": (ours, 3),
        "Adam loop, distance": (lambda: distance_alone(adam_loop(task, train[:, 0])[None]), 1),
        "lingprobe, distance and depth": (partial(task.fit, train, Settings()), 1),
    }
    once = Bootstrap(len({source.sentence for source in material.test}), 0, 0)
    print("| Method | Seconds | UUAS | Distance Spearman | Root accuracy | Norm Spearman |\n|---|---|---|---|---|---|")
    for name, method in methods.items():
        seconds, probes = timed(*method)
        scores = [f"{draws.item():.3f}" for draws in task.evaluate(probes, test, once).values()]
        print(f"| {name} | {seconds:.1f} |", " | ".join(scores if "depth" in name else [*scores[:2], "", ""]), "|")
    print("| chain | |", *(f"{draws.item():.3f} |" for draws in task.measure(chain, once).values()))


def intervals() -> None:
    """The default job on GPT-2. Runs differ by more than intervals cost, so their code is also timed by itself."""
    print("| Resamples | Seconds | Of those, in scoring and statistics |\n|---|---|---|")
    probe(layers=[0], tasks="pos")  # loads the compiled code
    for resamples in (0, defaults.RESAMPLES):
        with Profile(builtins=False) as profile:
            seconds, _ = timed(partial(probe, resamples=resamples))
        times = vars(Stats(profile))["stats"]
        spent = sum(
            figures[3]
            for (file, _, name), figures in times.items()
            if (Path(file).name, name)
            in {("tasks.py", "measure"), ("scores.py", "scores"), ("bootstrap.py", "__init__")}
        )
        print(f"| {resamples} | {seconds:.1f} | {spent:.2f} |")


def sweep() -> None:
    """Each of GPT-2's 144 heads ablated in turn, with the loss, on 20 sentences of the sample."""
    model = open_model(defaults.MODEL, with_loss=True)
    text = encode(read_conllu(SAMPLE_CORPUS)[:20], model.tokenizer, model.anatomy, defaults.POOL)

    def zeroing(head: Head, batch: Batch) -> Any:
        return replacing(model.anatomy, head, torch.zeros(()))

    def losses(reuse: bool) -> torch.Tensor:
        found = []
        for layer in range(1, 13):
            edits = [partial(zeroing, Head(layer, head)) for head in range(1, 13)]
            found.append(run_variants(model, text, edits, layer if reuse else 1, [12], model.loss, lambda rows: None))
        return torch.cat([variants.losses for variants in found])

    (quick, reused), (slow, whole) = (timed(partial(losses, reuse)) for reuse in (True, False))
    print(f"{len(text.sources)} words: {quick:.0f} s, against {slow:.0f} s; same losses: {torch.equal(reused, whole)}")


def statistics() -> None:
    """Coverage of the 95% intervals on 2,000 simulated test sets of each size, and false alarms on shuffled labels."""
    print("| Test sentences |", *(f"{metric} |" for metric in simulations.METRICS), "\n|---|---|---|---|---|---|")
    for sentences in (50, 200, 1000):
        covered = simulations.times_covered(2000, sentences, defaults.RESAMPLES)
        print(f"| {sentences} |", *(f"{count / 2000:.1%} |" for count in covered.tolist()))
    print(f"Some head beat the baseline in {simulations.false_alarms(500)} of 500 studies")


CASES = {"original": original, "structure": structure, "intervals": intervals, "sweep": sweep, "statistics": statistics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    print(machine(resolve_device(None)))
    for name in cases:
        print(f"\n{name}: {CASES[name].__doc__}")
        CASES[name]()


if __name__ == "__main__":
    main()
