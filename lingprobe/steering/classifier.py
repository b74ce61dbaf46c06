"""`AttributeHead`: a linear classifier on the mean of a text's final hidden states, with its training and its files."""

import json
import math
import os
import shlex
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.data.labelled import read_set, require_classes, require_like_classes, spelled_like
from lingprobe.data.sentence import Chat, Sentence, first_copies, group_numbers
from lingprobe.data.tables import Columns, Data, is_path, listed, named_sets
from lingprobe.data.text_files import parse_json, read_json_text
from lingprobe.decoding.base import ModelDecoder
from lingprobe.decoding.model import CausalModel, open_causal_model
from lingprobe.linear.grid import VALIDATION_SHARE, SolverSettings, hold_out
from lingprobe.models.identity import Signature, decoder_signature, matches_first_head
from lingprobe.models.loading import ModelSource
from lingprobe.models.tokenization import chat_tokens
from lingprobe.utils.devices import upload
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import read_tensors, require_writable_file, write_tensors
from lingprobe.utils.terminal import hidden_progress, shown_progress
from lingprobe_kernels import HOST, fitting_device, full_precision

if TYPE_CHECKING:
    from lingprobe.linear.estimators import SoftmaxProbe

_BUILT_IN_FOLDER = Path(__file__).with_name("trained_heads")

_MIN_TEXTS = 5

_PENALTIES = [10 ** (-step / 2) for step in range(11)]
_FOLDS = 5

_FORMAT, _FORMAT_VERSION = "lingprobe-attribute-head", "2"
_TENSORS, _FACTS = ("weight", "bias", "fingerprint"), ("classes", "default_class", "model", "accuracy")


class AttributeHead:
    """`weight` is [classes, width] and `bias` is [classes]. `classes` names them, as a list or as name -> index.

    A head from `train_head` also knows its `model` by name and by `signature`, and its held-out `accuracy`.
    One from a file of version 1 has a `fingerprint` of the model's embeddings in place of a signature.
    """

    __module__ = "lingprobe"

    def __init__(
        self,
        weight: Any,
        bias: Any,
        classes: Sequence[str] | Mapping[str, int] = (),
        default_class: str | int | None = None,
        *,
        model: str | None = None,
        signature: Signature | None = None,
        fingerprint: Tensor | None = None,
        accuracy: float | None = None,
    ) -> None:
        self.weight, self.bias = (torch.as_tensor(part, device=HOST).detach().float() for part in (weight, bias))
        if self.weight.ndim != 2 or len(self.weight) < 2 or self.bias.shape != self.weight.shape[:1]:
            shapes = f"{tuple(self.weight.shape)} and {tuple(self.bias.shape)}"
            raise InputError(f"a head needs a weight [classes, width] and a bias for 2 or more classes, not {shapes}")
        if not (self.weight.isfinite().all() and self.bias.isfinite().all()):
            raise InputError("the head's weights contain NaN or an infinite value")
        self.classes = dict(classes) if isinstance(classes, Mapping) else {str(n): i for i, n in enumerate(classes)}
        self.default_class, self.model, self.accuracy = default_class, model, accuracy
        self.signature, self.fingerprint = signature, fingerprint

    @classmethod
    def load(cls, path: str | os.PathLike[str], meta: str | os.PathLike[str] | None = None) -> "AttributeHead":
        """A file from `save`, or run_pplm.py's state dict, optionally with its JSON."""
        return cls(**read_head(Path(path), None if meta is None else Path(meta)))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_head(Path(path), self)

    def class_index(self, label: str | int | None) -> int:
        """`label` is a class's name or number, or None or -1 for the head's default. Names come first."""
        is_given = label is not None and (str(label) != "-1" or "-1" in self.classes)
        wanted = label if is_given else self.default_class
        index: object = self.classes.get(str(wanted), wanted)
        if isinstance(index, str) and index.isdecimal():
            index = int(index)
        if isinstance(index, Integral) and 0 <= int(index) < len(self.weight):
            return int(index)
        choices = ", ".join([*self.classes, f"0 to {len(self.weight) - 1}"])
        problem = "this head has no default class: give class_label" if wanted is None else f"unknown class {wanted!r}"
        raise InputError(f"{problem}; choose from {choices}")


HeadSource = str | os.PathLike[str] | AttributeHead


