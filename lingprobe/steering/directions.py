"""Steering by probes' directions: each is added to the activations, at a length that its effect on the model sets."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lingprobe.decoding.model import CausalModel
from lingprobe.decoding.shift import Vectors
from lingprobe.models.direction import Direction
from lingprobe.models.identity import decoder_signature
from lingprobe.steering.attributes import CALIBRATION_TEXT
from lingprobe.utils.errors import InputError

_One = Direction | str | os.PathLike[str]
DirectionSource = _One | tuple[_One, float] | Sequence[_One | tuple[_One, float]]

_DIVERGENCE = 0.3  # nats for each token of ordinary text, at strength 1
_TOKENS = 32
_FIRST_LENGTH, _MAX_FACTOR, _MAX_TRIALS, _NEAR = 4.0, 4.0, 12, 1.25  # lengths are in units of a direction's spread


def read_directions(source: DirectionSource | None) -> list[tuple[Direction, float]]:
    """Each direction, given as itself or as its file, with the weight that it was paired with, or else 1."""
    if source is None:
        return []
    items: list[Any] = list(source) if isinstance(source, list | tuple) and not _is_pair(source) else [source]
    found = []
    for own, weight in (item if _is_pair(item) else (item, 1.0) for item in items):
        if not isinstance(own, Direction | str | os.PathLike):
            raise InputError(f"direction takes a Direction or its file, with a weight if you wish, not {own!r:.60}")
        if not math.isfinite(weight):
            raise InputError(f"a direction's weight must be a finite number, not {weight!r}")
        found.append((own if isinstance(own, Direction) else Direction.load(own), float(weight)))
    return found


def _is_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], Real)


class DirectionScaler:
    """A layer's activations have no common unit, so a length is measured by how far it moves the next token."""

    def __init__(self, model: CausalModel) -> None:
        self._decoder = model.decoder
        self._text = model.contexts([CALIBRATION_TEXT])[0][: min(_TOKENS, model.decoder.context)]
        self._lengths: WeakKeyDictionary[Direction, dict[float, float]] = WeakKeyDictionary()

    def vectors(self, directions: Sequence[tuple[Direction, float]], strength: float) -> Vectors:
        """What to add at each site and layer, for all the directions together."""
        total: dict[tuple[str, int], Tensor] = {}
        for direction, weight in directions:
            if direction not in self._lengths:
                self._require_fit(direction)
            lengths, unit = self._lengths.setdefault(direction, {}), self._in_spreads(direction)
            if (sign := math.copysign(1, weight * strength)) not in lengths:
                lengths[sign] = self._length(unit, sign)
            for place, vector in unit.items():
                total[place] = total.get(place, 0) + vector * (lengths[sign] * abs(weight * strength))
        return total

    def _require_fit(self, direction: Direction) -> None:
        decoder, signature = self._decoder, direction.signature
        if signature is not None and not signature.matches(decoder_signature(decoder, signature)):
            other = direction.model or "one with no name"
            raise InputError(f"this direction is from another model, {other}; probe the model that you steer")
        for layer, head in direction.heads or [(direction.layer, 1)]:
            if not (direction.site != "residual") <= layer <= decoder.layers:
                raise InputError(f"the direction is at layer {layer}, but the model has {decoder.layers} layers")
            if direction.heads and not 1 <= head <= decoder.heads_of(layer - 1):
                raise InputError(f"the direction is at head {layer},{head}, which the model does not have")
            width = direction.vector.shape[-1] * (decoder.heads_of(layer - 1) if direction.heads else 1)
            if width != (needed := decoder.site_width(direction.site)):
                raise InputError(f"the direction is {width} wide, but the model's site {direction.site} is {needed}")

    def _in_spreads(self, direction: Direction) -> Vectors:
        """Each head moves by its own spread, as in Li et al.'s inference-time intervention."""
        scaled = (direction.vector * direction.spread[..., None]).to(self._decoder.device, torch.float32)
        if not direction.heads:
            return {(direction.site, direction.layer): scaled}
        layers: dict[int, Tensor] = {}
        for (layer, head), vector in zip(direction.heads, scaled, strict=True):
            layers.setdefault(layer, vector.new_zeros(self._decoder.heads_of(layer - 1), len(vector)))[head - 1] = (
                vector
            )
        return {(direction.site, layer): heads.flatten() for layer, heads in layers.items()}

    def _length(self, unit: Vectors, length: float) -> float:
        """With the sign of `length`. The divergence grows about as the square, so a few trials find it."""
        length *= _FIRST_LENGTH
        for _ in range(_MAX_TRIALS):
            added = {place: vector * length for place, vector in unit.items()}
            moved = self._decoder.text_log_probabilities(self._text, added, first=2)
            divergence = float((moved.exp() * (moved - self._plain)).sum(1).mean())
            factor = min(math.sqrt(_DIVERGENCE / divergence), _MAX_FACTOR) if divergence > 0 else _MAX_FACTOR
            length *= factor
            if 1 / _NEAR < factor < _NEAR:
                return length
        if factor == _MAX_FACTOR:
            raise InputError("the direction does not move the model's next token, at any length")
        return length

    @cached_property
    def _plain(self) -> Tensor:
        return self._decoder.text_log_probabilities(self._text, first=2)
