"""What a cache, and the ranks of a job, know a model by: all that it is made of, and its states on a long input."""

import json
import sys
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from lingprobe.models.capture import Site, capture_into
from lingprobe.models.encoding import Window
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.spread import weights_at_hand

_STRETCHES = 32
_BESIDE_THE_POINT = ("_name_or_path", "transformers_version", "architectures", "dtype")
_digests: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()


def digest(*facts: object) -> str:
    """Of facts whose `repr` tells all about them."""
    return xxh3_128(repr(facts).encode()).hexdigest()


def model_digest(network: Any) -> str:
    """Of every weight, the precision, the configuration and the source code. Names and places do not count."""
    return _digests_of(network)[0]


def run_digests(model: LanguageModel) -> list[str]:
    """That of the network, then of the whole with any next-token head. A run's own copy is read only once."""
    if model.network not in _digests:
        _digests[model.network] = _digests_of(model.network, *([model.loss.network] if model.loss else []))
    return _digests[model.network]


def _digests_of(*networks: Any) -> list[str]:
    """The last of them holds the others."""
    hashers = [xxh3_128(b"".join([str(own.dtype).encode(), *_configuration(own), *_sources(own)])) for own in networks]
    members = [set(own.modules()) for own in networks]
    for module in networks[-1].modules():
        for part in _weights(module):
            for hasher in compress(hashers, (module in own for own in members)):
                hasher.update(part)
    return [hasher.hexdigest() for hasher in hashers]


def long_trial_states(model: LanguageModel, longest_window: int) -> Tensor:
    """The last layer's mean over each stretch of a fixed input that is at least as long: [stretches, width]."""
    count = min(1 << (longest_window - 1).bit_length(), model.anatomy.positions or sys.maxsize)
    step = -(-count // _STRETCHES)
    spans = [range(start, min(start + step, count)) for start in range(0, count, step)]
    return span_states(model, [len(model.anatomy.blocks)], [32 + place * 37 % 211 for place in range(count)], spans)[0]


def span_states(model: LanguageModel, layers: list[int], token_ids: Sequence[int], spans: list[range]) -> list[Tensor]:
    """For each layer, its mean over each span: [spans, width], on the host."""
    anatomy, device = model.anatomy, model.network.device
    window = Window([token % anatomy.vocabulary for token in token_ids], list(range(len(spans))), spans)
    states = {Site(k): torch.empty(len(spans), anatomy.width, dtype=torch.float32, device=device) for k in layers}
    capture_into(model.network, anatomy, [window], states)
    return list(torch.stack([states[Site(layer)] for layer in layers]).cpu())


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
