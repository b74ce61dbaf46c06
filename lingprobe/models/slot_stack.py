"""A user's slot-stack model: its Python file, its checkpoint and its validation sequences.

`SlotStack` gives it the interface of a transformers model, so that the same hooks read and edit both.
"""

import argparse
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional

from lingprobe.data.raw_text import Annotator
from lingprobe.data.sentence import Sentence, first_copies
from lingprobe.models.capture import Batch, NextTokenLoss, summed_cross_entropy
from lingprobe.models.projections import HeadShape
from lingprobe.models.spec import ModelSpec
from lingprobe.models.tokenization import ByteTokenizer, EncodedText, Frame, Tokens, places_in
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, widest_float

_TRIAL_LENGTH = 5

_MODULE_NAME = "lingprobe_model_file"
# What torch.compile and DistributedDataParallel put before a weight's name.
_WRAPPERS = ("_orig_mod", "module")
# Inert values that training scripts often save beside the weights.
_PLAIN_TYPES: list[Any] = [
    argparse.Namespace,
    type(Path()),
    numpy.ndarray,
    numpy.dtype,
    numpy.empty(0).__reduce__()[0],
    numpy.float64(0).__reduce__()[0],
    *{type(numpy.dtype(code)) for code in "?bBhHiIlLqQefd"},
]

_MIN_TEXT_LENGTH = 20
_TRIES_PER_SEQUENCE = 20


