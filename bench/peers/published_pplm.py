"""PPLM as published: one sample at a time, the prefix recomputed for every token, autograd through transformers.

The benchmark times it, and the tests hold the fast path to it.
"""

from collections.abc import Sequence
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from lingprobe.steering.settings import Settings


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor
    label: int


class Output(NamedTuple):
    logits: Tensor
    hidden: Tensor
    cache: Any


def forward(model: Any, cache: Any, **inputs: Tensor) -> Output:
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # by its version
    output = model(**inputs, **{keyword: cache}, use_cache=True, output_hidden_states=True)
    return Output(output.logits, output.hidden_states[-1], cache)


@torch.no_grad()
def published_sample(
    model: Any, context: list[int], bags: Sequence[list[int]], head: Head | None, settings: Settings
) -> tuple[list[int], list[list[float]]]:
    """The new tokens, and the losses [token][iteration]. The model's parameters should not require gradients."""
    tokens, losses, norms = list(context), [], None
    vocabulary = model.config.vocab_size
    one_hots = [functional.one_hot(torch.tensor(bag), vocabulary).float().to(model.device) for bag in bags]
    past = _stacked(_run(model, tokens[:-1], []).cache)
    for _ in range(settings.length):
        plain = _run(model, tokens, [])
        own = []
        for _ in range(settings.num_iterations):
            with torch.enable_grad():
                leaves = [layer.detach().requires_grad_() for layer in past]
                loss = _loss(model, _run(model, tokens[-1:], leaves), plain, one_hots, head, settings)
                gradients = [g * _mask(g, settings) for g in torch.autograd.grad(loss, leaves)]
            present = torch.stack([gradient.norm() for gradient in gradients]) + 1e-15
            norms = present if norms is None or head else torch.maximum(norms, present)
            steps = (settings.stepsize or 0) / norms**settings.gamma
            past = [layer - step * g for layer, step, g in zip(past, steps, gradients, strict=True)]
            own.append(float(loss))
        steered = _run(model, tokens[-1:], past)
        past = _stacked(steered.cache)
        p, q = (steered.logits[0, -1] / settings.temperature).softmax(0), plain.logits[0, -1].softmax(0)
        weights, best = (p**settings.gm_scale * q ** (1 - settings.gm_scale)).topk(settings.top_k)
        tokens.append(int(best[torch.multinomial(weights, 1) if settings.sample else 0]))
        losses.append(own)
    return tokens[len(context) :], losses


def _loss(
    model: Any, steered: Output, plain: Output, one_hots: list[Tensor], head: Head | None, settings: Settings
) -> Tensor:
    log_p, log_q = steered.logits[0, -1].log_softmax(0), plain.logits[0, -1].log_softmax(0)
    p = log_p.exp()
    loss = settings.kl_scale * (p * (log_p - log_q)).sum() - sum((bag @ p).sum().log() for bag in one_hots)
    if head is None:
        return loss
    embeddings, cache = model.get_input_embeddings(), _cache(_stacked(plain.cache))
    expected = (p @ embeddings.weight * getattr(embeddings, "embed_scale", 1))[None, None]
    states = [plain.hidden[0, :-1], steered.hidden[0].detach()]
    for _ in range(settings.horizon_length):
        states.append(forward(model, cache, inputs_embeds=expected).hidden[0])
    return loss - functional.linear(torch.cat(states).mean(0), head.weight, head.bias).log_softmax(0)[head.label]


def _mask(gradient: Tensor, settings: Settings) -> Tensor:
    entries, size = gradient.shape[3], settings.window_length
    if not size or entries <= size:
        return gradient.new_ones(())
    window = torch.arange(1, size + 1) / size if settings.decay else torch.ones(size)
    padding = (entries - size, 0) if settings.window == "recent" else (0, entries - size)
    return functional.pad(window, padding)[:, None].to(gradient)


def _run(model: Any, tokens: list[int], past: list[Tensor]) -> Output:
    return forward(model, _cache(past), input_ids=torch.tensor([tokens], device=model.device))


def _cache(past: list[Tensor]) -> Any:
    cache = DynamicCache()
    for number, (keys, values) in enumerate(past):
        cache.update(keys, values, number)
    return cache


def _stacked(cache: Any) -> list[Tensor]:
    return [torch.stack([layer.keys, layer.values]) for layer in cache.layers]
