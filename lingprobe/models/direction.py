"""`Direction`: what a probe found, as a vector in a model's activations that can steer it or leave for other tools."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lingprobe.models.identity import Signature
from lingprobe.models.sites import HEADS, RESIDUAL
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import drafted, read_tensors, write_tensors

_FORMAT, _VERSION = "lingprobe-direction", "1"
_TENSORS = ("vector", "spread", "means", "norm")
_FIRST_GGUF_LAYER = 2


@dataclass(frozen=True, eq=False, repr=False)
class Direction:
    """From `Probes.direction` or `Direction.load`. Its tensors are fp32, on the host.

    Layer k of the residual stream is the output of block k, counted from 1, and layer 0 is the first block's input.
    The last layer comes before the model's final norm. A direction over K heads has a first axis of K on each tensor.
    """

    __module__ = "lingprobe"

    vector: Tensor  # [width], of unit length, in raw activations, toward the positive class
    layer: int  # over heads, the deepest of theirs
    spread: Tensor  # [], the standard deviation of the training rows along the vector
    means: Tensor  # [2], where the negative and the positive class's mean lie along it
    norm: Tensor  # [], the root mean square of the training rows' lengths
    heads: tuple[tuple[int, int], ...] = ()  # (layer, head), both from 1, the best first
    site: str = RESIDUAL  # "heads" for a direction over heads
    classes: tuple[str, ...] = ()  # the negative, then the positive
    model: str = ""
    signature: Signature | None = None  # of the model's final states; None if the model is unknown

    def __post_init__(self) -> None:
        lead = (len(self.heads),) if self.heads else ()
        shapes = [tuple(getattr(self, name).shape) for name in _TENSORS]
        if shapes != [(*lead, *shapes[0][-1:]), lead, (*lead, 2), lead] or bool(self.heads) != (self.site == HEADS):
            raise InputError(f"a direction's tensors, of shapes {shapes}, do not fit {len(self.heads)} heads")
        if not all(getattr(self, name).isfinite().all() for name in _TENSORS):
            raise InputError("a direction's numbers must be finite")
        if not (isinstance(self.layer, int) and self.layer >= 0):
            raise InputError(f"a direction's layer must be a whole number from 0, not {self.layer!r}")

    def __repr__(self) -> str:
        place = f"{len(self.heads)} heads" if self.heads else f"layer {self.layer}"
        return f"<Direction at {place}{' from {!r} toward {!r}'.format(*self.classes) if self.classes else ''}>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .safetensors, which `load` reads, or as .gguf, a control vector for llama.cpp."""
        path = Path(path)
        if path.suffix.lower() == ".gguf":
            self._write_gguf(path)
        elif path.suffix.lower() == ".safetensors":
            facts = {name: value for name, value in vars(self).items() if name not in _TENSORS}
            tensors = {name: getattr(self, name) for name in _TENSORS}
            write_tensors(path, _FORMAT, _VERSION, tensors, {"facts": json.dumps(facts, default=str)})
        else:
            raise InputError(f"cannot write to {path}: a direction's file ends in .safetensors or .gguf")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Direction:
        """From a .safetensors file that `save` wrote."""
        if (path := Path(path)).suffix.lower() == ".gguf":
            raise InputError(f"{path} is for llama.cpp; save the direction as .safetensors to read it again")
        if not path.is_file():
            raise InputError(f"cannot read {path}: no such file")
        tensors, metadata = read_tensors(
            path, _FORMAT, _VERSION, "does not hold a direction; Direction.save writes one"
        )
        try:
            facts = json.loads(metadata["facts"])
            facts["heads"], facts["classes"] = tuple(map(tuple, facts["heads"])), tuple(facts["classes"])
            facts["signature"] = facts["signature"] and Signature.parse(facts["signature"])
            return cls(**facts | tensors)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}") from error

    def _write_gguf(self, path: Path) -> None:
        """llama.cpp adds `direction.N` to the output of its block N, counted from 0, and refuses an N of 0."""
        if self.site != RESIDUAL or self.layer < _FIRST_GGUF_LAYER:
            place = f"layer {self.layer}" if self.site == RESIDUAL else f"the site {self.site}"
            raise InputError(
                f"llama.cpp steers only the residual stream, from layer {_FIRST_GGUF_LAYER} on, and this direction is "
                f"at {place}; choose another, or save it as .safetensors"
            )
        from gguf import GGUFWriter

        with drafted(path) as draft:
            writer = GGUFWriter(draft, "controlvector")
            writer.add_string("controlvector.model_hint", Path(self.model).name or "unknown")
            writer.add_uint32("controlvector.layer_count", 1)
            writer.add_float32("lingprobe.spread", float(self.spread))
            writer.add_tensor(f"direction.{self.layer - 1}", self.vector.to(torch.float32).contiguous().numpy())
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