def open_head(
    discrim: HeadSource | None, weights: str | os.PathLike[str] | None, meta: str | os.PathLike[str] | None
) -> AttributeHead | str | None:
    """A built-in head stays a name until the model is known."""
    if discrim == "generic":
        if weights is None:
            raise InputError("discrim generic needs discrim_weights")
        return AttributeHead.load(weights, meta)
    is_path = isinstance(discrim, str | os.PathLike) and discrim not in defaults.HEADS
    if weights is not None or (meta is not None and not is_path):
        raise InputError("discrim_weights and discrim_meta go with discrim generic")
    if isinstance(discrim, AttributeHead | str | None) and not is_path:
        return discrim
    if not (isinstance(discrim, str | os.PathLike) and os.path.exists(discrim)):
        raise InputError(
            f"unknown head {discrim!r}: it is neither a file nor one of {', '.join(defaults.HEADS)}, generic"
        )
    return AttributeHead.load(discrim, meta)


def built_in_heads(name: str) -> list[AttributeHead]:
    """One for each model that has it."""
    return [AttributeHead.load(path) for path in sorted(_BUILT_IN_FOLDER.glob(f"{name}-*.safetensors"))]


def head_for(head: AttributeHead | str, decoder: ModelDecoder) -> AttributeHead:
    """The head itself, or the built-in one of that name, once it is known to fit the model."""
    training = f"lingprobe train-head --model {shlex.quote(decoder.name)} --data LABELLED.tsv --out HEAD.safetensors"
    if isinstance(head, str):
        built_in = built_in_heads(head)
        if fitting := [candidate for candidate in built_in if _was_trained_on(candidate, decoder)]:
            return fitting[0]
        models = " and ".join(sorted(str(candidate.model) for candidate in built_in))
        raise InputError(f"the built-in {head} head is for {models}; train one for this model with: {training}")
    if head.weight.shape[1] != decoder.width:
        raise InputError(f"the head has width {head.weight.shape[1]}, but the model's is {decoder.width}")
    if not _was_trained_on(head, decoder):
        raise InputError(f"the head was trained on another model, {head.model}; train one for this with: {training}")
    return head


def _was_trained_on(head: AttributeHead, decoder: ModelDecoder) -> bool:
    """A head that says nothing of its model is taken at the caller's word."""
    if head.weight.shape[1] != decoder.width:
        return False
    if head.signature is not None:
        return head.signature.matches(decoder_signature(decoder, head.signature))
    return head.fingerprint is None or matches_first_head(head.fingerprint, decoder)


