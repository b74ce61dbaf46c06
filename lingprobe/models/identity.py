"""Telling one model from another: exactly, by what it is made of, and roughly, by what it computes."""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from lingprobe.models.capture import Site, capture_into
from lingprobe.models.encoding import Window
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.spread import weights_at_hand

_TRIAL_TOKENS = range(200, 208)
_STRETCHES = 32
_BESIDE_THE_POINT = ("_name_or_path", "transformers_version", "architectures", "dtype")


def digest(*facts: object) -> str:
    """Of facts whose `repr` tells all about them."""
    return xxh3_128(repr(facts).encode()).hexdigest()


def model_digest(network: Any) -> str:
    """Of every weight, the precision, the configuration and the source code. Names and places do not count."""
    hasher = xxh3_128(str(network.dtype).encode())
    for part in chain(_configuration(network), _sources(network), *map(_weights, network.modules())):
        hasher.update(part)
    return hasher.hexdigest()


def trial_states(model: LanguageModel, layer: int) -> Tensor:
    """What a layer makes of a short, fixed input: [width], on the host."""
    count = min(len(_TRIAL_TOKENS), model.anatomy.positions or sys.maxsize)
    return _means(model, layer, _TRIAL_TOKENS[:count], [range(count - 1, count)])[0]


def long_trial_states(model: LanguageModel, longest_window: int) -> Tensor:
    """The last layer's mean over each stretch of a fixed input that is at least as long: [stretches, width]."""
    count = min(1 << (longest_window - 1).bit_length(), model.anatomy.positions or sys.maxsize)
    step = -(-count // _STRETCHES)
    spans = [range(start, min(start + step, count)) for start in range(0, count, step)]
    return _means(model, len(model.anatomy.blocks), [32 + place * 37 % 211 for place in range(count)], spans)


def _means(model: LanguageModel, layer: int, token_ids: Sequence[int], spans: list[range]) -> Tensor:
    anatomy = model.anatomy
    window = Window([token % anatomy.vocabulary for token in token_ids], list(range(len(spans))), spans)
    states = torch.empty(len(spans), anatomy.width, dtype=torch.float32, device=model.network.device)
    capture_into(model.network, anatomy, [window], {Site(layer): states})
    return states.cpu()


def are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Row by row."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _configuration(network: Any) -> Iterator[bytes]:
    if hasattr(network, "config"):
        stated = {name: value for name, value in network.config.to_dict().items() if name not in _BESIDE_THE_POINT}
        yield json.dumps(stated, sort_keys=True, default=str).encode()


def _sources(network: nn.Module) -> Iterator[bytes]:
    for home in sorted({type(module).__module__ for module in network.modules()}):
        path = Path(getattr(sys.modules.get(home), "__file__", None) or "")
        if home.partition(".")[0] not in ("torch", "lingprobe") and path.is_file():
            yield path.read_bytes()


def _weights(module: nn.Module) -> Iterator[Any]:
    with weights_at_hand(module):
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False), vars(module).values()):
            if isinstance(tensor, Tensor):
                dense = tensor.T if tensor.ndim == 2 and tensor.T.is_contiguous() else tensor
                yield repr((tensor.shape, dense.shape, tensor.dtype)).encode()
                yield dense.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
