"""The published steps as a skilled user would write them: in a batch, with both caches kept."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from bench.peers.published_pplm import forward
from lingprobe.steering.settings import Settings


@torch.no_grad()
def batched_samples(model: Any, context: list[int], bag: list[int], settings: Settings) -> tuple[Tensor, Tensor]:
    """The new tokens, [samples, length], and the losses, [samples, length, iterations]. The window is the oldest."""
    tokens = torch.tensor([context] * settings.num_samples, device=model.device)
    plain_cache, last = forward(model, DynamicCache(), input_ids=tokens[:, :-1]).cache, tokens[:, -1:]
    past = [torch.stack([layer.keys, layer.values]) for layer in plain_cache.layers]
    norms, size = torch.zeros(len(past), len(tokens), device=model.device), settings.window_length or None
    losses = []
    for _ in range(settings.length):
        log_q = forward(model, plain_cache, input_ids=last).logits[:, -1].log_softmax(1)
        for _ in range(settings.num_iterations):
            with torch.enable_grad():
                windows = [layer[..., :size, :].clone().requires_grad_() for layer in past]
                joined = [
                    torch.cat([own, layer[..., own.shape[3] :, :]], 3) for own, layer in zip(windows, past, strict=True)
                ]
                log_p = forward(model, _cache(joined), input_ids=last).logits[:, -1].log_softmax(1)
                loss = settings.kl_scale * (log_p.exp() * (log_p - log_q)).sum(1) - log_p[:, bag].logsumexp(1)
                gradients = torch.stack(torch.autograd.grad(loss.sum(), windows))
            norms = torch.maximum(norms, torch.linalg.vector_norm(gradients, dim=(1, 3, 4, 5)) + 1e-15)
            steps = gradients * ((settings.stepsize or 0) / norms**settings.gamma)[:, None, :, None, None, None]
            for layer, step in zip(past, steps, strict=True):
                layer[..., :size, :] -= step
            losses.append(loss)
        steered = forward(model, _cache(past), input_ids=last)
        past = [torch.stack([layer.keys, layer.values]) for layer in steered.cache.layers]
        scores, best = log_q.lerp(steered.logits[:, -1] / settings.temperature, settings.gm_scale).topk(settings.top_k)
        last = best.gather(1, torch.multinomial(scores.softmax(1), 1)) if settings.sample else best[:, :1]
        tokens = torch.cat([tokens, last], 1)
    return tokens[:, len(context) :], torch.stack(losses, 1).unflatten(1, (settings.length, -1))


def _cache(past: list[Tensor]) -> Any:
    """Set in place, since `update` would copy every entry once more."""
    cache = DynamicCache()
    for number, (keys, values) in enumerate(past):
        cache.update(keys[:, :, :0], values[:, :, :0], number)
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache
