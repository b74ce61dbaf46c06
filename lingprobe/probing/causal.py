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
from lingprobe.models.capture import Batch, HookPoint, bytes_per_token, capture_into, tokens_per_batch
from lingprobe.models.identity import run_digests
from lingprobe.models.interventions import Edit, Head, replacing, run_variants, summed_outputs
from lingprobe.models.sites import HEADS, RESIDUAL, SITES
from lingprobe.models.tokenization import EncodedText
from lingprobe.probing.dataset import text_numbers
from lingprobe.probing.memory import MAX_PATCHED_WORDS
from lingprobe.probing.statistics import Cell, Outcome, Score
from lingprobe.probing.study import Extraction, Fitted, Study
from lingprobe.probing.tasks import Examples, RowTask
from lingprobe.utils.devices import in_parts_or_on_host, upload
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST

LOSS_TASK = "lm-loss"
SWEEP = "ablate:each"

PATCHED_TASK = "pos-ambiguous"


def ablation_scores(study: Study, intact: Sequence[Fitted]) -> Iterator[Score]:
    return study.unless_out_of_memory("The ablation", _ablation_scores(study, intact))


def _ablation_scores(study: Study, intact: Sequence[Fitted]) -> Iterator[Score]:
    ablations = _Ablations(study)
    if ablations.intact_loss is not None:
        yield from ablations.intact_loss.scores(LOSS_TASK, "intact")
    if study.config.ablated:
        yield from ablations.together(study.config.ablated, intact)
    if study.config.sweep:
        yield from ablations.one_by_one(intact)


