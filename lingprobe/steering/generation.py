"""The generation loop: requests are cut into batches, and each batch advances a token at a time.

A token's step reads and writes fixed buffers only, and never waits for the device, so a GPU can replay it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from pkgutil import resolve_name
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from lingprobe.decoding import Decoder, Step
from lingprobe.decoding.kv_cache import WindowGradient
from lingprobe.decoding.replay import replayable
from lingprobe.decoding.sampling import next_tokens
from lingprobe.decoding.shift import Shift
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.methods import METHODS, Plain, SteeringMethod
from lingprobe.steering.settings import Settings
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, free_bytes, in_parts_that_fit, widest_float

# Past these sizes a batch is bound by arithmetic, and a larger one only wastes more on samples that end early.
_MAX_BATCH_ON_A_CPU, _MAX_BATCH_ON_A_GPU = 64, 512
_TOKENS_BETWEEN_SYNCS = 4  # on a GPU, which the host has to wait for in order to see the tokens
# What Python's objects take for a finished sample, for each of its tokens, and for each of a token's losses.
_SAMPLE_BYTES, _TOKEN_BYTES, _LOSS_BYTES = 1000, 100, 32

# In a joint pass the plain rows go through the backward pass too, which is free only while it is bound by memory.
_MAX_JOINT_ROWS_ON_A_CPU, _MAX_JOINT_ROWS_ON_A_GPU = 10, 64

# A text keeps to the tone of its opening, so directions are longer at first. Each token takes a share of that off.
_OPENING_SCALE, _SETTLING = 1.45, 0.1


class Request(NamedTuple):
    context: list[int]  # the start token and the prompt
    number: int  # among the samples of this context
    primed: list[int] | None = None  # what the steered model reads in its place, with a hidden line

    @property
    def steered_context(self) -> list[int]:
        return self.primed or self.context


class Continuation(NamedTuple):
    token_ids: list[int]
    loss: list[list[float]]  # [steered token][iteration]
    push: list[float]  # as in `Sample`


def run_requests(
    decoder: Decoder,
    requests: Sequence[Request],
    attributes: Attributes,
    settings: Settings,
    end_tokens: set[int],
    watch: Callable[[int, dict[int, list[int]]], None],
) -> Iterator[tuple[int, Continuation]]:
    """Each request's index and result, from batches of like contexts that fit in half of the free memory.

    `watch` is told how many tokens were just done or spared, and by index the tokens so far of the samples under way.
    A batch that runs out of a GPU's memory starts again at half the size, and `watch` is told nothing twice.
    """
    waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].steered_context))
    budget, told = free_bytes(decoder.device) // 2, [0] * len(requests)
    largest = settings.batch_size or (_MAX_BATCH_ON_A_CPU if decoder.device == HOST else _MAX_BATCH_ON_A_GPU)

    def tell(indices: list[int], steps: int, texts: list[list[int]]) -> None:
        if new := {index: text for index, text in zip(indices, texts, strict=True) if steps > told[index]}:
            watch(sum(steps - told[index] for index in new), new)
        for index in new:
            told[index] = steps

    def run(part: slice) -> list[Continuation]:
        batch = [requests[index] for index in waiting[part]]
        return _run_batch(decoder, batch, attributes, settings, end_tokens, partial(tell, waiting[part]))

    while waiting:
        fitting = budget // bytes_per_sample(decoder, len(requests[waiting[0]].steered_context), settings)
        size = min(largest, settings.batch_size or max(fitting, 1), len(waiting))
        results = next(in_parts_that_fit(size, size, run))
        yield from zip(waiting, results, strict=False)
        largest, waiting = len(results) if len(results) < size else largest, waiting[len(results) :]


def _run_batch(
    decoder: Decoder,
    requests: Sequence[Request],
    attributes: Attributes,
    settings: Settings,
    end_tokens: set[int],
    watch: Callable[[int, list[list[int]]], None],
) -> list[Continuation]:
    """`watch` is told how many steps are taken or spared by now, and every sample's tokens so far."""
    batch = Batch(decoder, requests, attributes, settings)
    steps = {perturb: replayable(partial(batch.advance, perturb), decoder) for perturb in (True, False)}
    texts: list[list[int]] = [[] for _ in requests]
    done = 0
    while done < settings.length:
        stop = min(done + (1 if decoder.device == HOST else _TOKENS_BETWEEN_SYNCS), settings.length)
        for time in range(done, stop):
            steps[time < settings.grad_length and bool(settings.stepsize or settings.strength)]()
        if not batch.finite.all():
            raise InputError("the model's logits became NaN or infinite; try dtype fp32 or bf16, or a smaller stepsize")
        for text, new in zip(texts, batch.tokens[done:stop].T.tolist(), strict=True):
            if len(text) == done:
                text += takewhile(lambda token: token not in end_tokens, new)
        if all(len(text) < stop for text in texts):
            stop = settings.length
        watch(stop, texts)
        done = stop
    losses, pushes = batch.losses.permute(2, 0, 1).cpu(), batch.pushes.T.tolist()
    return [
        # With nothing but the start token there is no cache to steer the first token with.
        Continuation(text, _rows(loss[len(request.steered_context) == 1 : len(text)]), push[: len(text)])
        for request, text, loss, push in zip(requests, texts, losses, pushes, strict=True)
    ]


