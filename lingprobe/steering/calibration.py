"""The units in which `strength` measures a model: the spread of its cache and its states on ordinary text."""

from typing import NamedTuple

from torch import Tensor

from lingprobe.models.causal_model import CausalModel

_TEXT = (
    "The rain had stopped by noon, so we walked to the market and bought bread. Prices rose again last year, the "
    'report says, although nobody knows why. "Is it good?" she asked. It was terrible, but the children loved it. '
    "To install the program, open the file and follow the steps."
)


class Calibration(NamedTuple):
    cache_scales: Tensor  # [layers, 2, kv heads]: the root mean square of each head's keys and values
    states: Tensor  # [tokens, width], after the final norm


def calibrate(model: CausalModel) -> Calibration:
    """The start token is left out: models park their attention there, and its numbers are like no other's."""
    tokens = model.contexts([_TEXT], chat=False)[0][: model.decoder.context]
    cache, states = model.decoder.read_one(tokens)
    return Calibration(cache.entries[:, :, 0, :, 1:].square().mean((3, 4)).sqrt(), states[1:])