class SlotStack(nn.Module):
    """`dtype` is what activations are kept in; the file's `amp_ctx` decides what they are computed in."""

    def __init__(self, path: Path, file: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.path, self.file, self.device, self.dtype = path, file, device, dtype
        require_names(path, file, "the file", ("DeltaLM", "SEQ_LEN", "amp_ctx", "probe_positions"))
        with running(path, "DeltaLM()"), HOST:  # where the seed decides the weights
            self.model: Any = file.DeltaLM().to(device).eval()
        require_names(path, self.model, "DeltaLM", ("run", "atts", "ffns", "H"))
        self._slots: list[nn.Module] = [_Slot() for _ in self.model.atts]
        self._head_taps: list[nn.Module] = [nn.Identity() for _ in self.model.atts]
        for attention, tap in zip(self.model.atts, self._head_taps, strict=True):
            attention.forward = partial(self._tapped, attention.forward, tap)
        self._length = self._shortest_input = 0

    def forward(self, input_ids: Tensor, **ignored: object) -> None:
        """The model is causal, so padding on the right needs no mask."""
        for block, slots in zip(self._slots, pairwise(self._run(input_ids)), strict=True):
            block(*slots)

    @torch.no_grad()
    def find_model_spec(self) -> ModelSpec:
        """Runs a few tokens. `projections` stays empty if editing `atts[k]`'s output would not edit slot k + 1."""
        tapped: list[Tensor] = []
        with ExitStack() as hooks:
            for tap in self._head_taps:
                hooks.enter_context(tap.register_forward_pre_hook(lambda _, args: tapped.append(args[0].clone())))
            try:
                slots = self._run(self._trial_tokens())
            except InputError:  # it may take nothing shorter than what it was trained on
                self._shortest_input = self.file.SEQ_LEN
                tapped.clear()
                slots = self._run(self._trial_tokens())
        width, heads = slots[0].shape[2], self.model.H
        if not isinstance(heads, int) or heads < 1 or width % heads:
            raise InputError(f"{self.path}: slots of width {width} cannot hold H = {heads!r} equal heads")
        editable = len(tapped) == len(slots) - 1 and all(
            torch.equal(output.to(slot.dtype), slot) for output, slot in zip(tapped, slots[1:], strict=True)
        )
        tables = [module.num_embeddings for module in self.model.modules() if isinstance(module, nn.Embedding)]
        pairs = zip(self.model.atts, self.model.ffns, strict=False)
        return ModelSpec(
            blocks=self._slots,
            projections=dict(enumerate(self._head_taps, 1)) if editable else {},
            width=width,
            head_shapes=dict.fromkeys(range(1, len(self._slots) + 1), HeadShape(heads, width // heads)),
            causal=True,
            positions=self.file.SEQ_LEN,
            vocabulary=max(tables, default=sys.maxsize),
            stages=[[module for module in pair if isinstance(module, nn.Module)] for pair in pairs],
            heads_are_slices=True,
        )

    @torch.no_grad()
    def find_loss(self, spec: ModelSpec) -> NextTokenLoss | None:
        """From `model(x)` if that gives logits, else from `model(x, y)` if that gives a mean loss."""
        tokens = self._trial_tokens()
        with suppress(InputError):
            logits = self._call(3, self._padded(tokens))
            if logits is not None and logits.shape[1] >= self._length and logits.shape[2] >= spec.vocabulary:
                return NextTokenLoss(self._losses_from_logits, self)
        with suppress(InputError):
            # Its loss would count any padding.
            if not self._shortest_input and self._call(0, self._padded(tokens), tokens) is not None:
                return NextTokenLoss(self._own_loss, self, batch_tokens=1)
        return None

    def _losses_from_logits(self, batch: Batch) -> Tensor:
        self(batch.token_ids)
        logits: Any = self._call(3, self._padded(batch.token_ids))
        return summed_cross_entropy(logits[:, : self._length], batch)

    def _own_loss(self, batch: Batch) -> Tensor:
        self(batch.token_ids)
        mean: Any = self._call(0, self._padded(batch.token_ids[:, :-1]), batch.token_ids[:, 1:])
        return self._length * mean.to(widest_float(mean.device))[None]

    def _call(self, axes: int, *inputs: Tensor) -> Tensor | None:
        """The first of the model's outputs that has so many axes."""
        with running(self.path, "DeltaLM.forward"), self.file.amp_ctx():
            result = self.model(*inputs)
        outputs = result if isinstance(result, tuple | list) else [result]
        return next((output for output in outputs if isinstance(output, Tensor) and output.ndim == axes), None)

    def _run(self, token_ids: Tensor) -> list[Tensor]:
        inputs, count = self._padded(token_ids), len(self._slots) + 1
        with running(self.path, "run(x, keep_slots=True)"), self.file.amp_ctx():
            _, slots = self.model.run(inputs, keep_slots=True)
            shapes = [tuple(slot.shape) for slot in slots]
        if len(shapes) != count or set(shapes) != {(*inputs.shape, shapes[0][-1])}:
            raise InputError(
                f"{self.path}: run(x, keep_slots=True) must return (output, slots), with {count} slots of one shape, "
                "[batch, length, width]: the embeddings, then the output of each of atts"
            )
        return [slot[:, : self._length] for slot in slots]

    def _padded(self, token_ids: Tensor) -> Tensor:
        self._length = token_ids.shape[1]
        return functional.pad(token_ids, (0, max(self._shortest_input - self._length, 0)))

    def _tapped(self, attend: Callable[..., Any], tap: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = attend(*args, **kwargs)
        if not isinstance(output, Tensor):
            return output
        if output.shape[1] == self._length:
            return tap(output)
        return torch.cat([tap(output[:, : self._length]), output[:, self._length :]], dim=1)

    def _trial_tokens(self) -> Tensor:
        return torch.arange(min(_TRIAL_LENGTH, self.file.SEQ_LEN), device=self.device)[None]


class _Slot(nn.Module):
    """Stands where a block would: its input is one slot and its output the next."""

    def forward(self, previous: Tensor, slot: Tensor) -> Tensor:
        return slot


def is_model_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".py" and not Path(source).is_dir()


def import_model_file(path: Path) -> ModuleType:
    """The file may import its neighbours, and sees a command line with no options."""
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"cannot read the model file {path}")
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        with running(path, "importing it"):
            spec.loader.exec_module(module)
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
    return module


def require_names(path: Path, owner: object, what: str, names: Iterable[str]) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise InputError(
            f"{path}: {what} lacks {', '.join(missing)}, which the slot-stack protocol needs; "
            "add what is missing, as in docs/custom-models.md"
        )


@contextmanager
def running(path: Path, action: str) -> Iterator[None]:
    """A failure in the user's code becomes a message with its last line in that file."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if Path(frame.filename).absolute() == path.absolute()]
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path}{''.join(lines[-1:])}: {action} failed: {type(error).__name__}: {cause}") from error


def load_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> object:
    """Fill the model from `{"model": state_dict, "step": ...}` or a bare state dict. Returns the step, if any."""
    try:
        with torch.serialization.safe_globals(_PLAIN_TYPES):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise InputError(
            f"{path} is not a checkpoint of plain tensors; save {{'model': model.state_dict()}} with torch.save"
        ) from error
    weights = saved.get("model", saved) if isinstance(saved, Mapping) else None
    if not (isinstance(weights, Mapping) and any(isinstance(value, Tensor) for value in weights.values())):
        raise InputError(f"{path} holds no weights; save the model's state dict under the key 'model'")
    own = model.state_dict()
    own_names = {_unwrapped(name): name for name in own}
    weights = {name if name in own else own_names.get(_unwrapped(name), name): value for name, value in weights.items()}
    if problems := list(_misfits(weights, own)):
        more = f", and {len(problems) - 1} more differences" * (len(problems) > 1)
        raise InputError(
            f"the checkpoint {path} does not fit the model: {problems[0]}{more}; "
            "use the model file, and the sizes, that it was trained with"
        )
    model.load_state_dict(weights)
    return saved.get("step")


def _unwrapped(name: object) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def _misfits(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[str]:
    for name, value in own.items():
        if name not in saved:
            yield f"it lacks {name}"
        elif (shape := list(getattr(saved[name], "shape", ()))) != (wanted := list(getattr(value, "shape", ()))):
            yield f"its {name} has shape {shape}, but the model's has {wanted}"
    yield from (f"the model has no {name}" for name in saved if name not in own)


class Shards(NamedTuple):
    text: EncodedText
    row_counts: list[int]  # of each sequence
    repeated: int  # sequences that were left out because they came before, as when the loader starts over


def read_shards(stack: SlotStack, tokenizer: ByteTokenizer, count: int, annotator: Annotator, pool: str) -> Shards:
    """The model's own validation sequences, as annotated rows."""
    decoded = ((ids, *tokenizer.decode(ids)) for ids in islice(_sequences(stack), count * _TRIES_PER_SEQUENCE))
    usable = list(islice((item for item in decoded if len(item[1].strip()) >= _MIN_TEXT_LENGTH), count))
    if len(usable) < count:
        raise InputError(f"{stack.path}: only {len(usable)} of ShardLoader's sequences spell enough text to annotate")
    distinct = list({tuple(item[0]): item for item in usable}.values())
    if len(distinct) < 2:
        raise InputError(f"{stack.path}: ShardLoader gives one sequence again and again, which leaves none to test on")
    annotated = list(annotator.annotate([text for _, text, _ in distinct]))
    copies = first_copies(sentence.text for sentences in annotated for _, sentence in sentences)
    encoded, row_counts, first_sentence = EncodedText(), [], 0
    for (ids, text, offsets), sentences in zip(distinct, annotated, strict=True):
        words, places = [], []
        for number, (start, sentence) in enumerate(sentences, first_sentence):
            words += [replace(word, start=start + word.start, end=start + word.end) for word in sentence.words]
            places += places_in(sentence, number, copies[number])
        before, first_sentence = len(encoded.sources), first_sentence + len(sentences)
        encoded.add(Sentence(text, words), places, Tokens(ids, offsets), Frame([], [], len(ids), causal=True), pool)
        row_counts.append(len(encoded.sources) - before)
    return Shards(encoded, row_counts, count - len(distinct))


def _sequences(stack: SlotStack) -> Iterator[list[int]]:
    file = stack.file
    require_names(stack.path, file, "the file", ("ShardLoader", "DATA_DIR", "MICRO_BATCH"))
    require_names(stack.path, file.ShardLoader, "ShardLoader", ("reset", "next_batch"))
    # A loader that can insert tokens for training must leave the text as it is.
    options = {"insert_p": 0.0} if "insert_p" in inspect.signature(file.ShardLoader).parameters else {}
    device = str(stack.device) if isinstance(getattr(file, "device", None), str) else stack.device
    with running(stack.path, f"reading the val shards in {file.DATA_DIR}"):
        loader = file.ShardLoader(file.DATA_DIR, "val", file.MICRO_BATCH, file.SEQ_LEN, **options)
        loader.reset()
        while len(token_ids := loader.next_batch(device)[0]):
            yield from token_ids.tolist()
