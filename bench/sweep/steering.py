"""Steering on one model, held to `generate` and to autograd through the model's own cache."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.testing import assert_close

from lingprobe import Steerer
from lingprobe.decoding.base import ModelDecoder
from lingprobe.decoding.kv_cache import WindowGradient

# The first outgrows the tiny models' windows, and the others are padded beside it.
_PROMPT_WORDS, _LENGTH = (11, 4, 0), 6
_BAG = [40, 41, 42]
_NEAR_TIE = 1e-4


def check(model: Any, tokenizer: Any) -> str:
    """The kind of decoder that steers it rightly, or "" if it is not a causal model with a key/value cache.

    Raises `InputError` for a refusal, and `AssertionError` for a wrong result.
    """
    if not _is_causal_with_cache(model):
        return ""
    steerer = Steerer(model, tokenizer)
    prompts = [tokenizer.decode(range(50, 50 + count)) for count in _PROMPT_WORDS]
    contexts = [[*steerer._model.start, *steerer._model.tokenize([prompt])[0]] for prompt in prompts]
    options: dict[str, Any] = {"length": _LENGTH, "sample": False, "stop_at_eos": False}
    bag = [[tokenizer.decode([token]) for token in _BAG]]
    plain, unmoved = steerer.generate(prompts, **options), steerer.generate(prompts, bag, stepsize=0, **options)
    for context, *samples in zip(contexts, plain, unmoved, strict=True):
        _require_own_text(model, context, [sample.token_ids for sample in samples])
    loss, gradients = _own_loss_and_gradients(model, contexts[0])
    assert_close(unmoved[0].loss[0][0], loss, rtol=0, atol=1e-3, msg=lambda text: f"the first loss: {text}")
    found = _gradients(steerer._in_use, contexts)
    assert len(found) == len(gradients), f"{len(found)} layers are steered, of {len(gradients)}"
    size = max(float(part.abs().max()) for layer in gradients for part in layer if part.numel())
    for ours, theirs in zip(found, gradients, strict=True):
        for own, part in zip(ours, theirs, strict=True):
            expected, (heads, held, width) = torch.zeros_like(own), part.shape
            expected[:heads, -held:, :width] = part
            assert_close(own, expected, rtol=0, atol=2e-3 * size, msg=lambda text: f"the first gradient: {text}")
    (steered,) = steerer.generate(
        prompts[0], bag, stepsize=1e-3, gamma=1, kl_scale=0, length=2, sample=False, stop_at_eos=False
    )
    assert steered.loss[0][1] < steered.loss[0][0], "a small step does not lower the loss"
    return steerer.decoder


def _run(model: Any, tokens: list[int], start: int = 0, past: Any = None) -> tuple[Tensor, Any]:
    """The logits, [tokens, vocabulary], and the cache, as `generate` would call the model."""
    takes = inspect.signature(model.forward).parameters
    options = {} if past is None else {"cache" if "cache" in takes else "past_key_values": past}
    if "position_ids" in takes:
        options["position_ids"] = torch.arange(start, start + len(tokens), device=model.device)[None]
    inputs = torch.tensor([tokens], device=model.device)
    output = model(input_ids=inputs, attention_mask=inputs.new_ones(1, start + len(tokens)), use_cache=True, **options)
    return output.logits[0], next((part for part in output.values() if hasattr(part, "get_seq_length")), None)


def _layers(past: Any) -> list[Any]:
    layers = getattr(getattr(past, "self_attention_cache", past), "layers", [])
    return [layer for layer in layers if torch.is_tensor(getattr(layer, "keys", None)) and layer.keys.numel()]


@torch.no_grad()
def _is_causal_with_cache(model: Any) -> bool:
    if model.config.is_encoder_decoder or not model.can_generate():
        return False
    try:
        (logits, past), (others, _) = _run(model, [50, 51, 52, 53]), _run(model, [50, 51, 52, 54])
    except Exception:  # it needs more than tokens
        return False
    return bool(_layers(past)) and torch.allclose(logits[:3], others[:3], atol=1e-3)


def _require_own_text(model: Any, context: list[int], texts: list[list[int]]) -> None:
    tokens = torch.tensor([context], device=model.device)
    options = {"max_new_tokens": _LENGTH, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    unforced = {"eos_token_id": None, "forced_eos_token_id": None, "suppress_tokens": None, "use_cache": True}
    output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options, **unforced)
    expected = output.sequences[0, len(context) :].tolist()
    for text in texts:
        for found, wanted, logits in zip(text, expected, output.logits, strict=True):
            if found != wanted:
                assert abs(logits[0, wanted] - logits[0, found]) < _NEAR_TIE, f"the text is {text}, not {expected}"
                break


def _loss(logits: Tensor) -> Tensor:
    return -logits.log_softmax(-1)[..., _BAG].logsumexp(-1)


def _own_loss_and_gradients(model: Any, context: list[int]) -> tuple[float, list[tuple[Tensor, Tensor]]]:
    """For each layer, the gradients of its keys and values, [heads, entries, width]."""
    with torch.no_grad():
        past = copy.deepcopy(_run(model, context[:-1])[1])
    leaves = [part.requires_grad_() for layer in _layers(past) for part in (layer.keys, layer.values)]
    # Recurrent layers overwrite their states.
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda own: own.detach().clone(), lambda own: own),
    ):
        loss = _loss(_run(model, context[-1:], len(context) - 1, past)[0][-1])
        gradients = [part[0] for part in torch.autograd.grad(loss, leaves, materialize_grads=True)]
    return loss.item(), list(zip(gradients[::2], gradients[1::2], strict=True))


def _gradients(decoder: ModelDecoder, contexts: list[list[int]]) -> Tensor:
    """Of the first context, in a batch with the others: [layers, 2, heads, entries, width]."""
    cache = decoder.new_cache([len(context) - 1 for context in contexts], len(contexts[0]))
    decoder.prefill(cache, contexts)
    window = WindowGradient.of(cache, 0, recent=False)
    with torch.enable_grad():
        logits = decoder.step(cache.lengths.new_tensor([context[-1] for context in contexts]), cache, window).logits
        loss = _loss(logits)
        window.fill([loss], [torch.ones_like(loss)])
    return window.values[:, :, 0, :, :-1]
