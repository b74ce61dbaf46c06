"""`fit_probe` and `perturb_past`, for code written against ling_probe.py and run_pplm.py."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor

from lingprobe.decoding import Step
from lingprobe.decoding.base import ModelDecoder
from lingprobe.decoding.general import GeneralDecoder, read_entries, store_entries
from lingprobe.decoding.kv_cache import KVCache
from lingprobe.decoding.model import make_decoder
from lingprobe.decoding.past import attention_layers, mapped, set_parts
from lingprobe.models.working_copy import model_state
from lingprobe.steering.attributes import Attributes, EncodedEntry
from lingprobe.steering.methods import Plain
from lingprobe.steering.methods.pplm import PPLMMethod
from lingprobe.steering.settings import Settings
from lingprobe.utils.devices import operations_for
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, full_precision

_BAGS, _HEAD = 1, 2  # the bits of loss_type
# Preparing a model takes as long as many calls. Each is kept while the model lives and is unchanged.
_decoders: WeakKeyDictionary[Any, tuple[object, ModelDecoder]] = WeakKeyDictionary()


def fit_probe(
    Xtr: Any, ytr: Any, Xte: Any, yte: Any, n_cls: int, dev: str | torch.device, epochs: int = 300, lr: float = 2e-2
) -> Any:
    """Fit on `Xtr`, [rows, features], and `ytr`, [rows]. Returns the test accuracy if `n_cls` is above 1, else R².

    `epochs` caps the iterations, and `lr` has no effect.
    """
    # Only here, so that `perturb_past` does not wait for scikit-learn.
    from lingprobe.linear.arrays import to_tensor
    from lingprobe.linear.estimators import RidgeProbe, SoftmaxProbe

    train, test = to_tensor(Xtr, "Xtr").to(dev), to_tensor(Xte, "Xte").to(dev)
    probe = SoftmaxProbe(max_iter=epochs) if n_cls > 1 else RidgeProbe(l2=0.01 / max(len(train), 1))
    return probe.fit(train, ytr).score(test, yte)


def perturb_past(
    past: Any,
    model: Any,
    last: Tensor,
    unpert_past: Any = None,
    unpert_logits: Tensor | None = None,
    accumulated_hidden: Tensor | None = None,
    grad_norms: Sequence[Tensor] | None = None,
    stepsize: float = 0.01,
    one_hot_bows_vectors: Sequence[Tensor] | None = None,
    classifier: Callable[[Tensor], Tensor] | None = None,
    class_label: int | None = None,
    loss_type: int = 0,
    num_iterations: int = 3,
    horizon_length: int = 1,
    window_length: int = 0,
    decay: bool = False,
    gamma: float = 1.5,
    kl_scale: float = 0.01,
    device: str | torch.device = "cuda",
    verbosity_level: int = 1,
) -> tuple[Any, Tensor | None, list[Tensor], list[numpy.ndarray]]:
    """Returns a new, steered cache, the accumulated hidden state, each layer's norm, and each iteration's loss.

    `past` and `unpert_past` are transformers caches without padding; neither is changed. The work is done on the
    model's device, and nothing is printed: `device` and `verbosity_level` have no effect.
    """
    settings = Settings(
        stepsize=stepsize,
        num_iterations=num_iterations,
        horizon_length=horizon_length,
        window_length=window_length,
        decay=decay,
        gamma=gamma,
        kl_scale=kl_scale,
    )
    if loss_type not in (0, _BAGS, _HEAD, _BAGS | _HEAD):
        raise InputError(f"loss_type must be 1 (bags), 2 (a head) or 3 (both), not {loss_type!r}")
    if kl_scale and unpert_logits is None:
        raise InputError("kl_scale needs unpert_logits")
    if loss_type & _HEAD and any(part is None for part in (classifier, class_label, unpert_past, accumulated_hidden)):
        raise InputError("a head needs classifier, class_label, unpert_past and accumulated_hidden")
    with torch.inference_mode(False), torch.no_grad(), full_precision(model.device):
        decoder, tokens = _decoder(model), last.flatten()
        longest = _length(decoder, unpert_past, horizon_length) + horizon_length if loss_type & _HEAD else 0
        decoder = decoder.for_length(max(_length(decoder, past, 1) + 1, longest))
        cache = _own_copy(decoder, past, len(tokens), 1)
        in_its_dtype = partial(_classify, classifier, model.dtype) if loss_type & _HEAD else None
        bags = _bags(one_hot_bows_vectors, decoder) if loss_type & _BAGS else []
        method = PPLMMethod(decoder, cache, [], Attributes(bags, False, in_its_dtype, class_label or 0), settings)
        if grad_norms is not None:
            method.norms.copy_(torch.stack([norm.reshape(-1) for norm in grad_norms]))
        zeros = cache.entries.new_zeros
        logits = zeros(len(tokens), decoder.vocabulary) if unpert_logits is None else unpert_logits[:, -1].float()
        plain = Plain(
            Step(logits, zeros(len(tokens), decoder.width)),
            logits.log_softmax(1),
            zeros(len(tokens), decoder.width) if accumulated_hidden is None else accumulated_hidden.float(),
            _own_copy(decoder, unpert_past, len(tokens), horizon_length) if loss_type & _HEAD else cache,
        )
        method.prepare(plain)
        losses, new_hidden = [], None
        for _ in range(num_iterations):
            steered = decoder.step(tokens, cache, method.window)
            losses.append(method.iterate(steered, plain).squeeze(0).cpu().numpy())
            new_hidden = plain.hidden_sum + steered.hidden
        return _like(past, cache), new_hidden, list(method.norms.squeeze(1)), losses


def _decoder(model: Any) -> ModelDecoder:
    # On a GPU the decoder shares every weight with the model, and so follows their values by itself.
    state = model_state(model, with_values=model.device == HOST)
    if model not in _decoders or _decoders[model][0] != state:
        _decoders.pop(model, None)  # before another takes as much memory
        _decoders[model] = state, make_decoder(model, model.device, None, operations_for("auto", model.device))
    return _decoders[model][1]


def _classify(classifier: Any, model_dtype: torch.dtype, hidden: Tensor) -> Tensor:
    dtype = next(classifier.parameters(), hidden).dtype if isinstance(classifier, torch.nn.Module) else model_dtype
    return classifier(hidden.to(dtype)).float()


def _bags(one_hots: Sequence[Tensor] | None, decoder: ModelDecoder) -> list[list[EncodedEntry]]:
    if not one_hots or any(bag.shape[1:] != (decoder.vocabulary,) or not len(bag) for bag in one_hots):
        raise InputError(
            f"one_hot_bows_vectors must hold a [words, {decoder.vocabulary}] matrix for each bag, none empty"
        )
    return [[EncodedEntry((token,), [1.0]) for token in bag.amax(0).nonzero()[:, 0].tolist()] for bag in one_hots]


def _length(decoder: ModelDecoder, past: Any, spare: int) -> int:
    if not hasattr(past, "get_seq_length"):
        raise InputError(f"expected a transformers cache, not {type(past).__name__}")
    layers = attention_layers(past)
    if layers and list(layers) != decoder.cached_layers:
        found, wanted = (max(own) + 1 for own in (layers, decoder.cached_layers))
        raise InputError(f"the cache has {found} layers, but the model has {wanted}")
    length = max((int(layer.get_seq_length()) for layer in layers.values()), default=0)
    if not length or length + spare > decoder.context:
        raise InputError(f"the cache must hold 1 to {decoder.context - spare} entries, not {length}")
    return length


def _own_copy(decoder: ModelDecoder, past: Any, rows: int, spare: int) -> KVCache:
    length = _length(decoder, past, spare)
    cache = decoder.new_cache([length] * rows, length + spare)
    for layer, heads in zip(attention_layers(past).values(), decoder.kv_heads, strict=True):
        held = min(layer.keys.shape[2], length) if layer.is_sliding else length
        width = cache.entries.shape[5]  # a general decoder's layers may be narrower
        shape = rows, heads, held, width if decoder.kind == "fused" else min(layer.keys.shape[3], width)
        if layer.keys.shape != shape:
            raise InputError(
                f"expected cache layers of shape {shape}, not {tuple(layer.keys.shape)}; "
                "use the model's own DynamicCache, and one last token for each of its rows"
            )
    store_entries(cache, torch.arange(rows, device=decoder.device), past)
    if isinstance(decoder, GeneralDecoder):
        decoder.adopt(cache, past, length)
    return cache


def _like(past: Any, cache: KVCache) -> Any:
    result = mapped(past, Tensor.clone)
    set_parts(result, read_entries(cache, torch.arange(len(cache.lengths), device=cache.lengths.device), past))
    return result
