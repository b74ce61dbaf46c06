"""GPT-2's activations of UD English-EWT, with dev to train on and test to test on."""

from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from bench.peers.extraction import plain_activations
from bench.problems import Problem
from bench.timing import Timing, shared_folder, timed
from lingprobe import defaults
from lingprobe.models.loading import load_pretrained, open_model
from lingprobe.models.spec import find_model_spec
from lingprobe.probing.dataset import Files, TokenizedDataset
from lingprobe.probing.registry import TaskOptions, build_task
from lingprobe.probing.tasks import Examples, RowTask

GRIDS = {"layers": 13, "heads": 144}


def treebank(part: str) -> Path:
    return shared_folder() / f"data/ud/en_ewt-ud-{part}.conllu"


@cache
def dataset() -> TokenizedDataset:
    files = Files(treebank("dev"), treebank("test"), defaults.SPACY_MODEL)
    return files.dataset(open_model(defaults.MODEL, "cpu"), defaults.POOL, 0)


@cache
def extraction(device: torch.device) -> Timing[tuple[Tensor, Tensor]]:
    """By plain transformers, and so independent of lingprobe's."""
    model: Any = load_pretrained(defaults.MODEL, torch.float32, with_head=False)[0].to(device)
    return timed(partial(plain_activations, model, find_model_spec(model), dataset().text), device)


def problem(task_name: str, grid: str, l2: float | str, device: torch.device) -> Problem:
    text, values = dataset(), extraction(device).result[list(GRIDS).index(grid)]
    task = cast(RowTask, build_task(task_name, text.train, text.test, TaskOptions(defaults.AMBIG_MIN)))

    def chosen(examples: Examples, part: Tensor) -> tuple[Tensor, Tensor]:
        targets = examples.targets if task.classes else examples.targets[:, 0].float()
        return part if len(examples.rows) == len(part) else part[examples.rows], targets.to(device)

    train, test = map(chosen, (task.train, task.test), values.tensor_split([text.training_rows]))
    return Problem(*train, task.train.sentences.to(device), *test, l2)
