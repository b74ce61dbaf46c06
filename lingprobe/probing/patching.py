"""Whether a head carries an ambiguous word's tag: give it its output from a use of the word with another tag."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.batches import Batch, bytes_per_token, tokens_per_batch
from lingprobe.models.capture import Site, capture_into
from lingprobe.models.interventions import Edit, Head, replacing, run_variants
from lingprobe.models.transfers import in_parts_or_on_host, upload
from lingprobe.probing.grids import Fitted
from lingprobe.probing.overhead import MOST_PATCHED_WORDS
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.tasks import Examples, Task
from lingprobe.probing.workbench import Workbench
from lingprobe.solvers.features import Features
from lingprobe_kernels import HOST

PATCHED_TASK = "pos-ambiguous"


class Pairs(NamedTuple):
    """Test words, and for each a training word of its type with another tag and one with its own."""

    recipients: Examples
    donors: Examples
    controls: Examples


def choose_pairs(task: Task, random: torch.Generator) -> Pairs:
    uses: defaultdict[str, list[int]] = defaultdict(list)
    for index, source in enumerate(task.train.sources):
        uses[source.type].append(index)

    def one_of(pool: Tensor) -> int:
        return int(pool[torch.randint(len(pool), (), generator=random, device=HOST)])

    chosen = []
    for index in torch.randperm(len(task.test.rows), generator=random, device=HOST).tolist():
        candidates = torch.tensor(uses[task.test.sources[index].type], device=HOST)
        same = task.train.targets[candidates] == task.test.targets[index]
        if same.any():
            chosen.append([index, one_of(candidates[~same]), one_of(candidates[same])])
        if len(chosen) == MOST_PATCHED_WORDS:
            break
    if not chosen:
        raise InputError(
            "patching needs an ambiguous test word with a tag that it also has in training; give more text"
        )
    recipients, donors, controls = torch.tensor(sorted(chosen), device=HOST).T
    return Pairs(task.test.take(recipients), task.train.take(donors), task.train.take(controls))


def patching_scores(bench: Workbench, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
    return bench.unless_out_of_memory("Patching", _scores(bench, pairs, fitted))


def _scores(bench: Workbench, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
    team, heads, room = bench.archive.team, bench.plan.patched, bench.archive.room() // 2

    def of_head(head: Head) -> list[Score]:
        def attempt(part: slice, place: torch.device) -> list[Score]:
            return list(_patch(bench, head, pairs, fitted, room, place))

        return next(in_parts_or_on_host(1, 1, bench.archive.device, attempt))

    for first in range(0, len(heads), team.size):
        for scores in team.map(of_head, heads[first : first + team.size]):
            yield from scores


def _patch(
    bench: Workbench, head: Head, pairs: Pairs, fitted: Fitted, room: int, place: torch.device
) -> Iterator[Score]:
    """How often each later layer's probe turns to the donor's tag, of the words that did not get it before."""
    model, layers = bench.model, [layer for layer in bench.layers if layer >= head.layer]
    rows = pairs.recipients.rows + bench.material.training_rows
    text = bench.material.text.part(rows.tolist()).isolated(model.anatomy.causal)

    def give(outputs: Tensor, batch: Batch) -> Any:
        by_token = outputs[batch.rows].repeat_interleave(batch.span_lengths, dim=0, output_size=len(batch.positions))
        return replacing(model.anatomy, head, by_token, batch.positions)

    with bench.progress(f"patching {head}", 3 * len(text.sources)) as advance:
        given = _head_outputs(bench, head, torch.stack([pairs.donors.rows, pairs.controls.rows]), room)
        edits: list[Edit] = [lambda batch: nullcontext(), *(partial(give, own) for own in given)]
        found = run_variants(model, text, edits, head.layer, layers, None, advance, room, place)
    before, *patched = found.layers.unbind(1)
    probes, tags = fitted.of_layers(layers, before.device), pairs.donors.targets[:, None]
    backend = bench.settings_for(before).backend
    could_flip = probes.top_classes(Features.of(before), backend).cpu() != tags

    def flip_rates(values: Tensor) -> Outcome:
        flipped = could_flip & (probes.top_classes(Features.of(values), backend).cpu() == tags)
        rates = bench.bootstrap.mean(flipped, pairs.recipients.sentences, could_flip)
        return Outcome([Cell(layer) for layer in layers], {"flip_rate": rates})

    donated, control = map(flip_rates, patched)
    yield from donated.scores(PATCHED_TASK, f"patch:{head}", control)
    yield from control.scores(PATCHED_TASK, f"patch-control:{head}")


def _head_outputs(bench: Workbench, head: Head, rows: Tensor, room: int) -> Tensor:
    """[*rows.shape, head_width], for rows of the training text."""
    distinct, places = rows.unique(return_inverse=True)
    network, anatomy, text = bench.model.network, bench.model.anatomy, bench.material.text.part(distinct.tolist())
    found = torch.empty(len(distinct), anatomy.heads, anatomy.head_width, dtype=network.dtype, device=HOST)
    tokens = tokens_per_batch(network.device, bytes_per_token(network, anatomy, text.windows), room)
    capture_into(
        network, anatomy, text.windows, {Site(head.layer, not anatomy.heads_are_slices): found.flatten(1)}, tokens
    )
    return upload([found[places, head.head - 1]], network.device)
