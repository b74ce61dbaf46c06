"""The default for topics and bags: the steered cache starts with a hidden line that names the topic.

That line moves the meaning, and its contrast with the plain model moves it further. Gradient steps on its entries
bring the bags' words in, which the primed model already expects in the topic's sense.
"""

import torch
from torch import Tensor

from lingprobe.decoding import Decoder, Step
from lingprobe.decoding.kv_cache import KVCache
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.methods import Plain
from lingprobe.steering.methods.strength import Schedule, StrengthMethod
from lingprobe.steering.repetition import RepetitionGuard
from lingprobe.steering.settings import Settings

# Chosen on the tuning topics of bench/steering_topics.py.
_KEPT = 0.7  # of the cache's edits, from one token to the next
_CANDIDATES, _PLAUSIBLE_WITHIN = 64, 4.0  # the tokens that get a contrast, and how many nats below the likeliest
_MAX_CONTRAST = 5.0  # nats
_AVOIDED_SHARE = 0.5  # of what `StrengthMethod` would pay to escape an avoided entry


class PrimedMethod(StrengthMethod):
    schedule = Schedule(first=0.7, eased=0.07, related=0.0, head_upkeep=1 - _KEPT)

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        super().__init__(decoder, cache, contexts, attributes, settings)
        longest = max(map(len, contexts)) - 1
        size = longest if self.window.recent else min(self.window.values.shape[4], longest)
        self._primed = cache.entries[..., :size, :].clone()
        is_filled = torch.arange(size, device=decoder.device) < cache.lengths[:, None]
        self._fading = (1 - _KEPT) * is_filled[:, None, :, None].to(self._primed.dtype)
        last = [context[-1] for context in contexts]
        self._guard = RepetitionGuard(last, attributes.hidden_bigrams, settings, decoder.device)

    def follow(self, tokens: Tensor) -> None:
        super().follow(tokens)
        self._guard.follow(tokens)
        # Edits that piled up would turn the text into a list of words.
        self._cache.entries[..., : self._primed.shape[4], :].lerp_(self._primed, self._fading)

    def next_logits(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor | None]:
        share, log_steered = self._strength * self._settings.gm_scale, steered.logits.log_softmax(1)
        logits, bonus = log_steered if share >= 1 else plain.log_probabilities.lerp(log_steered, share), None
        if share > 1:
            best, tokens = log_steered.topk(min(_CANDIDATES, logits.shape[1]))
            contrast = (best - plain.log_probabilities.gather(1, tokens)).clamp(-_MAX_CONTRAST, _MAX_CONTRAST)
            # Elsewhere a contrast rewards nonsense, or the words that were just said.
            is_due = (best >= best[:, :1] - _PLAUSIBLE_WITHIN) & ~self._guard.holds(tokens)
            bonus = tokens, (share - 1) * contrast * is_due
        logits = self._guard.sharpened(logits, bonus)
        if self._attributes.avoid_last:
            logits += _AVOIDED_SHARE * self._rewards(logits).clamp_max_(0)
        return logits, None
