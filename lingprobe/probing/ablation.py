"""What the model loses without a head: for some heads together, or for each in turn."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor

from lingprobe.models.batches import Batch
from lingprobe.models.interventions import Edit, Head, Variants, mean_outputs, replacing, run_variants
from lingprobe.probing.scores import Cell, Outcome, Score
from lingprobe.probing.workbench import Fitted, Workbench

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
        self.sentences = torch.tensor([source.sentence for source in self.test.sources]) - self.test.sources[0].sentence
        self.stand_ins = self._stand_ins()
        self.intact_loss = self._loss("intact loss", lambda batch: nullcontext())

    def together(self, heads: list[Head], intact: Sequence[Fitted]) -> Iterator[Score]:
        """Probes are fitted afresh, to see what can still be read. Cells that the cut cannot reach keep theirs."""
        bench, cut = self.bench, heads[0].layer
        condition = "ablate:" + "+".join(map(str, heads))
        with self._without(heads):
            layers, *head_grids = bench.read("reading it ablated", self.model, [k for k in bench.layers if k >= cut])
        grids = [layers]
        for grid in head_grids:
            grids.append(grid.only(lambda cell: cell.layer != cut))
            grids.append(grid.only(lambda cell: cell.layer == cut and Head(cut, cell.head or 0) in heads))
        for task, _, before in intact:
            refitted = bench.probe(f"ablated {task.name}", task, [grid for grid in grids if grid.cells]).outcome
            yield from Outcome.join([before, refitted]).at(before.cells).scores(task.name, condition, before)
        if loss := self._loss("ablated loss", partial(self._without, heads)):
            yield from loss.scores(LOSS_TASK, condition, self.intact_loss)

    def one_by_one(self, intact: Sequence[Fitted]) -> Iterator[Score]:
        """The deepest layer's intact probes read the test text without each head."""
        bench, count = self.bench, self.model.anatomy.heads
        with bench.progress("ablating each head", len(self.test.sources) * count * len(bench.layers[1:])) as advance:
            for layer in bench.layers[1:]:
                yield from self._each_of_layer(layer, intact, advance)

    def _each_of_layer(self, layer: int, intact: Sequence[Fitted], advance: Callable[[int], None]) -> Iterator[Score]:
        bench, top = self.bench, self.bench.layers[-1]
        heads = [Head(layer, head + 1) for head in range(self.model.anatomy.heads)]
        cells, edits = [Cell(*head) for head in heads], [partial(self._without, [head]) for head in heads]
        variants = run_variants(self.model, self.test, edits, layer, [top], self.model.loss, advance)
        for fitted in intact:
            probes = bench.layer_probes(fitted, [top] * len(heads))
            outcome = Outcome(cells, fitted.task.evaluate(probes, variants.layers[:, :, 0], bench.bootstrap))
            yield from outcome.scores(fitted.task.name, SWEEP, fitted.outcome.at([Cell(top)]))
        if self.intact_loss is not None:
            yield from self._mean_losses(cells, variants).scores(LOSS_TASK, SWEEP, self.intact_loss)

    def _stand_ins(self) -> dict[int, Tensor]:
        """For each layer, what its heads give when ablated: [heads, head_width]."""
        plan, anatomy = self.bench.plan, self.model.anatomy
        layers = {head.layer for head in plan.ablated} | set(self.bench.layers[1:] if plan.sweep else ())
        if plan.ablation_mode == "zero":
            return dict.fromkeys(layers, torch.zeros(anatomy.heads, anatomy.head_width))
        train = self.bench.material.training_text()
        with self.bench.progress("averaging the heads", len(train.sources)) as advance:
            return mean_outputs(self.model, train, layers, advance)

    @contextmanager
    def _without(self, heads: list[Head], batch: Batch | None = None) -> Iterator[None]:
        with ExitStack() as edits:
            for head in heads:
                edits.enter_context(replacing(self.model.anatomy, head, self.stand_ins[head.layer][head.head - 1]))
            yield

    def _loss(self, stage: str, edit: Edit) -> Outcome | None:
        if self.model.loss is None:
            return None
        with self.bench.progress(stage, len(self.test.sources)) as advance:
            return self._mean_losses(
                [Cell()], run_variants(self.model, self.test, [edit], 1, [], self.model.loss, advance)
            )

    def _mean_losses(self, cells: list[Cell], variants: Variants) -> Outcome:
        return Outcome(
            cells, {"loss": self.bench.bootstrap.mean(variants.losses, self.sentences, variants.predictions)}
        )
