"""Attribute heads: linear classifiers on the mean of a text's final hidden states."""

import json
import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lingprobe.corpus.text_files import read_text
from lingprobe.errors import InputError


class AttributeHead:
    """`weight` is [classes, width] and `bias` is [classes]. `classes` names them, as a list or as name -> index."""

    def __init__(
        self,
        weight: Any,
        bias: Any,
        classes: Sequence[str] | Mapping[str, int] = (),
        default_class: str | int | None = None,
    ) -> None:
        self.weight, self.bias = (torch.as_tensor(part).detach().float() for part in (weight, bias))
        if self.weight.ndim != 2 or len(self.weight) < 2 or self.bias.shape != self.weight.shape[:1]:
            shapes = f"{tuple(self.weight.shape)} and {tuple(self.bias.shape)}"
            raise InputError(f"a head needs a weight [classes, width] and a bias for 2 or more classes, not {shapes}")
        if not (self.weight.isfinite().all() and self.bias.isfinite().all()):
            raise InputError("the head's weights contain NaN or an infinite value")
        self.classes = dict(classes) if isinstance(classes, Mapping) else {str(n): i for i, n in enumerate(classes)}
        self.default_class = default_class

    @classmethod
    def load(cls, weights: str | os.PathLike[str], meta: str | os.PathLike[str] | None = None) -> "AttributeHead":
        """From run_pplm.py's files: a state dict with `mlp.weight` and `mlp.bias`, and optionally its JSON."""
        try:
            state = torch.load(weights, map_location="cpu", weights_only=True)
        except OSError as error:
            raise InputError(f"cannot read {weights}: {error.strerror}") from error
        except Exception as error:  # the unpickler raises whatever the bytes lead it to
            raise InputError(f"{weights} is not a torch file of plain tensors") from error
        if not (
            isinstance(state, Mapping) and all(isinstance(state.get(k), Tensor) for k in ("mlp.weight", "mlp.bias"))
        ):
            raise InputError(f"{weights} does not hold the tensors mlp.weight and mlp.bias")
        facts = {} if meta is None else _read_meta(Path(meta))
        head = cls(state["mlp.weight"], state["mlp.bias"], facts.get("class_vocab", ()), facts.get("default_class"))
        for key, actual in zip(("class_size", "embed_size"), head.weight.shape, strict=True):
            if facts.get(key, actual) != actual:
                raise InputError(f"{meta} gives {key} {facts[key]!r}, but {weights} has {actual}")
        return head

    def class_index(self, label: str | int | None) -> int:
        """`label` is a class's name or number, or None for the head's default."""
        wanted = self.default_class if label is None else label
        index: object = self.classes.get(wanted, wanted) if isinstance(wanted, str) else wanted
        if isinstance(index, str) and index.isdecimal():
            index = int(index)
        if isinstance(index, Integral) and 0 <= int(index) < len(self.weight):
            return int(index)
        choices = ", ".join([*self.classes, f"0 to {len(self.weight) - 1}"])
        problem = "this head has no default class: give class_label" if wanted is None else f"unknown class {wanted!r}"
        raise InputError(f"{problem}; choose from {choices}")


def open_head(
    discrim: "str | os.PathLike[str] | AttributeHead | None",
    weights: str | os.PathLike[str] | None,
    meta: str | os.PathLike[str] | None,
) -> AttributeHead | None:
    if discrim == "generic":
        if weights is None:
            raise InputError("discrim generic needs discrim_weights")
        return AttributeHead.load(weights, meta)
    if weights is not None or (meta is not None and not isinstance(discrim, str | os.PathLike)):
        raise InputError("discrim_weights and discrim_meta go with discrim generic")
    if discrim is None or isinstance(discrim, AttributeHead):
        return discrim
    if not (isinstance(discrim, str | os.PathLike) and os.path.exists(discrim)):
        raise InputError(f"unknown head {discrim!r}: give a head's file, or generic with discrim_weights")
    return AttributeHead.load(discrim, meta)


def _read_meta(path: Path) -> dict[str, Any]:
    try:
        facts = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not JSON: {error.msg}") from error
    if not isinstance(facts, dict) or not isinstance(facts.get("class_vocab", {}), dict):
        raise InputError(f"{path} must hold a JSON object, whose class_vocab maps names to class numbers")
    return facts
