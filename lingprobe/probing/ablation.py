"""What the model loses without a head: for some heads together, or for each in turn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from lingprobe.models.batches import Batch
from lingprobe.models.encoding import EncodedText
from lingprobe.models.identity import model_digest
from lingprobe.models.interventions import Head, replacing, run_variants, summed_outputs
from lingprobe.probing.grids import Fitted
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.workbench import Reading, Workbench

LOSS_TASK = "lm-loss"
SWEEP = "ablate:each"


def ablation_scores(bench: Workbench, intact: Sequence[Fitted]) -> Iterator[Score]:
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
        self.team = bench.archive.team
        self.sentences = torch.tensor([source.sentence for source in self.test.sources]) - self.test.sources[0].sentence
        # The next-token head has weights of its own, on which no activation depends.
        self._loss_digest = self.model.loss and bench.archive.is_cached and model_digest(self.model.loss.network)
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
        most = bench.archive.fitting_at_once(rows * anatomy.width * self.model.network.dtype.itemsize)
        parts = torch.arange(1, anatomy.heads + 1).split(most)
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
        bench, top = self.bench, self.bench.layers[-1]
        cells, edits = [Cell(*head) for head in heads], [partial(self._without, [head]) for head in heads]
        variants = run_variants(self.model, self.test, edits, heads[0].layer, [top], self.model.loss, advance)
        outcomes, values = {}, variants.layers[:, :, 0]
        for fitted in intact:
            probes = fitted.of_layers([top] * len(heads), values.device)
            draws = fitted.task.evaluate(probes, values, bench.bootstrap, bench.plan.settings.backend)
            outcomes[fitted.task.name] = Outcome(cells, draws)
        if self.intact_loss is not None:
            outcomes[LOSS_TASK] = self._mean_losses(cells, variants.losses, variants.predictions)
        return outcomes

    def _stand_ins(self) -> dict[int, Tensor]:
        """For each layer, what its heads give when ablated: [heads, head_width]."""
        bench, plan, anatomy = self.bench, self.bench.plan, self.model.anatomy
        layers = sorted({head.layer for head in plan.ablated} | set(bench.layers[1:] if plan.sweep else ()))
        if plan.ablation_mode == "zero":
            return dict.fromkeys(layers, torch.zeros(anatomy.heads, anatomy.head_width))
        windows = bench.material.training_text().windows

        def own_sums() -> Tensor:
            own = self.team.share(windows)
            with bench.progress("averaging the heads", sum(len(window.rows) for window in own)) as advance:
                return summed_outputs(self.model, own, layers, advance)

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
                found = run_variants(self.model, own, [partial(self._without, heads)], 1, [], self.model.loss, advance)
            return torch.stack([found.losses, found.predictions])

        key = "loss", self._loss_digest, self._key(heads), self.test.windows
        losses, predictions = self.bench.archive.summed(key, own_losses)
        return self._mean_losses([Cell()], losses, predictions)

    def _mean_losses(self, cells: list[Cell], losses: Tensor, predictions: Tensor) -> Outcome:
        return Outcome(cells, {"loss": self.bench.bootstrap.mean(losses, self.sentences, predictions)})
