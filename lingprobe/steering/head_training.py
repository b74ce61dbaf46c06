"""`train_head`: an attribute head from labelled texts."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.corpus.classes import listed, require_classes
from lingprobe.corpus.labelled import LabelledText, read_labelled
from lingprobe.corpus.sentence import first_copies
from lingprobe.errors import InputError
from lingprobe.estimators.softmax import SoftmaxProbe
from lingprobe.files import require_writable_file
from lingprobe.models.causal_model import CausalModel, open_causal_model
from lingprobe.models.language_model import ModelSource
from lingprobe.models.signature import decoder_signature
from lingprobe.progress import hidden_progress, shown_progress
from lingprobe.solvers.holdout import VALIDATION_SHARE, hold_out
from lingprobe.solvers.settings import Settings
from lingprobe.steering.head_fitting import fit_head
from lingprobe.steering.heads import AttributeHead
from lingprobe_kernels import HOST, fitting_device, full_precision

_FEWEST_TEXTS = 5


def train_head(
    model: ModelSource = defaults.STEERED_MODEL,
    data: str | os.PathLike[str] | None = None,
    test: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    default_class: str | None = None,
    l2: float | str = "auto",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str = "auto",
    seed: int = 0,
    progress: bool = False,
) -> AttributeHead:
    """Fit a head on all of `data`, a `label<TAB>text` file. `classes` sets their order; the default is alphabetical.

    Its `accuracy` is on `test`, or else that of a fit that left out a fifth of `data`, on that fifth.
    """
    # Whatever can be refused is refused before the model loads.
    Settings(l2, backend, seed)
    if data is None:
        raise InputError("give data: a file of label<TAB>text lines")
    training, testing = read_labelled(Path(data)), [] if test is None else read_labelled(Path(test))
    require_classes(Path(data), training)
    names = _class_names(training, testing, classes, default_class)
    if out is not None:
        require_writable_file(Path(out), inputs=[data, test])
    # Whole texts make large products, for which the torch back end needs no second layout of the weights.
    opened = open_causal_model(model, device, dtype, "torch")
    texts = [row.text for row in training + testing]
    states = text_states(opened, texts, progress)
    labels = torch.tensor([names.index(row.label) for row in training + testing], device=states.device)
    # Copies of a text stay on one side of every split.
    copies = first_copies(texts)
    groups = labels.new_tensor(copies[: len(training)])
    if repeats := sum(first < len(training) for first in copies[len(training) :]):
        message = f"{repeats:,} of {len(testing):,} test texts also occur in training, which can raise the accuracy"
        warnings.warn(message, stacklevel=2)

    def fit(rows: Tensor | slice) -> SoftmaxProbe:
        return fit_head(states[rows], labels[rows], groups[rows], l2, backend, seed)

    probe = fit(slice(len(training)))
    if testing:
        accuracy = probe.score(states[len(training) :], labels[len(training) :])
    else:
        kept, held = _split(labels, groups, seed)
        accuracy = fit(kept).score(states[held], labels[held])
    facts = {"model": opened.decoder.name, "signature": decoder_signature(opened.decoder), "accuracy": accuracy}
    head = AttributeHead(probe.coef_.cpu(), probe.intercept_.cpu(), names, default_class, **facts)
    if out is not None:
        head.save(out)
    return head


def text_states(model: CausalModel, texts: Sequence[str], progress: bool = False) -> Tensor:
    """[texts, width]. A text longer than the context is read in pieces, each after a start token."""
    room, pieces, owners = model.decoder.context - len(model.start), [], []
    for number, token_ids in enumerate(model.contexts(texts, chat=False)):
        later = range(model.decoder.context, len(token_ids), room)
        pieces += [token_ids[: later.start], *(model.start + token_ids[first : first + room] for first in later)]
        owners += [number] * (1 + len(later))
    stage = (shown_progress if progress else hidden_progress)("Reading the texts", sum(map(len, pieces)))
    with stage as advance, full_precision(model.decoder.device):
        means = model.decoder.mean_states(pieces, advance).cpu()
    sizes, rows = means.new_tensor([len(piece) for piece in pieces])[:, None], torch.tensor(owners, device=HOST)
    sums = means.new_zeros(len(texts), means.shape[1]).index_add_(0, rows, means * sizes)
    return (sums / sizes.new_zeros(len(texts), 1).index_add_(0, rows, sizes)).to(fitting_device(model.decoder.device))


def _split(labels: Tensor, groups: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    kept, held = hold_out(groups, VALIDATION_SHARE, seed)
    if len(labels[kept].unique()) < 2:
        raise InputError("too few texts outside the largest class to measure an accuracy; add more, or give test")
    return kept, held


def _class_names(
    training: list[LabelledText], testing: list[LabelledText], order: Sequence[str] | None, default: str | None
) -> list[str]:
    found = sorted({row.label for row in training})
    named = listed(found)
    if len(found) < 2:
        raise InputError(f"data has only one class, {named}; a head needs at least two")
    if (distinct := len(set(first_copies(row.text for row in training)))) < max(_FEWEST_TEXTS, len(found) + 1):
        raise InputError(f"data has {distinct} distinct texts in {len(found)} classes: too few. Is the label first?")
    if order is not None and sorted(order) != found:
        raise InputError(f"classes must name each class of data once: {named}")
    if unknown := sorted(({row.label for row in testing} | {default or found[0]}) - set(found)):
        raise InputError(f"unknown class {unknown[0]!r}; data has {named}")
    return list(order or found)
