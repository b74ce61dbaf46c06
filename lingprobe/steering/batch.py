"""The PPLM loop, for a batch of samples.

A token's step reads and writes fixed buffers only, and never waits for the device, so a GPU can replay it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch

from lingprobe.models.decoder import Decoder, Step
from lingprobe.steering.perturbation import Attributes, Perturbation, Plain
from lingprobe.steering.sampling import next_tokens
from lingprobe.steering.settings import Settings


class Request(NamedTuple):
    context: list[int]  # the start token and the prompt
    number: int  # among the samples of this context


class Batch:
    def __init__(
        self, decoder: Decoder, requests: Sequence[Request], attributes: Attributes, settings: Settings
    ) -> None:
        self._decoder, self._settings = decoder, settings
        device, count = decoder.device, len(requests)
        # Each sample has a steered row in the cache and, after all of those, a plain one.
        self._copies = 2 if attributes else 1
        earlier = [request.context[:-1] for request in requests] * self._copies
        capacity = max(map(len, earlier)) + settings.length + 1
        self._cache = decoder.new_cache([len(tokens) for tokens in earlier], capacity)
        self._hidden_sum = decoder.prefill(self._cache, earlier)[:count]
        self._steered, self._plain = slice(count), slice(count, None)
        steered_cache = self._cache.rows(self._steered)
        self._perturbation = Perturbation(decoder, steered_cache, attributes, settings) if attributes else None
        self._last = torch.tensor([request.context[-1] for request in requests], device=device)
        self._seen = torch.zeros(count, decoder.vocabulary, dtype=torch.bool, device=device)
        for seen, request in zip(self._seen, requests, strict=True):
            seen[request.context] = True
        self._draws = torch.from_numpy(numpy.stack([_stream(request, settings) for request in requests], 1)).to(device)
        self._time = torch.zeros(1, dtype=torch.long, device=device)
        self.tokens = torch.zeros(settings.length, count, dtype=torch.long, device=device)
        self.losses = self._hidden_sum.new_zeros(settings.length, settings.num_iterations * bool(attributes), count)
        self.finite = torch.ones(count, dtype=torch.bool, device=device)

    def advance(self, perturb: bool) -> None:
        """One more token for every sample. Without `perturb` the cache keeps its edits but gets no new ones."""
        perturbation, iterations = self._perturbation, self.losses.shape[1]
        window = perturbation.window if perturbation and perturb and iterations else None
        # The plain rows ride along with the first iteration: the weights are read once for both.
        with torch.set_grad_enabled(window is not None):
            both = self._decoder.step(self._last.repeat(self._copies), self._cache, window)
            steered = both.rows(self._steered)
        if perturbation is None:
            self._emit(steered, None)
            return
        plain = Step(both.logits.detach(), both.hidden.detach()).rows(self._plain)
        reference = Plain(
            plain.logits.log_softmax(1), self._hidden_sum, self._cache.rows(self._plain).including_newest()
        )
        losses = []
        for remaining in reversed(range(iterations if window else min(iterations, 1))):
            losses.append(perturbation.iterate(steered, reference))
            if window:
                steered = self._decoder.step(self._last, self._cache.rows(self._steered), window if remaining else None)
        if losses:
            self.losses.index_copy_(0, self._time, torch.stack(losses).expand(1, iterations, -1))
        self._hidden_sum += plain.hidden
        self._emit(steered, plain)

    def _emit(self, steered: Step, plain: Step | None) -> None:
        draws, plain_logits = self._draws.index_select(0, self._time)[0], None if plain is None else plain.logits
        self._last.copy_(next_tokens(steered.logits, plain_logits, self._seen, draws, self._settings))
        self.finite &= steered.logits.sum(1).isfinite()
        self.tokens.index_copy_(0, self._time, self._last[None])
        self._seen.scatter_(1, self._last[:, None], True)
        self._cache.lengths.add_(1)
        self._time += 1


def _stream(request: Request, settings: Settings) -> numpy.ndarray:
    """A sample's own random numbers: they depend on the seed, its context and its number, and on nothing else."""
    key = [settings.seed, request.number, len(request.context), *request.context]
    return numpy.random.default_rng(key).random(settings.length)


def bytes_per_sample(decoder: Decoder, longest_context: int, settings: Settings) -> int:
    """Two caches and a gradient, buffers the size of the vocabulary, and what a backward pass keeps."""
    capacity = longest_context + settings.length
    entries = 2 * capacity + min(settings.window_length or capacity, capacity)
    return decoder.cache_bytes(entries + 256 * settings.horizon_length) + 96 * decoder.vocabulary
