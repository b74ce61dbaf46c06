"""Fit on GPT-2's activations of EWT dev and score on EWT test: `python -m bench.probing [--quick]`."""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench import probing_baselines as baselines
from bench.timing import extra_memory, machine, shared_folder, timed
from lingprobe import RidgeProbe, SoftmaxProbe
from lingprobe.corpus.conllu import read_conllu
from lingprobe.models.capture import capture
from lingprobe.models.encoding import encode
from lingprobe.models.language_model import open_model
from lingprobe.models.loading import resolve_device
from lingprobe.solvers.holdout import VALIDATION_SHARE, hold_out

L2 = 1e-3
DENSE_PATH = [10 ** (step / 2) for step in range(-10, 1)]
PROBES = {"pos": SoftmaxProbe, "depth": RidgeProbe}
CASES = [(task, grid) for task in PROBES for grid in ("heads", "layers")]
Split = dict[str, Tensor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="leave out scikit-learn and the dense penalty search")
    parser.add_argument("--task", choices=PROBES, help="only this task")
    options, device = parser.parse_args(), resolve_device(None)
    quick, cases = options.quick, [case for case in CASES if options.task in (None, case[0])]
    print(machine(device))
    train, test = extract(device)
    print("\n| Case | Method | Seconds | Over lingprobe's | Mean test score |\n|---|---|---|---|---|")
    for task, grid in cases:
        compare_speed(task, grid, train, test, quick)
    print("\n| Case | Extra memory over the activations' size: fixed l2 | auto |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1, None, (), 1) as pool:
        torch.save(train, path := Path(folder, "train.pt"))
        for task, grid in cases:
            ratios = (pool.apply(memory_ratio, (path, task, grid, l2)) for l2 in (L2, "auto"))
            print(f"| {task}, {grid} |", *(f"{ratio:.2f} |" for ratio in ratios))
    if not quick:
        print("\n| Case | auto | Dense search | Dense, chosen on the test rows |\n|---|---|---|---|")
        for task, grid in cases:
            print(f"| {task}, {grid} |", *(f"{score:.4f} |" for score in compare_penalties(task, grid, train, test)))


def extract(device: torch.device) -> list[Split]:
    model, splits, tags = open_model("openai-community/gpt2", device, "fp32"), [], dict[str | None, int]()
    for part in ("dev", "test"):
        sentences = read_conllu(shared_folder() / f"data/ud/en_ewt-ud-{part}.conllu")
        text = encode(sentences, model.tokenizer, model.anatomy, "last")
        seconds, activations = timed(partial(capture, model.network, model.anatomy, text, range(13)))
        print(f"Extracted {len(text.sources):,} words of EWT {part} in {seconds:.1f} s")
        columns = {
            "pos": torch.tensor([tags.setdefault(source.word.upos, len(tags)) for source in text.sources]),
            "depth": torch.tensor([min(source.word.depth or 0, 15) for source in text.sources]).float(),
            "sentence": torch.tensor([source.sentence for source in text.sources]),
            "heads": activations.heads.flatten(1, 2),
            "layers": activations.layers,
        }
        splits.append({name: column.to(device) for name, column in columns.items()})
    return splits


def fit(task: str, grid: str, train: Split, l2: float | str, backend: str = "auto") -> Any:
    return PROBES[task](l2, backend).fit(train[grid], train[task], groups=train["sentence"])


def compare_speed(task: str, grid: str, train: Split, test: Split, quick: bool) -> None:
    def ours(l2: float | str, backend: str = "auto") -> Tensor:
        return fit(task, grid, train, l2, backend).score(test[grid], test[task])

    data = train[grid], train[task], test[grid], test[task]
    original = baselines.adam_loop if task == "pos" else baselines.normal_equations_loop
    methods: dict[str, tuple[Callable[[], Tensor], int]] = {
        "lingprobe": (partial(ours, L2), 5),
        'lingprobe, `l2="auto"`': (partial(ours, "auto"), 3),
        "`ling_probe.py`'s recipe": (partial(original, *data), 1 if task == "pos" else 3),
    }
    probe = fit(task, grid, train, L2)  # also loads the compiled code
    if task == "pos":
        goals = objectives(probe, train[grid], train[task]) + 1e-4
        methods['lingprobe, `backend="torch"`'] = partial(ours, L2, "torch"), 1
        methods["Batched `bmm` L-BFGS"] = partial(baselines.bmm_lbfgs, *data, L2, goals), 3 if grid == "heads" else 1
        if grid == "heads" and not quick:
            methods["scikit-learn"] = partial(baselines.scikit_learn_loop, *data, L2), 1
    results = {name: timed(*method) for name, method in methods.items()}
    for name, (seconds, scores) in results.items():
        ratio = seconds / results["lingprobe"][0]
        print(f"| {task}, {len(scores)} {grid} | {name} | {seconds:.2f} | {ratio:.1f}× | {scores.mean():.4f} |")


def objectives(probe: SoftmaxProbe, features: Tensor, labels: Tensor) -> Tensor:
    losses = -probe.predict_proba(features)[torch.arange(len(labels)), :, labels].log().mean(0)
    return losses + L2 / 2 * (probe.coef_ * features.std(0)[:, None]).square().sum((1, 2))


def memory_ratio(path: Path, task: str, grid: str, l2: float | str) -> float:
    train = torch.load(path, weights_only=True)
    return extra_memory(partial(fit, task, grid, train, l2), train[grid].device) / train[grid].nbytes


def compare_penalties(task: str, grid: str, train: Split, test: Split) -> list[Tensor]:
    """The dense search fits every penalty to convergence, and chooses by its score on the same held-out rows."""
    parts = hold_out(train["sentence"], VALIDATION_SHARE, 0)
    kept, held = ({name: train[name][rows] for name in (grid, task, "sentence")} for rows in parts)
    validation = torch.stack([fit(task, grid, kept, l2).score(held[grid], held[task]) for l2 in DENSE_PATH])
    scores = torch.stack([fit(task, grid, train, l2).score(test[grid], test[task]) for l2 in DENSE_PATH])
    auto = fit(task, grid, train, "auto").score(test[grid], test[task])
    return [auto.mean(), scores.gather(0, validation.argmax(0, keepdim=True)).mean(), scores.amax(0).mean()]


if __name__ == "__main__":
    main()
