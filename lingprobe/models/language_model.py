"""A model with its tokenizer, ready to be probed."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy, find_anatomy
from lingprobe.models.batches import Batch
from lingprobe.models.byte_tokenizer import ByteTokenizer
from lingprobe.models.loading import (
    DeviceMap,
    load_pretrained,
    load_with_any_head,
    placing_weights,
    resolve_device,
    resolve_dtype,
)
from lingprobe.models.model_file import import_model_file, is_model_file, load_checkpoint
from lingprobe.models.next_token_loss import NextTokenLoss, summed_cross_entropy
from lingprobe.models.outer_model import EnteredFromOutside, body_of, shapes_its_body
from lingprobe.models.seeding import OwnGenerator, borrowed_generator
from lingprobe.models.slot_stack import SlotStack
from lingprobe.models.spread import is_spread, require_left_as_it_is, untrained_twin
from lingprobe.models.working_copy import working_copy
from lingprobe_kernels import HOST

ModelSource = str | os.PathLike[str] | tuple[Any, Any]


@dataclass(frozen=True)
class LanguageModel:
    name: str
    network: Any
    tokenizer: Any
    anatomy: Anatomy
    rebuild: Callable[[int, bool], tuple[Any, Anatomy]]  # the same architecture, from a seed; if True, on the host
    loss: NextTokenLoss | None = None
    trained: bool = True

    def with_random_weights(self, seed: int) -> "LanguageModel":
        """On the host, if a GPU has no room for a second model."""

        def built(on_host: bool) -> LanguageModel:
            network, anatomy = self.rebuild(seed, on_host)
            return LanguageModel(self.name, network, self.tokenizer, anatomy, self.rebuild, trained=False)

        with suppress(torch.OutOfMemoryError):
            return built(False)
        return built(True)


def device_for(source: ModelSource, device: str | torch.device | None) -> torch.device:
    """By default a loaded model runs where it is, and a named one on a GPU if there is one."""
    if isinstance(source, str | os.PathLike):
        return resolve_device(device)
    if not (isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "base_model")):
        raise InputError("model must be a name, a folder, or a (transformers model, tokenizer) pair")
    if is_spread(source[0]):
        require_left_as_it_is(source[0], device and resolve_device(device), None)
    return resolve_device(device or source[0].device)


def open_model(
    source: ModelSource,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    with_loss: bool = False,
    seed: int = 0,
    device_map: DeviceMap = None,
) -> LanguageModel:
    """`with_loss` keeps the next-token head, if there is one. `seed` draws the weights that no checkpoint gives."""
    if device_map is not None and (device is not None or isinstance(source, tuple | list) or is_model_file(source)):
        raise InputError("device_map spreads a transformers model as it loads: give a name or a folder, and no device")
    if not isinstance(source, tuple | list) and is_model_file(source):
        return _open_slot_stack(Path(source), device, dtype, checkpoint, with_loss, seed)
    if checkpoint is not None:
        raise InputError("ckpt goes with a slot-stack model, FILE.py; give other weights as the model's folder")
    place = device_for(source, device)
    precision = resolve_dtype(dtype, place)
    if isinstance(source, str | os.PathLike):
        if with_loss or device_map is not None:  # a map names the modules as the checkpoint does
            model, tokenizer = load_with_any_head(os.fspath(source), precision, device_map)
        else:
            model, tokenizer = load_pretrained(os.fspath(source), precision, with_head=False)
        place = place if device_map is None else model.device
    else:
        model, tokenizer = source
    with_loss = with_loss and model.get_output_embeddings() is not None
    if spread := is_spread(model):
        require_left_as_it_is(model, None, dtype and resolve_dtype(dtype, place))

    def prepared(original: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
        return working_copy(original, None, None) if spread else working_copy(original, device, dtype)

    with placing_weights(place):
        from_outside, precision = shapes_its_body(model), resolve_dtype(dtype, place, model.dtype)
        whole = prepared(model if with_loss or from_outside else body_of(model), place, precision)
        body = body_of(whole)
        network = EnteredFromOutside(whole) if from_outside else body
        anatomy, dispatched = find_anatomy(network), model if spread else None

    def rebuild(seed: int, on_host: bool) -> tuple[Any, Anatomy]:
        if spread:
            new = untrained_twin(dispatched, seed, on_host).base_model
        else:
            with HOST, OwnGenerator(seed):  # where the seed decides the weights
                new = type(body)(copy.deepcopy(body.config))
        fresh = prepared(new, HOST if on_host else place, body.dtype)
        return fresh, find_anatomy(fresh)

    def losses(batch: Batch) -> Tensor:
        with_head = network.with_head if from_outside else whole
        output = with_head(input_ids=batch.token_ids, attention_mask=batch.mask, use_cache=False)
        return summed_cross_entropy(output.logits, batch)

    loss = NextTokenLoss(losses, whole) if with_loss and anatomy.causal else None
    return LanguageModel(model.name_or_path or type(model).__name__, network, tokenizer, anatomy, rebuild, loss)


def _open_slot_stack(
    path: Path,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    checkpoint: str | os.PathLike[str] | None,
    with_loss: bool,
    seed: int,
) -> LanguageModel:
    def build(device: torch.device) -> SlotStack:
        return SlotStack(path, file, device, resolve_dtype(dtype, device) or torch.float32)

    def rebuild(seed: int, on_host: bool) -> tuple[SlotStack, Anatomy]:
        with borrowed_generator(seed):
            fresh = build(HOST if on_host else place)
            return fresh, fresh.find_anatomy()

    with borrowed_generator(seed):
        file = import_model_file(path)
        place = resolve_device(device or getattr(file, "device", None))
        with placing_weights(place):
            stack = build(place)
    name = f"{path.name} (random weights)"
    if checkpoint is not None:
        step = load_checkpoint(stack.model, checkpoint)
        name = f"{path.name} ({Path(checkpoint).name}{'' if step is None else f', step {step}'})"
    anatomy, tokenizer = stack.find_anatomy(), ByteTokenizer(getattr(file, "ENCODING", "gpt2"))
    loss = stack.find_loss(anatomy) if with_loss else None
    return LanguageModel(name, stack, tokenizer, anatomy, rebuild, loss, trained=checkpoint is not None)
