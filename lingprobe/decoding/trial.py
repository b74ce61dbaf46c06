"""Trials on a few tokens, which hold a decoder to the model's own output.

A list of families cannot see a subclass, an adapter, a hook or a setting under another name.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lingprobe.decoding.base import Network, Output
from lingprobe.decoding.forward_pass import ForwardPass
from lingprobe.decoding.kv_cache import attend_to_texts
from lingprobe.decoding.past import attention_layers, other_states
from lingprobe.decoding.replay import CaptureCheck
from lingprobe.models.working_copy import is_spread
from lingprobe_kernels import HOST, Scoring, attend, full_precision

TOLERANCE = 2e-3  # of `distance`, for the rounding of fp32
TRIAL_LENGTH = 8  # tokens
_TRIAL_WINDOW = 3
_MIN_LOG_PROBABILITY = -50.0  # lest a banned token outweigh all the others
_COLUMNS_AT_ONCE = 8192
_NARROW = torch.float16, torch.bfloat16
# Settings that give a length, from which on attention changes. `sliding_window` is tried at a small size.
_LENGTH_SETTING = re.compile(r"(?!sliding_window$|max_window_layers|.*pattern).*(window|chunk|floor_scale|block_size)")


class FusedFit(NamedTuple):
    """What a trial has shown of the fused decoder on a model."""

    forward: ForwardPass  # of a copy of the model
    length: int  # it holds for texts of up to so many tokens
    entry_shape: tuple[int, int]  # kv heads, and their width
    hidden_width: int
    can_capture: bool  # a step suits a CUDA graph


def fused_fit(own: Network, length: int = TRIAL_LENGTH) -> FusedFit | None:
    """None unless the fused decoder gives the model's own keys and values at every position, and its last logits."""
    if is_spread(own.model) or not own.takes("position_ids"):
        return None
    tokens = trial_tokens(own, min(length, own.context))[None]
    try:
        copy = own.copy()
        with in_fp32(own), nullcontext() if own.is_customised else _short_window(own, copy):
            expected = _own_output(own, tokens)
            if expected.cache is not None and (
                other_states(expected.cache) or len(attention_layers(expected.cache)) != len(own.blocks)
            ):
                return None
            for whole in (True,) if own.is_customised else (False, True):
                fit, error = _decode(ForwardPass(copy, whole), tokens, expected)
                # A hook that adds noise does not agree with itself either.
                if error <= TOLERANCE or (own.is_customised and error <= 3 * _noise(own, tokens, expected)):
                    return fit._replace(length=_trusted_length(own, tokens.shape[1]))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a model's code can raise anything, and the general decoder will say what is wrong
        return None
    return None


def _own_output(own: Network, tokens: Tensor) -> Output:
    last = {"logits_to_keep": 1} if own.takes("logits_to_keep") else {}
    try:
        return own(tokens, True, **own.caching(None), **last)
    except IndexError:  # blocks were deleted, and the model can no longer keep a cache of its own
        return own(tokens, True, use_cache=False, **last)


def _noise(own: Network, tokens: Tensor, expected: Output) -> float:
    return logit_distance(_own_output(own, tokens).own_logits()[:, -1], expected.own_logits()[:, -1])


