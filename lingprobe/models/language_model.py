"""A model with its tokenizer, ready to be probed."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy, find_anatomy
from lingprobe.models.loading import load_pretrained, resolve_device, resolve_dtype
from lingprobe.models.working_copy import working_copy

ModelSource = str | os.PathLike[str] | tuple[Any, Any]


@dataclass(frozen=True)
class LanguageModel:
    name: str
    network: Any
    tokenizer: Any
    anatomy: Anatomy


def device_for(source: ModelSource, device: str | torch.device | None) -> torch.device:
    """By default a loaded model runs where it is, and a named one on a GPU if there is one."""
    if isinstance(source, str | os.PathLike):
        return resolve_device(device)
    if not (isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "base_model")):
        raise InputError("model must be a name, a folder, or a (transformers model, tokenizer) pair")
    return resolve_device(device or source[0].device)


def open_model(
    source: ModelSource, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> LanguageModel:
    place = device_for(source, device)
    precision = resolve_dtype(dtype, place)
    if isinstance(source, str | os.PathLike):
        model, tokenizer = load_pretrained(os.fspath(source), precision, with_head=False)
    else:
        model, tokenizer = source
    network = working_copy(model.base_model, place, precision)
    return LanguageModel(model.name_or_path or type(model).__name__, network, tokenizer, find_anatomy(network))
