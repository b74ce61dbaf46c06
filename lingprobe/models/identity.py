"""Knowing a model again.

A cache, and the ranks of a job, know it by a digest of all that it is made of. Stored probes and classifiers know it by
a `Signature` of what it computes, on whatever device and in whatever precision and folder.
"""

import base64
import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy
import torch
from torch import Tensor, nn
from xxhash import xxh3_128

from lingprobe.models.adapters import adapter_state, is_from_peft
from lingprobe.models.capture import HookPoint, capture_into
from lingprobe.models.loading import LanguageModel
from lingprobe.models.quantised import is_quantised, scales_of
from lingprobe.models.slot_stack import SlotStack
from lingprobe.models.tokenization import Window
from lingprobe.models.working_copy import weights_at_hand
from lingprobe.utils.devices import download_together
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision

_TRIAL_SPANS = 32
_IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version", "architectures", "dtype")
_digests: WeakKeyDictionary[nn.Module, list[str]] = WeakKeyDictionary()

# These are part of the stored formats.
_SIGNATURE_TOKENS, _MAX_VOCABULARY, _WHOLE, _CENTRED = 16, 4096, 16, 32
_SIGNATURE_PATTERN = re.compile(r"([1-9][0-9]{0,3}):([0-9]{1,2}):(-?[0-9]{1,3}):([\w-]{128})", re.ASCII)

# As shares of the states' size. Weights that were rounded to 16 bits move them by about 0.01, and one other block
# by 0.5 or more. Arithmetic in bf16 moves them by up to 4 of its steps before centring, and on Pythia by 0.3 after.
_SAME_WEIGHTS, _SAME_MODEL, _ROUNDING_STEPS, _MAX_DISTANCE = 0.005, 0.1, 8, 0.4


def digest(*facts: object) -> str:
    """Of facts whose `repr` tells all about them. A class that gets into a cache's keys must spell out its own."""
    return xxh3_128(repr(facts).encode()).hexdigest()