def train_head(
    model: ModelSource = defaults.STEERED_MODEL,
    data: Data = None,
    test: Data = None,
    *,
    text_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    role: str = "all",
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
    """Fit a head on all of `data`, labelled texts or chats as `probe` takes them.

    Of a chat it reads every token, as it will while it steers, unless `role` picks some messages.
    `classes` sets their order; the default is alphabetical. Its `accuracy` is on `test` or the test rows of
    `split_column`, or else that of a fit that left out a fifth of `data`, on that fifth.
    """
    # Whatever can be refused is refused before the model loads.
    SolverSettings(l2, backend, seed)
    if data is None:
        raise InputError("give data: a table of labelled texts")
    columns = Columns.of(text_column, label_column, None, group_column, split_column, role)
    training, testing = _read_rows(data, test, columns)
    names = _class_names(training, testing, classes, default_class)
    if out is not None:
        require_writable_file(Path(out), inputs=filter(is_path, [*named_sets(data, "data").values(), test]))
    # Whole texts make large products, for which the torch back end needs no second layout of the weights.
    opened = open_causal_model(model, device, dtype, "torch")
    texts = [row.text.chat or row.text.text for row in training + testing]
    states = text_states(opened, texts, progress) if role == "all" else _role_states(opened, texts)
    labels = torch.tensor([names.index(row.label) for row in training + testing], device=states.device)
    copies = first_copies(row.text.text for row in training + testing)
    groups = labels.new_tensor(group_numbers([row.text for row in training], [row.group for row in training]))
    if repeats := sum(first < len(training) for first in copies[len(training) :]):
        message = f"{repeats:,} of {len(testing):,} test texts also occur in training, which can raise the accuracy"
        warnings.warn(message, stacklevel=2)

    def fit(rows: Tensor | slice) -> "SoftmaxProbe":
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


class _Row(NamedTuple):
    label: str
    text: Sentence
    group: str | None


def _read_rows(data: Data, test: Data, columns: Columns) -> tuple[list[_Row], list[_Row]]:
    """Those that train and those that test. Several sets are joined."""
    if len(columns.labels) > 1 or (test is not None and columns.split):
        raise InputError("a head takes one --label-column, and either --test or --split-column")
    sets = [read_set(own, name, columns) for name, own in named_sets(data, "data").items()]
    tests = [read_set(own, name, replace(columns, split=None)) for name, own in named_sets(test, "test").items()]
    if columns.group and all(own.groups is None for own in sets):
        sets[0].table.require(columns.group, "--group-column")
    sides: tuple[list[_Row], list[_Row]] = [], []
    for number, own in enumerate(spelled_like(own, sets[0]) for own in sets + tests):
        if own.per_word:
            raise InputError(f"{own.table.origin} has a label for each word, but a head needs one for each text")
        labels, is_test = own.classes(defaults.TEXT_TASK), number >= len(sets)
        if is_test:
            require_like_classes(own, sets[0], defaults.TEXT_TASK, strictly=len(sets) == 1)
        else:
            pairs = [(label, text.text) for label, text in zip(labels, own.sentences, strict=True)]
            require_classes(own.table.origin, pairs, own.columns[defaults.TEXT_TASK])
            if min(len(set(labels)), len(set(sets[0].classes(defaults.TEXT_TASK)))) > 1:  # else, a file for each class
                require_like_classes(own, sets[0], defaults.TEXT_TASK, strictly=False)
        for row, pair in enumerate(zip(labels, own.sentences, strict=True)):
            is_held = is_test or bool(not tests and own.held and own.held[row])
            sides[is_held].append(_Row(*pair, own.groups[row] if own.groups else None))
    return sides


def text_states(model: CausalModel, texts: Sequence[str | Chat], progress: bool = False) -> Tensor:
    """[texts, width]. A text longer than the context is read in pieces, each after a start token."""
    room, pieces, owners = model.decoder.context - len(model.start), [], []
    strings = [text for text in texts if isinstance(text, str)]
    contexts = iter(model.contexts(strings) if strings else ())
    for number, text in enumerate(texts):
        token_ids = next(contexts) if isinstance(text, str) else chat_tokens(model.tokenizer, text).ids
        later = range(model.decoder.context, len(token_ids), room)
        pieces += [token_ids[: later.start], *(model.start + token_ids[first : first + room] for first in later)]
        owners += [number] * (1 + len(later))
    stage = (shown_progress if progress else hidden_progress)("Reading the texts", sum(map(len, pieces)))
    with stage as advance, full_precision(model.decoder.device):
        means = model.decoder.mean_states(pieces, advance).cpu()
    sizes, rows = means.new_tensor([len(piece) for piece in pieces])[:, None], torch.tensor(owners, device=HOST)
    sums = means.new_zeros(len(texts), means.shape[1]).index_add_(0, rows, means * sizes)
    return (sums / sizes.new_zeros(len(texts), 1).index_add_(0, rows, sizes)).to(fitting_device(model.decoder.device))


def _role_states(model: CausalModel, chats: Sequence[str | Chat]) -> Tensor:
    """[chats, width]: the mean over the messages that each one's role picks."""
    means = []
    for chat in chats:
        if isinstance(chat, str):
            raise InputError(f"--role is for lists of messages, unlike {chat[:40]!r}")
        token_ids, _, pooled = chat_tokens(model.tokenizer, chat)
        if pooled[-1] >= model.decoder.context:
            raise InputError(
                f"{chat.place}: the chat is longer than the model's context; shorten it, or use --role all"
            )
        with full_precision(model.decoder.device):
            states = model.decoder.read_one(token_ids[: pooled[-1] + 1])[1].flatten(0, -2)
        means.append(states[upload([torch.tensor(pooled, device=HOST)], states.device)].float().mean(0))
    return torch.stack(means).to(fitting_device(model.decoder.device))


def _split(labels: Tensor, groups: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    kept, held = hold_out(groups, VALIDATION_SHARE, seed)
    if len(labels[kept].unique()) < 2:
        raise InputError("too few texts outside the largest class to measure an accuracy; add more, or give test")
    return kept, held


def _class_names(
    training: list[_Row], testing: list[_Row], order: Sequence[str] | None, default: str | None
) -> list[str]:
    found = sorted({row.label for row in training})
    named = listed(found)
    if len(found) < 2:
        raise InputError(f"data has only one class, {named}; a head needs at least two")
    if (distinct := len(set(first_copies(row.text.text for row in training)))) < max(_MIN_TEXTS, len(found) + 1):
        raise InputError(f"data has {distinct} distinct texts in {len(found)} classes: too few. Is the label first?")
    if order is not None and sorted(order) != found:
        raise InputError(f"classes must name each class of data once: {named}")
    if unknown := sorted(({row.label for row in testing} | {default or found[0]}) - set(found)):
        raise InputError(f"unknown class {unknown[0]!r}; data has {named}")
    return list(order or found)


def fit_head(
    states: Tensor, labels: Tensor, groups: Tensor, l2: float | str = "auto", backend: str = "auto", seed: int = 0
) -> "SoftmaxProbe":
    """`labels` are numbers from 0. Rows of one group stay in one fold.

    The penalty is chosen by cross-validated log-loss: steering and ranking use probabilities, not only the top class.
    """
    from lingprobe.linear.estimators import SoftmaxProbe  # only here, so that steering does not wait for scikit-learn

    if l2 == "auto":
        distinct, numbers = groups.unique(return_inverse=True)
        order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed), device=HOST)
        folds, lowest = order.to(groups.device)[numbers] % _FOLDS, math.inf
        for penalty in _PENALTIES:
            loss = sum(
                _log_loss(SoftmaxProbe(penalty, backend), states, labels, folds == fold) for fold in range(_FOLDS)
            )
            if loss >= lowest:
                break
            l2, lowest = penalty, loss
    return SoftmaxProbe(l2, backend).fit(states, labels)


