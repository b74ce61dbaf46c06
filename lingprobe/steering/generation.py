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
from lingprobe_kernels.memory import free_bytes

# Past these sizes a batch is bound by arithmetic, and a larger one only wastes more on samples that end early.
_LARGEST_BATCH = {"cpu": 64, "cuda": 512}
# Looking at the tokens makes the host wait for a GPU.
_TOKENS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 4}


class Continuation(NamedTuple):
    token_ids: list[int]
    loss: list[list[float]]
    push: list[float]


def plan_batches(decoder: Decoder, requests: Sequence[Request], settings: Settings) -> Iterator[list[int]]:
    """Indices of requests with contexts of like length, as many as fit in half of the free memory."""
    waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].context))
    budget = free_bytes(decoder.device) // 2
    while waiting:
        fitting = budget // bytes_per_sample(decoder, len(requests[waiting[0]].context), settings)
        size = settings.batch_size or max(min(fitting, _LARGEST_BATCH[decoder.device.type]), 1)
        yield waiting[:size]
        waiting = waiting[size:]


def run_batch(
    decoder: Decoder,
    requests: Sequence[Request],
    attributes: Attributes,
    settings: Settings,
    end_tokens: set[int],
    watch: Callable[[int, list[list[int]]], None],
) -> list[Continuation]:
    """`watch` is told how many steps were just taken or spared, and every sample's tokens so far."""
    batch = Batch(decoder, requests, attributes, settings)
    steps = {perturb: replayable(partial(batch.advance, perturb), decoder) for perturb in (True, False)}
    texts: list[list[int]] = [[] for _ in requests]
    done = 0
    while done < settings.length:
        stop = min(done + _TOKENS_BETWEEN_LOOKS[decoder.device.type], settings.length)
        for time in range(done, stop):
            steps[time < settings.grad_length and bool(settings.stepsize or settings.strength)]()
        if not batch.finite.all():
            raise InputError("the model's logits became NaN or infinite; try dtype fp32 or bf16, or a smaller stepsize")
        for text, new in zip(texts, batch.tokens[done:stop].T.tolist(), strict=True):
            if len(text) == done:
                text += takewhile(lambda token: token not in end_tokens, new)
        if all(len(text) < stop for text in texts):
            stop = settings.length
        watch(stop - done, texts)
        done = stop
    losses, pushes = batch.losses.permute(2, 0, 1).cpu(), batch.pushes.T.tolist()
    return [
        # With nothing but the start token there is no cache to steer the first token with.
        Continuation(text, _rows(loss[len(request.context) == 1 : len(text)]), push[: len(text)] if attributes else [])
        for request, text, loss, push in zip(requests, texts, losses, pushes, strict=True)
    ]


def _rows(losses: torch.Tensor) -> list[list[float]]:
    return losses.tolist() if losses.numel() else []
