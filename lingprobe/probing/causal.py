"""The causal checks on a head.

Ablation shows what the model loses without it: for some heads together, or for each in turn. Patching shows whether it
carries an ambiguous word's tag, by giving it its output from a use of the word with another tag.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.linear.grid import Features
from lingprobe.models.capture import Batch, Site, bytes_per_token, capture_into, tokens_per_batch
from lingprobe.models.identity import run_digests
from lingprobe.models.interventions import Edit, Head, replacing, run_variants, summed_outputs
from lingprobe.models.tokenization import EncodedText
from lingprobe.probing.dataset import text_numbers
from lingprobe.probing.probes import Fitted
from lingprobe.probing.statistics import Cell, Outcome, Score
from lingprobe.probing.study import MOST_PATCHED_WORDS, Reading, Workbench
from lingprobe.probing.tasks import Examples, Task
from lingprobe.utils.devices import in_parts_or_on_host, upload
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST

LOSS_TASK = "lm-loss"
SWEEP = "ablate:each"

PATCHED_TASK = "pos-ambiguous"


def ablation_scores(bench: Workbench, intact: Sequence[Fitted]) -> Iterator[Score]:
    return bench.unless_out_of_memory("The ablation", _ablation_scores(bench, intact))


def _ablation_scores(bench: Workbench, intact: Sequence[Fitted]) -> Iterator[Score]:
    ablations = _Ablations(bench)
    if ablations.intact_loss is not None:
        yield from ablations.intact_loss.scores(LOSS_TASK, "intact")
    if bench.plan.ablated:
        yield from ablations.together(bench.plan.ablated, intact)
    if bench.plan.sweep:
        yield from ablations.one_by_one(intact)


class _Ablations:
    def __init__(self, bench: Workbench) -> None:
        self.bench, self.model, self.test = bench, bench.model, bench.material.test_text()
        self.team, self.room = bench.archive.team, bench.archive.room()
        self.sentences = text_numbers(self.test.sources)
        # The next-token head has weights of its own, on which no activation depends.
        self._loss_digest = self.model.loss and bench.archive.is_cached and run_digests(self.model)[-1]
        self.stand_ins = self._stand_ins()
        self.intact_loss = self._loss("intact loss", [])

    def together(self, heads: list[Head], intact: Sequence[Fitted]) -> Iterator[Score]:
        """Probes are fitted afresh, to see what can still be read. Cells that the cut cannot reach keep theirs."""
        bench, cut = self.bench, heads[0].layer
        condition = "ablate:" + "+".join(map(str, heads))

        def is_reached(cell: Cell) -> bool:
            return cell.layer != cut or cell.head is None or Head(cut, cell.head) in heads

        layers, edit = bench.plan.ablated_layers(bench.layers), partial(self._without, heads)
        outcomes = bench.outcomes(Reading("it ablated", self.model, layers, is_reached, edit, self._key(heads)))
        for (task, _, before), refitted in zip(intact, outcomes, strict=True):
            yield from Outcome.join([before, refitted]).at(before.cells).scores(task.name, condition, before)
        if loss := self._loss("ablated loss", heads):
            yield from loss.scores(LOSS_TASK, condition, self.intact_loss)

    def one_by_one(self, intact: Sequence[Fitted]) -> Iterator[Score]:
        """The deepest layer's intact probes read the test text without each head."""
        bench, anatomy, rows = self.bench, self.model.anatomy, len(self.test.sources)
        spare = self.room - bench.archive.overhead.interventions
        most = max(spare // (2 * rows * anatomy.width * self.model.network.dtype.itemsize), 1)
        parts = torch.arange(1, anatomy.heads + 1, device=HOST).split(most)
        groups = [[Head(layer, head) for head in part.tolist()] for layer in bench.layers[1:] for part in parts]
        with bench.progress("ablating each head", rows * sum(map(len, self.team.share(groups)))) as advance:
            by_group = self.team.map(lambda heads: self._each_of(heads, intact, advance), groups)
        before = {own.task.name: own.outcome.at([Cell(bench.layers[-1])]) for own in intact}
        for first in range(0, len(groups), len(parts)):
            for task in by_group[first]:
                outcome = Outcome.join([own[task] for own in by_group[first : first + len(parts)]])
                yield from outcome.scores(task, SWEEP, before.get(task, self.intact_loss))

    def _each_of(
        self, heads: list[Head], intact: Sequence[Fitted], advance: Callable[[int], None]
    ) -> dict[str, Outcome]:
        """For each task and the loss. The heads are of one layer."""

        def attempt(part: slice, place: torch.device) -> dict[str, Outcome]:
            return self._outcomes(heads[part], intact, advance, place)

        parts = list(in_parts_or_on_host(len(heads), len(heads), self.bench.archive.device, attempt))
        return {task: Outcome.join([part[task] for part in parts]) for task in parts[0]}

    def _outcomes(
        self, heads: list[Head], intact: Sequence[Fitted], advance: Callable[[int], None], place: torch.device
    ) -> dict[str, Outcome]:
        bench, model, top = self.bench, self.model, self.bench.layers[-1]
        cells, edits = [Cell(*head) for head in heads], [partial(self._without, [head]) for head in heads]
        found = run_variants(model, self.test, edits, heads[0].layer, [top], model.loss, advance, self.room // 2, place)
        # Rounding depends on a cell's group, which on a CPU must not depend on the memory.
        step, values = 1 if bench.archive.device == HOST else len(heads), found.layers[:, :, 0]
        outcomes, backend = {}, bench.settings_for(values).backend
        for fitted in intact:
            probes, parts = fitted.of_layers([top] * step, values.device), []
            for first in range(0, len(heads), step):
                draws = fitted.task.evaluate(probes, values[:, first : first + step], bench.bootstrap, backend)
                parts.append(Outcome(cells[first : first + step], draws))
            outcomes[fitted.task.name] = Outcome.join(parts)
        if self.intact_loss is not None:
            pairs = zip(cells, found.losses.split(1, dim=1), strict=True)
            outcomes[LOSS_TASK] = Outcome.join([self._mean_loss(*pair, found.predictions) for pair in pairs])
        return outcomes

    def _stand_ins(self) -> dict[int, Tensor]:
        """For each layer, what its heads give when ablated: [heads, head_width]."""
        bench, plan, anatomy = self.bench, self.bench.plan, self.model.anatomy
        layers = sorted({head.layer for head in plan.ablated} | set(bench.layers[1:] if plan.sweep else ()))
        if plan.ablation_mode == "zero":
            return dict.fromkeys(layers, torch.zeros(anatomy.heads, anatomy.head_width, device=HOST))
        windows = [window for window in bench.material.text.windows if window.rows[0] < bench.material.training_rows]

        def own_sums() -> Tensor:
            own = self.team.share(windows)
            with bench.progress("averaging the heads", sum(len(window.rows) for window in own)) as advance:
                return summed_outputs(self.model, own, layers, advance, self.room)

        sums = bench.archive.summed(("head outputs", layers, [window.token_ids for window in windows]), own_sums)
        return dict(zip(layers, sums / sum(len(window.token_ids) for window in windows), strict=True))

    @contextmanager
    def _without(self, heads: list[Head], batch: Batch | None = None) -> Iterator[None]:
        with ExitStack() as edits:
            for head in heads:
                edits.enter_context(replacing(self.model.anatomy, head, self.stand_ins[head.layer][head.head - 1]))
            yield

    def _key(self, heads: list[Head]) -> object:
        return [(*head, self.stand_ins[head.layer][head.head - 1].tolist()) for head in heads]

    def _loss(self, stage: str, heads: list[Head]) -> Outcome | None:
        if self.model.loss is None:
            return None

        def own_losses() -> Tensor:
            own = EncodedText(list(self.team.share(self.test.windows)), self.test.sources)
            with self.bench.progress(stage, sum(len(window.rows) for window in own.windows)) as advance:
                edits = [partial(self._without, heads)]
                found = run_variants(self.model, own, edits, 1, [], self.model.loss, advance, self.room)
            return torch.stack([found.losses, found.predictions])

        key = "loss", self._loss_digest, self._key(heads), self.test.windows
        losses, predictions = self.bench.archive.summed(key, own_losses)
        return self._mean_loss(Cell(), losses, predictions)

    def _mean_loss(self, cell: Cell, losses: Tensor, predictions: Tensor) -> Outcome:
        return Outcome([cell], {"loss": self.bench.bootstrap.mean(losses, self.sentences, predictions)})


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
    return bench.unless_out_of_memory("Patching", _patching_scores(bench, pairs, fitted))


def _patching_scores(bench: Workbench, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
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
