"""Whether a head carries an ambiguous word's tag: give it its output from a use of the word with another tag."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.batches import Batch
from lingprobe.models.capture import capture
from lingprobe.models.interventions import Edit, Head, replacing, run_variants
from lingprobe.probing.grids import Fitted
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.tasks import Examples, Task
from lingprobe.probing.workbench import Workbench
from lingprobe.solvers.features import Features

PATCHED_TASK = "pos-ambiguous"
# Each needs a forward pass of its own.
_MOST_RECIPIENTS = 1000


class Pairs(NamedTuple):
    """Test words, and for each a training word of its type with another tag and one with its own."""

    recipients: Examples
    donors: Examples
    controls: Examples


def choose_pairs(task: Task, random: torch.Generator) -> Pairs:
    uses: defaultdict[str, list[int]] = defaultdict(list)
    for index, source in enumerate(task.train.sources):
        uses[source.type].append(index)
    chosen = []
    for index in torch.randperm(len(task.test.rows), generator=random).tolist():
        candidates = torch.tensor(uses[task.test.sources[index].type])
        same = task.train.targets[candidates] == task.test.targets[index]
        if same.any():
            pools = candidates[~same], candidates[same]
            chosen.append([index, *(int(pool[torch.randint(len(pool), (), generator=random)]) for pool in pools)])
        if len(chosen) == _MOST_RECIPIENTS:
            break
    if not chosen:
        raise InputError(
            "patching needs an ambiguous test word with a tag that it also has in training; give more text"
        )
    recipients, donors, controls = torch.tensor(sorted(chosen)).T
    return Pairs(task.test.take(recipients), task.train.take(donors), task.train.take(controls))


def patching_scores(bench: Workbench, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
    by_head = bench.archive.team.map(lambda head: list(_patch(bench, head, pairs, fitted)), bench.plan.patched)
    return chain.from_iterable(by_head)


def _patch(bench: Workbench, head: Head, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
    """How often each later layer's probe turns to the donor's tag, of the words that did not get it before."""
    model, layers = bench.model, [layer for layer in bench.layers if layer >= head.layer]
    text = bench.material.test_text().part(pairs.recipients.rows.tolist()).isolated(model.anatomy.causal)

    def give(outputs: Tensor, batch: Batch) -> Any:
        by_token = outputs[batch.rows].repeat_interleave(batch.span_lengths, dim=0)
        return replacing(model.anatomy, head, by_token, batch.positions)

    with bench.progress(f"patching {head}", 3 * len(text.sources)) as advance:
        given = _head_outputs(bench, head, torch.stack([pairs.donors.rows, pairs.controls.rows]))
        edits: list[Edit] = [lambda batch: nullcontext(), *(partial(give, own) for own in given)]
        before, *patched = run_variants(model, text, edits, head.layer, layers, None, advance).layers.unbind(1)
    probes, tags = fitted.of_layers(layers, before.device), pairs.donors.targets[:, None]
    backend = bench.plan.settings.backend
    could_flip = probes.top_classes(Features.of(before), backend).cpu() != tags

    def flip_rates(values: Tensor) -> Outcome:
        flipped = could_flip & (probes.top_classes(Features.of(values), backend).cpu() == tags)
        rates = bench.bootstrap.mean(flipped, pairs.recipients.sentences, could_flip)
        return Outcome([Cell(layer) for layer in layers], {"flip_rate": rates})

    donated, control = map(flip_rates, patched)
    yield from donated.scores(PATCHED_TASK, f"patch:{head}", control)
    yield from control.scores(PATCHED_TASK, f"patch-control:{head}")


def _head_outputs(bench: Workbench, head: Head, rows: Tensor) -> Tensor:
    """[*rows.shape, head_width], for rows of the training text."""
    distinct, places = rows.unique(return_inverse=True)
    found = capture(bench.model.network, bench.model.anatomy, bench.material.text.part(distinct.tolist()), [head.layer])
    return found.heads[places, 0, head.head - 1]