def _rows(losses: torch.Tensor) -> list[list[float]]:
    return losses.tolist() if losses.numel() else []


class Batch:
    """Samples that advance together.

    `tokens` and any `pushes` are [length, samples], `losses` [length, iterations, samples].
    """

    def __init__(
        self, decoder: Decoder, requests: Sequence[Request], attributes: Attributes, settings: Settings
    ) -> None:
        self._decoder, self._settings = decoder, settings
        device, count = decoder.device, len(requests)
        make: type[SteeringMethod] | None = resolve_name(METHODS[settings.chosen_method]) if attributes else None
        reads_plain = make is not None and make.reads_plain
        self._records_push = make is not None and (reads_plain if settings.push is None else settings.push)
        # Each sample has a steered row in the cache and, if anything reads it, a plain one after all of those.
        contexts = [request.steered_context for request in requests]
        contexts += [request.context for request in requests if reads_plain or self._records_push]
        shift = None
        if attributes.added:
            # A method holds the steered rows to the plain ones, and would take back a direction that those lacked.
            scales = [float(row < count or reads_plain) for row in range(len(contexts))]
            self._final_scales = torch.tensor(scales, dtype=torch.float32, device=device)
            shift = Shift(attributes.added, _OPENING_SCALE * self._final_scales)
        capacity = max(map(len, contexts)) + settings.length
        self._cache = decoder.new_cache([len(tokens) - 1 for tokens in contexts], capacity, shift)
        self._hidden_sum = decoder.prefill(self._cache, contexts)[-count:]
        self._steered, self._plain = slice(count), slice(count, None)
        steered = self._cache.rows(self._steered)
        self._method = None if make is None else make(decoder, steered, contexts[:count], attributes, settings)
        self._inputs = torch.tensor([context[-1] for context in contexts], device=device)
        self._last = self._inputs[:count]
        self._seen = torch.zeros(count, decoder.vocabulary, dtype=torch.bool, device=device)
        pairs = [(row, token) for row, request in enumerate(requests) for token in set(request.context)]
        self._seen[tuple(self._last.new_tensor(pairs).T)] = True
        draws = numpy.stack([_random_draws(request, settings) for request in requests], 1)
        self._draws = torch.from_numpy(draws).to(widest_float(device)).to(device)
        self._time = torch.zeros(1, dtype=torch.long, device=device)
        self.tokens = torch.zeros(settings.length, count, dtype=torch.long, device=device)
        self.losses = self._hidden_sum.new_zeros(settings.length, settings.num_iterations * reads_plain, count)
        self.pushes = self._hidden_sum.new_zeros(settings.length * self._records_push, count)
        self.finite = torch.ones(count, dtype=torch.bool, device=device)

    def advance(self, perturb: bool) -> None:
        """One more token for every sample. Without `perturb` the cache keeps its edits but gets no new ones."""
        method, iterations = self._method, self.losses.shape[1]
        if method is None or not method.reads_plain:
            self._advance_in_one_pass(method)
            return
        window, cache = method.window if perturb and iterations else None, self._cache.rows(self._steered)
        steered, step = self._first_passes(window)
        plain = Plain(
            step, step.logits.log_softmax(1), self._hidden_sum, self._cache.rows(self._plain).including_newest()
        )
        method.prepare(plain)
        losses = []
        # With no step to take, the loss is measured once and stands for every iteration.
        for remaining in reversed(range(iterations if window else min(iterations, 1))):
            losses.append(method.iterate(steered, plain))
            if window:
                steered = self._decoder.step(self._last, cache, window if remaining else None)
        if losses:
            self.losses.index_copy_(0, self._time, torch.stack(losses).expand(1, iterations, -1))
        self._hidden_sum += step.hidden
        self.finite &= step.logits.sum(1).isfinite()
        logits, other = method.next_logits(steered, plain)
        self._emit(logits, other)
        if self._records_push:
            fused = logits if other is None else other.lerp(logits, self._settings.gm_scale)
            self._record_push(fused, plain.log_probabilities)
        method.follow(self._last)

    def _advance_in_one_pass(self, method: SteeringMethod | None) -> None:
        both = self._decoder.step(self._inputs, self._cache).logits
        self._emit(logits := both if method is None else method.adjust(both[self._steered]), None)
        if self._records_push:
            self._record_push(logits, both[self._plain].log_softmax(1))
        if method is not None:
            method.follow(self._last)

    def _first_passes(self, window: WindowGradient | None) -> tuple[Step, Step]:
        """The steered and the plain step. Few rows go together, so that the weights are read once for both."""
        step, rows = self._decoder.step, self._cache.rows
        if len(self._last) > (_MAX_JOINT_ROWS_ON_A_CPU if self._last.is_cpu else _MAX_JOINT_ROWS_ON_A_GPU):
            return step(self._last, rows(self._steered), window), step(self._inputs[self._plain], rows(self._plain))
        with torch.set_grad_enabled(window is not None):
            both = step(self._inputs, self._cache, window)
            return both.rows(self._steered), Step(both.logits.detach(), both.hidden.detach()).rows(self._plain)

    def _emit(self, logits: Tensor, plain: Tensor | None) -> None:
        """Choose each sample's token, record it, and advance the cache."""
        draws = self._draws.index_select(0, self._time)[0]
        self._inputs.view(-1, len(logits)).copy_(next_tokens(logits, plain, self._seen, draws, self._settings))
        self.finite &= logits.sum(1).isfinite()
        self.tokens.index_copy_(0, self._time, self._last[None])
        self._seen.scatter_(1, self._last[:, None], True)
        self._cache.advance()
        if self._cache.shift:
            self._cache.shift.scales.lerp_(self._final_scales, _SETTLING)
        self._time += 1

    def _record_push(self, fused: Tensor, log_plain: Tensor) -> None:
        """How far steering raised the log-probability of the tokens just emitted."""
        tokens = self._last[:, None]
        push = fused.log_softmax(1).gather(1, tokens) - log_plain.gather(1, tokens)
        self.pushes.index_copy_(0, self._time - 1, push.T.to(self.pushes.dtype))


