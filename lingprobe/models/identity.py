"""Telling one model from another: exactly, by what it is made of, and roughly, by what it computes."""

import json
import sys
from collections.abc import Iterator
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
    """What a layer makes of a fixed input: [width], on the host."""
    anatomy = model.anatomy
    token_ids = [token % anatomy.vocabulary for token in _TRIAL_TOKENS][: anatomy.positions]
    window = Window(token_ids, [0], [range(len(token_ids) - 1, len(token_ids))])
    states = torch.empty(1, anatomy.width, dtype=torch.float32, device=model.network.device)
    capture_into(model.network, anatomy, [window], {Site(layer): states})
    return states[0].cpu()


def are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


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
