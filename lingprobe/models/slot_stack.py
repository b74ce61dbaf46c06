"""A slot-stack model behind the interface of a transformers one, so that the same hooks read and edit both."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.batches import Batch
from lingprobe.models.model_file import require_names, running
from lingprobe.models.next_token_loss import NextTokenLoss, summed_cross_entropy
from lingprobe_kernels import HOST, widest_float

_TRIAL_LENGTH = 5


class _Slot(nn.Module):
    """Stands where a block would: its input is one slot and its output the next."""

    def forward(self, previous: Tensor, slot: Tensor) -> Tensor:
        return slot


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
    def find_anatomy(self) -> Anatomy:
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
        return Anatomy(
            blocks=self._slots,
            projections=self._head_taps if editable else [],
            width=width,
            heads=heads,
            head_width=width // heads,
            causal=True,
            positions=self.file.SEQ_LEN,
            vocabulary=max(tables, default=sys.maxsize),
            stages=[[module for module in pair if isinstance(module, nn.Module)] for pair in pairs],
            heads_are_slices=True,
        )

    @torch.no_grad()
    def find_loss(self, anatomy: Anatomy) -> NextTokenLoss | None:
        """From `model(x)` if that gives logits, else from `model(x, y)` if that gives a mean loss."""
        tokens = self._trial_tokens()
        with suppress(InputError):
            logits = self._call(3, self._padded(tokens))
            if logits is not None and logits.shape[1] >= self._length and logits.shape[2] >= anatomy.vocabulary:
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
