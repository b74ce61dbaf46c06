"""For directions alone. The decoder adds them, so a token takes one pass and no gradient."""

from torch import Tensor

from lingprobe.decoding import Decoder
from lingprobe.decoding.kv_cache import KVCache
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.methods import SteeringMethod
from lingprobe.steering.repetition import RepetitionGuard
from lingprobe.steering.settings import Settings


class DirectionMethod(SteeringMethod):
    reads_plain = False

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        self._guard = RepetitionGuard([context[-1] for context in contexts], (), settings, decoder.device)

    def adjust(self, logits: Tensor) -> Tensor:
        return self._guard.sharpened(logits)

    def follow(self, tokens: Tensor) -> None:
        self._guard.follow(tokens)
