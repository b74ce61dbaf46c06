"""The PPLM loop, for a batch of samples.

A token's step reads and writes fixed buffers only, and never waits for the device, so a GPU can replay it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from lingprobe.models.decoder import Decoder, Step
from lingprobe.models.kv_cache import WindowGradient
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.perturbation import Perturbation, Plain
from lingprobe.steering.published_rule import PublishedRule
from lingprobe.steering.sampling import next_tokens
from lingprobe.steering.settings import Settings
from lingprobe.steering.strength_rule import StrengthRule
from lingprobe_kernels import widest_float

# Plain rows that ride along go through the backward pass too, which is free only while memory sets the pace.
_MOST_RIDING_ALONG_ON_A_CPU, _MOST_RIDING_ALONG_ON_A_GPU = 10, 64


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
        contexts = [request.context for request in requests] * (2 if attributes else 1)
        capacity = max(map(len, contexts)) + settings.length
        self._cache = decoder.new_cache([len(tokens) - 1 for tokens in contexts], capacity)
        self._hidden_sum = decoder.prefill(self._cache, contexts)[:count]
        self._steered, self._plain = slice(count), slice(count, None)
        self._perturbation: Perturbation | None = None
        if attributes:
            parts = decoder, self._cache.rows(self._steered), attributes, settings
            calibration = attributes.calibration
            self._perturbation = PublishedRule(*parts) if calibration is None else StrengthRule(*parts, calibration)
            self._perturbation.tracker.begin([request.context for request in requests])
        self._last = torch.tensor([request.context[-1] for request in requests], device=device)
        self._seen = torch.zeros(count, decoder.vocabulary, dtype=torch.bool, device=device)
        pairs = [(row, token) for row, request in enumerate(requests) for token in set(request.context)]
        self._seen[tuple(self._last.new_tensor(pairs).T)] = True
        draws = numpy.stack([_stream(request, settings) for request in requests], 1)
        self._draws = torch.from_numpy(draws).to(widest_float(device)).to(device)
        self._time = torch.zeros(1, dtype=torch.long, device=device)
        self.tokens = torch.zeros(settings.length, count, dtype=torch.long, device=device)
        self.losses = self._hidden_sum.new_zeros(settings.length, settings.num_iterations * bool(attributes), count)
        self.pushes = self._hidden_sum.new_zeros(settings.length, count)
        self.finite = torch.ones(count, dtype=torch.bool, device=device)

    def advance(self, perturb: bool) -> None:
        """One more token for every sample. Without `perturb` the cache keeps its edits but gets no new ones."""
        perturbation, iterations = self._perturbation, self.losses.shape[1]
        if perturbation is None:
            self._emit(self._decoder.step(self._last, self._cache).logits, None)
            return
        window, cache = perturbation.window if perturb and iterations else None, self._cache.rows(self._steered)
        steered, step = self._first_passes(window)
        plain = Plain(
            step, step.logits.log_softmax(1), self._hidden_sum, self._cache.rows(self._plain).including_newest()
        )
        perturbation.prepare(plain)
        losses = []
        for remaining in reversed(range(iterations if window else min(iterations, 1))):
            losses.append(perturbation.iterate(steered, plain))
            if window:
                steered = self._decoder.step(self._last, cache, window if remaining else None)
        if losses:
            self.losses.index_copy_(0, self._time, torch.stack(losses).expand(1, iterations, -1))
        self._hidden_sum += step.hidden
        self.finite &= step.logits.sum(1).isfinite()
        logits, other = perturbation.fuse(steered, plain)
        self._emit(logits, other)
        self._record_push(logits if other is None else other.lerp(logits, self._settings.gm_scale), plain)
        perturbation.follow(self._last)

    def _first_passes(self, window: WindowGradient | None) -> tuple[Step, Step]:
        """The steered and the plain step. Few rows go together, so that the weights are read once for both."""
        step, rows = self._decoder.step, self._cache.rows
        if len(self._last) > (_MOST_RIDING_ALONG_ON_A_CPU if self._last.is_cpu else _MOST_RIDING_ALONG_ON_A_GPU):
            return step(self._last, rows(self._steered), window), step(self._last, rows(self._plain))
        with torch.set_grad_enabled(window is not None):
            both = step(self._last.repeat(2), self._cache, window)
            return both.rows(self._steered), Step(both.logits.detach(), both.hidden.detach()).rows(self._plain)

    def _emit(self, logits: Tensor, plain: Tensor | None) -> None:
        draws = self._draws.index_select(0, self._time)[0]
        self._last.copy_(next_tokens(logits, plain, self._seen, draws, self._settings))
        self.finite &= logits.sum(1).isfinite()
        self.tokens.index_copy_(0, self._time, self._last[None])
        self._seen.scatter_(1, self._last[:, None], True)
        self._cache.lengths.add_(1)
        self._time += 1

    def _record_push(self, fused: Tensor, plain: Plain) -> None:
        """Of the tokens just emitted."""
        tokens = self._last[:, None]
        push = fused.log_softmax(1).gather(1, tokens) - plain.log_probabilities.gather(1, tokens)
        self.pushes.index_copy_(0, self._time - 1, push.T.to(self.pushes.dtype))


def _stream(request: Request, settings: Settings) -> numpy.ndarray:
    """A sample's own random numbers: they depend on the seed, its context and its number, and on nothing else."""
    key = [settings.seed, request.number, len(request.context), *request.context]
    return numpy.random.default_rng(key).random(settings.length)


def bytes_per_sample(decoder: Decoder, longest_context: int, settings: Settings) -> int:
    """Two caches and a gradient, buffers the size of the vocabulary, and what a backward pass keeps."""
    capacity = longest_context + settings.length
    entries = 2 * capacity + min(settings.window_length or capacity, capacity)
    return decoder.cache_bytes(entries + 256 * settings.horizon_length) + 96 * decoder.vocabulary