def _log_loss(probe: "SoftmaxProbe", states: Tensor, labels: Tensor, held: Tensor) -> float:
    """Summed over the held rows. A class that the others lack costs the same at any penalty, and is left out."""
    known = labels[~held].unique()
    scored = held & torch.isin(labels, known)
    if len(known) < 2 or not scored.any():
        return 0.0
    probabilities = probe.fit(states[~held], labels[~held]).predict_proba(states[scored])
    return -float(
        probabilities.gather(1, torch.searchsorted(known, labels[scored])[:, None]).clamp_min(1e-12).log().sum()
    )


def write_head(path: Path, head: Any) -> None:
    tensors = {name: value for name in _TENSORS if (value := getattr(head, name)) is not None}
    facts = {name: json.dumps(getattr(head, name), default=str) for name in (*_FACTS, "signature")}
    write_tensors(path, _FORMAT, _FORMAT_VERSION, tensors, facts)


def read_head(path: Path, meta: Path | None) -> dict[str, Any]:
    """The arguments of `AttributeHead`, from our own file, or run_pplm.py's state dict with its optional JSON."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if is_safetensors and meta is not None:
        raise InputError(f"{path} names its own classes, so it takes no discrim_meta")
    return _read_safetensors(path) if is_safetensors else _read_state_dict(path, meta)


def _read_safetensors(path: Path) -> dict[str, Any]:
    otherwise = "is not an attribute head; `lingprobe train-head` makes one"
    tensors, facts = read_tensors(path, _FORMAT, _FORMAT_VERSION, otherwise)
    try:
        parts: dict[str, Any] = {"weight": tensors["weight"], "bias": tensors["bias"]}
        parts["fingerprint"] = tensors.get("fingerprint")
        signature = None if facts["format_version"] == "1" else json.loads(facts["signature"])
        parts["signature"] = signature and Signature.parse(signature)
        return parts | {name: json.loads(facts[name]) for name in _FACTS}
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_state_dict(path: Path, meta: Path | None) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise InputError(f"{path} is neither a trained head nor a torch file of plain tensors") from error
    if not (isinstance(state, Mapping) and all(isinstance(state.get(k), Tensor) for k in ("mlp.weight", "mlp.bias"))):
        raise InputError(f"{path} does not hold the tensors mlp.weight and mlp.bias")
    facts = {} if meta is None else _read_meta(meta)
    for key, actual in zip(("class_size", "embed_size"), state["mlp.weight"].shape, strict=False):
        if facts.get(key, actual) != actual:
            raise InputError(f"{meta} gives {key} {facts[key]!r}, but {path} has {actual}")
    names = {"classes": facts.get("class_vocab", ()), "default_class": facts.get("default_class")}
    return {"weight": state["mlp.weight"], "bias": state["mlp.bias"]} | names


def _read_meta(path: Path) -> dict[str, Any]:
    facts = parse_json(read_json_text(path), path, parse_float=_whole_if_possible)
    if not isinstance(facts, dict) or not isinstance(facts.get("class_vocab", {}), dict):
        raise InputError(f"{path} must hold a JSON object, whose class_vocab maps names to class numbers")
    return facts


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