class _Ablations:
    def __init__(self, study: Study) -> None:
        self.study, self.model, self.test = study, study.model, study.dataset.test_text()
        self.world, self.room = study.loader.world, study.loader.room()
        self.sentences = text_numbers(self.test.sources)
        # The next-token head has weights of its own, on which no activation depends.
        self._loss_digest = self.model.loss and study.loader.is_cached and run_digests(self.model)[-1]
        self.swept_layers = [
            layer for layer in study.layers if layer in self.model.spec.head_shapes and study.config.sweep
        ]
        self.replacements = self._replacements()
        self.intact_loss = self._loss("intact loss", [])

    def together(self, heads: list[Head], intact: Sequence[Fitted]) -> Iterator[Score]:
        """Probes are fitted afresh, to see what can still be read. Cells that the cut cannot reach keep theirs."""
        study, cut = self.study, heads[0].layer
        condition = "ablate:" + "+".join(map(str, heads))

        def is_reached(cell: Cell) -> bool:
            return cell.layer != cut or cell.head is None or Head(cut, cell.head) in heads

        layers, edit = study.config.ablated_layers(study.layers), partial(self._without, heads)
        outcomes = study.outcomes(Extraction("it ablated", self.model, layers, is_reached, edit, self._key(heads)))
        for (task, _, before), refitted in zip(intact, outcomes, strict=True):
            yield from Outcome.join([before, refitted]).at(before.cells).scores(task.name, condition, before)
        if loss := self._loss("ablated loss", heads):
            yield from loss.scores(LOSS_TASK, condition, self.intact_loss)

    def one_by_one(self, intact: Sequence[Fitted]) -> Iterator[Score]:
        """The deepest layer's intact probes read the test text without each head."""
        study, spec, rows = self.study, self.model.spec, len(self.test.sources)
        spare = self.room - study.loader.overhead.interventions
        most = max(spare // (2 * rows * SITES[study.config.site].width(spec) * self.model.network.dtype.itemsize), 1)
        layers = [[Head(k, h + 1) for h in range(spec.head_shapes[k].heads)] for k in self.swept_layers]
        groups = [heads[first : first + most] for heads in layers for first in range(0, len(heads), most)]
        with study.progress("ablating each head", rows * sum(map(len, self.world.share(groups)))) as advance:
            by_group = self.world.map(lambda heads: self._each_of(heads, intact, advance), groups)
        before = {own.task.name: own.outcome.at([Cell(study.layers[-1])]) for own in intact}
        for layer in self.swept_layers:
            parts = [own for heads, own in zip(groups, by_group, strict=True) if heads[0].layer == layer]
            for task in parts[0]:
                outcome = Outcome.join([own[task] for own in parts])
                yield from outcome.scores(task, SWEEP, before.get(task, self.intact_loss))

    def _each_of(
        self, heads: list[Head], intact: Sequence[Fitted], advance: Callable[[int], None]
    ) -> dict[str, Outcome]:
        """For each task and the loss. The heads are of one layer."""

        def attempt(part: slice, place: torch.device) -> dict[str, Outcome]:
            return self._outcomes(heads[part], intact, advance, place)

        parts = list(in_parts_or_on_host(len(heads), len(heads), self.study.loader.device, attempt))
        return {task: Outcome.join([part[task] for part in parts]) for task in parts[0]}

    def _outcomes(
        self, heads: list[Head], intact: Sequence[Fitted], advance: Callable[[int], None], place: torch.device
    ) -> dict[str, Outcome]:
        study, model, top = self.study, self.model, self.study.layers[-1]
        cells, edits = [Cell(*head) for head in heads], [partial(self._without, [head]) for head in heads]
        points = [HookPoint(top, study.config.site)]
        found = run_variants(
            model, self.test, edits, heads[0].layer, points, model.loss, advance, self.room // 2, place, uniform=True
        )
        # Rounding depends on a cell's group, which on a CPU must not depend on the memory.
        step, values = 1 if study.loader.device == HOST else len(heads), found.layers[:, :, 0]
        outcomes, backend = {}, study.settings_for(values).backend
        for fitted in intact:
            probes, parts = fitted.of_layers([top] * step, values.device), []
            for first in range(0, len(heads), step):
                draws = fitted.task.evaluate(probes, values[:, first : first + step], study.bootstrap, backend)
                parts.append(Outcome(cells[first : first + step], draws))
            outcomes[fitted.task.name] = Outcome.join(parts)
        if self.intact_loss is not None:
            pairs = zip(cells, found.losses.split(1, dim=1), strict=True)
            outcomes[LOSS_TASK] = Outcome.join([self._mean_loss(*pair, found.predictions) for pair in pairs])
        return outcomes

    def _replacements(self) -> dict[int, Tensor]:
        """For each layer, what its heads give when ablated: [heads, head_width]."""
        study, config, spec = self.study, self.study.config, self.model.spec
        layers = sorted({head.layer for head in config.ablated} | set(self.swept_layers))
        if config.ablation_mode == "zero":
            return {layer: torch.zeros(spec.head_shapes[layer], device=HOST) for layer in layers}
        windows = [window for window in study.dataset.text.windows if window.rows[0] < study.dataset.training_rows]

        def own_sums() -> Tensor:
            own = self.world.share(windows)
            with study.progress("averaging the heads", sum(len(window.rows) for window in own)) as advance:
                return summed_outputs(self.model, own, layers, advance, self.room)

        sums = study.loader.summed(("head outputs", layers, [window.token_ids for window in windows]), own_sums)
        means = sums.flatten() / sum(len(window.token_ids) for window in windows)
        parts = means.split([HookPoint(layer, HEADS).width(spec) for layer in layers])
        return {layer: own.view(spec.head_shapes[layer]) for layer, own in zip(layers, parts, strict=True)}

    @contextmanager
    def _without(self, heads: list[Head], batch: Batch | None = None) -> Iterator[None]:
        with ExitStack() as edits:
            for head in heads:
                edits.enter_context(replacing(self.model.spec, head, self.replacements[head.layer][head.head - 1]))
            yield

    def _key(self, heads: list[Head]) -> object:
        return [(*head, self.replacements[head.layer][head.head - 1].tolist()) for head in heads]

    def _loss(self, stage: str, heads: list[Head]) -> Outcome | None:
        if self.model.loss is None:
            return None

        def own_losses() -> Tensor:
            own = EncodedText(list(self.world.share(self.test.windows)), self.test.sources)
            with self.study.progress(stage, sum(len(window.rows) for window in own.windows)) as advance:
                edits = [partial(self._without, heads)]
                found = run_variants(self.model, own, edits, 1, [], self.model.loss, advance, self.room, uniform=True)
            return torch.stack([found.losses, found.predictions])

        key = "loss", self._loss_digest, self._key(heads), self.test.windows
        losses, predictions = self.study.loader.summed(key, own_losses)
        return self._mean_loss(Cell(), losses, predictions)

    def _mean_loss(self, cell: Cell, losses: Tensor, predictions: Tensor) -> Outcome:
        return Outcome([cell], {"loss": self.study.bootstrap.mean(losses, self.sentences, predictions)})


class Pairs(NamedTuple):
    """Test words, and for each a training word of its type with another tag and one with its own."""

    recipients: Examples
    donors: Examples
    controls: Examples


def choose_pairs(task: RowTask, random: torch.Generator) -> Pairs:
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
        if len(chosen) == MAX_PATCHED_WORDS:
            break
    if not chosen:
        raise InputError(
            "patching needs an ambiguous test word with a tag that it also has in training; give more text"
        )
    recipients, donors, controls = torch.tensor(sorted(chosen), device=HOST).T
    return Pairs(task.test.take(recipients), task.train.take(donors), task.train.take(controls))


def patching_scores(study: Study, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
    return study.unless_out_of_memory("Patching", _patching_scores(study, pairs, fitted))


def _patching_scores(study: Study, pairs: Pairs, fitted: Fitted) -> Iterator[Score]:
    world, heads, room = study.loader.world, study.config.patched, study.loader.room() // 2

    def of_head(head: Head) -> list[Score]:
        def attempt(part: slice, place: torch.device) -> list[Score]:
            return list(_patch(study, head, pairs, fitted, room, place))

        return next(in_parts_or_on_host(1, 1, study.loader.device, attempt))

    for first in range(0, len(heads), world.size):
        for scores in world.map(of_head, heads[first : first + world.size]):
            yield from scores


def _patch(study: Study, head: Head, pairs: Pairs, fitted: Fitted, room: int, place: torch.device) -> Iterator[Score]:
    """How often each later layer's probe turns to the donor's tag, of the words that did not get it before."""
    model, layers = study.model, [layer for layer in study.layers if layer >= head.layer]
    rows = pairs.recipients.rows + study.dataset.training_rows
    text = study.dataset.text.part(rows.tolist()).isolated(model.spec.causal)

    def give(outputs: Tensor, batch: Batch) -> Any:
        by_token = outputs[batch.rows].repeat_interleave(batch.span_lengths, dim=0, output_size=len(batch.positions))
        return replacing(model.spec, head, by_token, batch)

    with study.progress(f"patching {head}", 3 * len(text.sources)) as advance:
        given = _head_outputs(study, head, torch.stack([pairs.donors.rows, pairs.controls.rows]), room)
        edits: list[Edit] = [lambda batch: nullcontext(), *(partial(give, own) for own in given)]
        points = [HookPoint(layer, study.config.site) for layer in layers]
        found = run_variants(model, text, edits, head.layer, points, None, advance, room, place)
    before, *patched = found.layers.unbind(1)
    probes, tags = fitted.of_layers(layers, before.device), pairs.donors.targets[:, None]
    backend = study.settings_for(before).backend
    could_flip = probes.top_classes(Features.of(before), backend).cpu() != tags

    def flip_rates(values: Tensor) -> Outcome:
        flipped = could_flip & (probes.top_classes(Features.of(values), backend).cpu() == tags)
        rates = study.bootstrap.mean(flipped, pairs.recipients.sentences, could_flip)
        return Outcome([Cell(layer) for layer in layers], {"flip_rate": rates})

    donated, control = map(flip_rates, patched)
    yield from donated.scores(PATCHED_TASK, f"patch:{head}", control)
    yield from control.scores(PATCHED_TASK, f"patch-control:{head}")


def _head_outputs(study: Study, head: Head, rows: Tensor, room: int) -> Tensor:
    """[*rows.shape, head_width], for rows of the training text."""
    distinct, places = rows.unique(return_inverse=True)
    network, spec, text = study.model.network, study.model.spec, study.dataset.text.part(distinct.tolist())
    found = torch.empty(len(distinct), *spec.head_shapes[head.layer], dtype=network.dtype, device=HOST)
    tokens = tokens_per_batch(network.device, bytes_per_token(network, spec, text.windows), room)
    point = HookPoint(head.layer, RESIDUAL if spec.heads_are_slices else HEADS)
    capture_into(network, spec, text.windows, {point: found.flatten(1)}, tokens)
    return upload([found[places, head.head - 1]], network.device)
