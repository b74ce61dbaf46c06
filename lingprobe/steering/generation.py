"""Running batches to their end, and reading the samples out of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch

from lingprobe.errors import InputError
from lingprobe.models.decoder import Decoder
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.batch import Batch, Request, bytes_per_sample
from lingprobe.steering.replay import replayable
from lingprobe.steering.settings import Settings
from lingprobe_kernels import HOST, free_bytes, in_parts_that_fit

# Past these sizes a batch is bound by arithmetic, and a larger one only wastes more on samples that end early.
_LARGEST_ON_A_CPU, _LARGEST_ON_A_GPU = 64, 512
_TOKENS_BETWEEN_LOOKS = 4  # on a GPU, which the host has to wait for in order to see the tokens
# What Python's objects take for a finished sample, for each of its tokens, and for each of a token's losses.
_SAMPLE_BYTES, _TOKEN_BYTES, _LOSS_BYTES = 1000, 100, 32


class Continuation(NamedTuple):
    token_ids: list[int]
    loss: list[list[float]]
    push: list[float]


def require_room_for_samples(prompts: int, settings: Settings, steered: bool) -> None:
    count = prompts * settings.num_samples * settings.best_of
    each = _SAMPLE_BYTES + settings.length * (_TOKEN_BYTES + steered * settings.num_iterations * _LOSS_BYTES)
    if count * each > (free := free_bytes(HOST)):
        raise InputError(
            f"{count:,} samples of {settings.length:,} tokens would take {count * each // 10**8 / 10:,} GB, but "
            f"{free / 1e9:.1f} GB of memory is free; lower num_samples, best_of, length or num_iterations"
        )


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
    waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].context))
    budget, told = free_bytes(decoder.device) // 2, [0] * len(requests)
    largest = settings.batch_size or (_LARGEST_ON_A_CPU if decoder.device == HOST else _LARGEST_ON_A_GPU)

    def tell(indices: list[int], steps: int, texts: list[list[int]]) -> None:
        if new := {index: text for index, text in zip(indices, texts, strict=True) if steps > told[index]}:
            watch(sum(steps - told[index] for index in new), new)
        for index in new:
            told[index] = steps

    def run(part: slice) -> list[Continuation]:
        batch = [requests[index] for index in waiting[part]]
        return _run_batch(decoder, batch, attributes, settings, end_tokens, partial(tell, waiting[part]))

    while waiting:
        fitting = budget // bytes_per_sample(decoder, len(requests[waiting[0]].context), settings)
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
        stop = min(done + (1 if decoder.device == HOST else _TOKENS_BETWEEN_LOOKS), settings.length)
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
        Continuation(text, _rows(loss[len(request.context) == 1 : len(text)]), push[: len(text)] if attributes else [])
        for request, text, loss, push in zip(requests, texts, losses, pushes, strict=True)
    ]


def _rows(losses: torch.Tensor) -> list[list[float]]:
    return losses.tolist() if losses.numel() else []
