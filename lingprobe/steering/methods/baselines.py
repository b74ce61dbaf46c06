"""What a user would try in place of steering, for `evaluate` to compare it with. Neither edits the cache."""

from torch import Tensor

from lingprobe.decoding import Decoder
from lingprobe.decoding.kv_cache import KVCache
from lingprobe.steering.attributes import Attributes, BagTracker
from lingprobe.steering.methods import SteeringMethod
from lingprobe.steering.settings import Settings

_BIAS = 4.0  # nats, at strength 1


class PromptedMethod(SteeringMethod):
    """The model is asked, by the hidden line of `prompts.Hint` with the bags' keywords, and nothing else is done."""

    reads_plain = False

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        pass


class LogitBiasMethod(SteeringMethod):
    """A constant on the logit of each token that starts or carries on an entry, and off those of avoided ones."""

    reads_plain = False

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        self._tracker = BagTracker(attributes.bags, attributes.avoid_last, len(contexts), decoder.device)
        self._tracker.begin(contexts)
        self._biases = self._tracker.bags.emphasis * _BIAS * abs(settings.strength or 0)
        self._biases[:, len(attributes.bags) - attributes.avoid_last :] *= -1

    def adjust(self, logits: Tensor) -> Tensor:
        self._tracker.weigh()
        return logits + self._tracker.per_token(self._biases, logits)

    def follow(self, tokens: Tensor) -> None:
        self._tracker.follow(tokens)