def require_room_for_samples(prompts: int, settings: Settings, steered: bool) -> None:
    count = prompts * settings.num_samples * settings.best_of
    each = _SAMPLE_BYTES + settings.length * (_TOKEN_BYTES + steered * settings.num_iterations * _LOSS_BYTES)
    if count * each > (free := free_bytes(HOST)):
        raise InputError(
            f"{count:,} samples of {settings.length:,} tokens would take {count * each // 10**8 / 10:,} GB, but "
            f"{free / 1e9:.1f} GB of memory is free; lower num_samples, best_of, length or num_iterations"
        )


def _random_draws(request: Request, settings: Settings) -> numpy.ndarray:
    """A sample's own random numbers: they depend on the seed, its context and its number, and on nothing else."""
    key = [settings.seed, request.number, len(request.context), *request.context]
    return numpy.random.default_rng(key).random(settings.length)


def bytes_per_sample(decoder: Decoder, longest_context: int, settings: Settings) -> int:
    """Two caches and a gradient, buffers the size of the vocabulary, and what a backward pass keeps."""
    capacity = longest_context + settings.length
    entries = 2 * capacity + min(settings.window_length or capacity, capacity)
    return decoder.cache_bytes(entries + 256 * settings.horizon_length) + 96 * decoder.vocabulary