def _decode(forward: ForwardPass, tokens: Tensor, expected: Output) -> tuple[FusedFit, float]:
    """Decode the last token over a cache, in a batch. Also returns the largest distance from what is expected."""
    stored: list[Tensor] = []
    windows: list[int] = []
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    ages = positions.flip(0)[None]

    def store(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if layer != len(stored):
            raise NotImplementedError("the blocks do not attend once each")
        stored.append(torch.stack([key, value]))
        windows.append(scoring.sliding_window)
        return attend_to_texts(layer, query, key, value, scoring)

    def recall(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        keys, values = torch.cat([stored[layer][:, :, :, :-1].expand(-1, 2, -1, -1, -1), torch.stack([key, value])], 3)
        return attend(query, keys, values, ages, scoring).transpose(1, 2)

    forward(tokens, positions[None], store)
    last, check = (tokens[:, -1:].repeat(2, 1), positions[-1:].repeat(2, 1)), CaptureCheck()
    with check if tokens.is_cuda else nullcontext():
        output = forward(*last, recall, with_logits=True)
    logits, entries = forward.logits(output)[:, -1], torch.stack(stored)
    if (len(entries), logits.shape[1]) != (len(forward.network.blocks), len(_table(forward.network))):
        raise NotImplementedError("a block does not attend, or the head does not score the embedded tokens")
    errors = [logit_distance(logits, expected.own_logits()[:, -1])]
    for found, window, layer in zip(entries, windows, attention_layers(expected.cache).values(), strict=False):
        theirs = torch.stack([layer.keys, layer.values])  # without those that a window has dropped
        if found.shape[2::2] != theirs.shape[2::2] or theirs.shape[3] not in (len(positions), window - 1):
            raise NotImplementedError("the model caches other numbers than it attends to")
        errors += map(distance, found[:, :, :, -theirs.shape[3] :], theirs)
    shape = entries.shape[3], entries.shape[5]
    # Experts are run in other ways for other numbers of rows, and some of those wait for the device.
    has_experts = tokens.is_cuda and any(weight.ndim > 2 for weight in forward.network.body.parameters())
    return FusedFit(forward, 0, shape, output.hidden.shape[2], check.passed and not has_experts), max(errors)


def _trusted_length(own: Network, tried: int) -> int:
    """A user's code may show itself at any length, and a little after it sets in. A family's own follows its config."""
    sizes = [size for name, size in own.config.to_dict().items() if _LENGTH_SETTING.match(name) and type(size) is int]
    limit = 0 if own.is_customised else min([size - 1 for size in sizes if size > 0], default=own.context)
    return own.context if tried >= own.context else max(limit, tried * 2 // 3)


def _table(network: Network) -> Tensor:
    return network.model.get_input_embeddings().weight


def trial_tokens(network: Network, count: int) -> Tensor:
    """None of them special: a multimodal model takes some for the place of an image."""
    configs = network.model.config, network.config
    special = [value for own in configs for name, value in vars(own).items() if re.search("token_(id|index)$", name)]
    size = min(len(_table(network)), getattr(network.model.get_output_embeddings(), "out_features", 2**31))
    drawn = torch.randint(size, (2 * count + 16,), generator=torch.Generator(HOST).manual_seed(0), device=HOST)
    return torch.tensor([token for token in drawn.tolist() if token not in special][:count], device=network.device)


def distance(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the difference, over the standard deviation of what is expected."""
    if not expected.isfinite().all():  # the model is at fault, which decoding will report
        return 0.0
    spread = expected.std().clamp_min(torch.finfo(torch.float32).tiny)
    return float(((found - expected).square().mean().sqrt() / spread).nan_to_num(torch.inf))


def logit_distance(found: Tensor, expected: Tensor) -> float:
    return distance(*(logits.log_softmax(-1).clamp_min(_MIN_LOG_PROBABILITY) for logits in (found, expected)))


@contextmanager
def in_fp32(network: Network) -> Iterator[None]:
    """Rounding to 16 bits moves logits as far as a lost window does, so weights are widened as they are used."""
    with torch.no_grad(), full_precision(network.device), _Widening() if is_narrow(network) else nullcontext():
        yield


def is_narrow(network: Network) -> bool:
    return any(weight.dtype in _NARROW for weight in network.model.parameters())


@contextmanager
def _short_window(*networks: Network) -> Iterator[None]:
    """transformers' own code treats every size of window alike, so a few tokens show which layers have one."""
    with ExitStack() as restoring:
        for config in (network.config for network in networks):
            if window := getattr(config, "sliding_window", None):
                restoring.callback(setattr, config, "sliding_window", window)
                config.sliding_window = _TRIAL_WINDOW
        yield


class _Widening(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs or {})
        # The two tables of the vocabulary are too large to widen whole.
        if func is torch.ops.aten.embedding.default:
            return _widened(func(*args, **kwargs or {}))
        if func is torch.ops.aten.mm.default:
            return torch.cat([func(*_widened([args[0], part])) for part in args[1].split(_COLUMNS_AT_ONCE, 1)], 1)
        return func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return torch.float32 if value in _NARROW else value
