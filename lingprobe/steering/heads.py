"""Attribute heads: linear classifiers on the mean of a text's final hidden states."""

import os
import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.errors import InputError
from lingprobe.models.decoder import Decoder
from lingprobe.models.signature import Signature, decoder_signature, matches_first_head
from lingprobe.steering.head_files import read_head, write_head
from lingprobe_kernels import HOST

_FOLDER = Path(__file__).with_name("trained_heads")


class AttributeHead:
    """`weight` is [classes, width] and `bias` is [classes]. `classes` names them, as a list or as name -> index.

    A head from `train_head` also knows its `model` by name and by `signature`, and its held-out `accuracy`.
    One from a file of version 1 has a `fingerprint` of the model's embeddings in place of a signature.
    """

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
    return [AttributeHead.load(path) for path in sorted(_FOLDER.glob(f"{name}-*.safetensors"))]


def head_for(head: AttributeHead | str, decoder: Decoder) -> AttributeHead:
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


def _was_trained_on(head: AttributeHead, decoder: Decoder) -> bool:
    """A head that says nothing of its model is taken at the caller's word."""
    if head.weight.shape[1] != decoder.width:
        return False
    if head.signature is not None:
        return head.signature.matches(decoder_signature(decoder, head.signature))
    return head.fingerprint is None or matches_first_head(head.fingerprint, decoder)