def model_digest(network: Any) -> str:
    """Of the weights, precision, configuration, adapters and source code. Names and places do not count."""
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
    count = min(1 << (longest_window - 1).bit_length(), model.spec.positions or sys.maxsize)
    step = -(-count // _TRIAL_SPANS)
    spans = [range(start, min(start + step, count)) for start in range(0, count, step)]
    return span_states(model, [len(model.spec.blocks)], [32 + place * 37 % 211 for place in range(count)], spans)[0]


def span_states(model: LanguageModel, layers: list[int], token_ids: Sequence[int], spans: list[range]) -> list[Tensor]:
    """For each layer, its mean over each span: [spans, width], on the host."""
    spec, device = model.spec, model.network.device
    window = Window([token % spec.vocabulary for token in token_ids], list(range(len(spans))), spans)
    states = {HookPoint(k): torch.empty(len(spans), spec.width, dtype=torch.float32, device=device) for k in layers}
    capture_into(model.network, spec, [window], states)
    return list(torch.stack([states[HookPoint(layer)] for layer in layers]).cpu())


def are_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Row by row."""
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all())


def _configuration(network: Any) -> Iterator[bytes]:
    if hasattr(network, "config"):
        stated = {name: value for name, value in network.config.to_dict().items() if name not in _IGNORED_CONFIG_KEYS}
        yield json.dumps(stated, sort_keys=True, default=str).encode()


def _sources(network: nn.Module) -> Iterator[bytes]:
    for home in sorted({type(module).__module__ for module in network.modules()}):
        path = Path(getattr(sys.modules.get(home), "__file__", None) or "")
        if home.partition(".")[0] not in ("torch", "lingprobe") and path.is_file():
            yield path.read_bytes()


def _weights(module: nn.Module) -> Iterator[Any]:
    if is_from_peft(module):
        yield adapter_state(module)
    with weights_at_hand(module):
        beside = chain(vars(module).values(), scales_of(module) if is_quantised(module) else ())
        for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False), beside):
            if isinstance(tensor, Tensor):
                dense = tensor.T if tensor.ndim == 2 and tensor.T.is_contiguous() else tensor
                yield repr((tensor.shape, dense.shape, tensor.dtype)).encode()
                yield dense.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()


@dataclass(frozen=True)
class Signature:
    """Random sums of a model's hidden states on a fixed input. Their distances are close to those of the states."""

    vocabulary: int  # the input has only tokens below this, so that more may be added to the model
    bits: int  # of the arithmetic's mantissa
    exponent: int  # of the power of 2 that brings the sums within fp16's range
    sums: bytes  # fp16: of the states as they are, then less their mean, which hides most differences in GPT-2

    @classmethod
    def of(cls, states: Tensor, vocabulary: int, dtype: torch.dtype) -> "Signature":
        # The first token's state is huge in many models, and says little.
        rows = states.cpu().double().nan_to_num(0, 0, 0).flatten(0, -2).numpy()[1 - _SIGNATURE_TOKENS :]
        sums = numpy.concatenate([_random_sums(rows, _WHOLE), _random_sums(rows - rows.mean(0), _CENTRED)])
        exponent, bits = int(numpy.frexp(abs(sums).max())[1]), round(-numpy.log2(torch.finfo(dtype).eps))
        return cls(vocabulary, bits, exponent, numpy.ldexp(sums, -exponent).astype("<f2").tobytes())

    @classmethod
    def parse(cls, text: object) -> "Signature":
        if not (isinstance(text, str) and (match := _SIGNATURE_PATTERN.fullmatch(text))):
            raise InputError(f"{text!r} is not a model's signature; copy it whole from the report's page")
        return cls(int(match[1]), int(match[2]), int(match[3]), base64.urlsafe_b64decode(match[4]))

    def __str__(self) -> str:
        return f"{self.vocabulary}:{self.bits}:{self.exponent}:{base64.urlsafe_b64encode(self.sums).decode()}"

    def matches(self, other: "Signature", exactly: bool = False) -> bool:
        """Unless `exactly`, the weights may have been rounded, or tuned so lightly that the states hardly moved."""
        ours, theirs, norm = self._parts(), other._parts(), numpy.linalg.norm
        rounding = _ROUNDING_STEPS * 2.0 ** -min(self.bits, other.bits) * norm(ours[0])
        share = _SAME_WEIGHTS if exactly else _SAME_MODEL
        return self.vocabulary == other.vocabulary and all(
            norm(own - its) <= min(share * norm(own) + rounding, _MAX_DISTANCE * norm(own))
            for own, its in zip(ours, theirs, strict=True)
        )

    def _parts(self) -> list[numpy.ndarray]:
        return numpy.split(numpy.ldexp(numpy.frombuffer(self.sums, "<f2").astype(float), self.exponent), [_WHOLE])


class Signatures(NamedTuple):
    layer: Signature
    final: Signature  # of a causal model's states after its final norm, as steering sees them; else of the last layer


@torch.no_grad()
def model_signatures(model: LanguageModel, layer: int = 0, like: Signature | None = None) -> Signatures:
    """From one forward pass, on the input that `like` was made with."""
    network, spec = model.network, model.spec
    vocabulary, tokens = _signature_input(spec.vocabulary, spec.positions, like)
    with full_precision(network.device):
        if spec.causal and not isinstance(network, SlotStack):
            token_ids, states = torch.tensor([tokens], device=network.device), list[Tensor]()
            with HookPoint(layer).watch(spec, lambda own: states.append(own.clone())):
                output = network(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False)
            states = download_together([states[0].to(output[0].device), output[0]])
        else:
            each = [range(place, place + 1) for place in range(len(tokens))]
            states = span_states(model, [layer, len(spec.blocks)], tokens, each)
    return Signatures(*(Signature.of(own, vocabulary, network.dtype) for own in states))


class _Decoder(Protocol):
    """What these checks read of `decoding.decoder.FusedDecoder`."""

    vocabulary: int
    context: int
    layers: int
    device: torch.device
    dtype: torch.dtype
    blocks: torch.nn.ModuleList
    embeddings: Any

    def read_one(self, tokens: list[int]) -> tuple[Any, Tensor]: ...


def decoder_signature(decoder: _Decoder, like: Signature | None = None) -> Signature:
    vocabulary, tokens = _signature_input(decoder.vocabulary, decoder.context, like)
    with full_precision(decoder.device):
        return Signature.of(decoder.read_one(tokens)[1], vocabulary, decoder.dtype)


def _signature_input(vocabulary: int, positions: int | None, like: Signature | None) -> tuple[int, list[int]]:
    """Common tokens: a vocabulary's first few hundred are often bytes or spares, which training hardly touches."""
    vocabulary = min(vocabulary, _MAX_VOCABULARY if like is None else like.vocabulary)
    count = min(_SIGNATURE_TOKENS, positions or _SIGNATURE_TOKENS)
    return vocabulary, [(1000 + 193 * place) % vocabulary for place in range(count)]


def _random_sums(rows: numpy.ndarray, count: int) -> numpy.ndarray:
    """Each number goes into one sum, with a sign. A hash picks both, since it is the same in every NumPy."""
    draws = numpy.frombuffer(hashlib.shake_128(bytes([count])).digest(rows.size), numpy.uint8)
    return numpy.bincount(draws % count, numpy.where(draws < 128, rows.ravel(), -rows.ravel()), count)


def matches_first_probes(stored: Tensor, model: LanguageModel | _Decoder, layer: int) -> bool:
    """Version 1 of a probe file holds one token's state at its deepest layer."""
    tokens = range(200, 208)
    if isinstance(model, LanguageModel):
        tokens = tokens[: model.spec.positions or None]
        (found,) = span_states(model, [layer], tokens, [range(len(tokens) - 1, len(tokens))])[0]
    else:
        outputs: list[Any] = []
        with model.blocks[layer - 1].register_forward_hook(lambda _, args, output: outputs.append(output[0].clone())):
            model.read_one([token % model.vocabulary for token in tokens[: model.context]])
        found = outputs[0].flatten(0, -2)[-1].float().cpu()
    return are_close(found, stored, _SAME_MODEL)


def matches_first_head(stored: Tensor, decoder: _Decoder) -> bool:
    """Version 1 of a head's file holds every so many of the model's embeddings, and nothing of its blocks."""
    starts = decoder.embeddings.weight[:, :32].detach().float().cpu()
    if stored.ndim != 2 or len(stored) < 2 or stored.shape[1] != starts.shape[1]:
        return False
    # The step was a sixteenth of the vocabulary, which may have grown since.
    steps = {max(len(starts) // 16, 1), int((starts[1:] - stored[1]).norm(dim=1).argmin()) + 1}
    return any(are_close(starts[::step][: len(stored)].flatten(), stored.flatten(), 0.05) for step in steps)


class ProbedHeads(list[tuple[int, int]]):
    """Heads that remember whose they are, since their numbers mean nothing in another model."""

    model: str = ""
    signatures: Signatures | Tensor | None = None  # as a file of probes holds them; None if the model is unknown
    deepest: int = 0

    def belong_to(self, decoder: _Decoder) -> bool:
        if isinstance(known := self.signatures, Tensor):
            return self.deepest <= decoder.layers and matches_first_probes(known, decoder, self.deepest)
        return known is None or known.final.matches(decoder_signature(decoder, known.final))
