"""The files that hold an attribute head. Readers return the arguments of `AttributeHead`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lingprobe.corpus.text_files import parse_json, read_json_text
from lingprobe.errors import InputError
from lingprobe.models.signature import Signature
from lingprobe.tensor_files import read_tensors, write_tensors

_FORMAT, _FORMAT_VERSION = "lingprobe-attribute-head", "2"
_TENSORS, _FACTS = ("weight", "bias", "fingerprint"), ("classes", "default_class", "model", "accuracy")


def write_head(path: Path, head: Any) -> None:
    tensors = {name: value for name in _TENSORS if (value := getattr(head, name)) is not None}
    facts = {name: json.dumps(getattr(head, name), default=str) for name in (*_FACTS, "signature")}
    write_tensors(path, _FORMAT, _FORMAT_VERSION, tensors, facts)


def read_head(path: Path, meta: Path | None) -> dict[str, Any]:
    """Our own safetensors file, or run_pplm.py's state dict with its optional JSON."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if is_safetensors and meta is not None:
        raise InputError(f"{path} names its own classes, so it takes no discrim_meta")
    return _read_safetensors(path) if is_safetensors else _read_state_dict(path, meta)


def _read_safetensors(path: Path) -> dict[str, Any]:
    otherwise = "is not an attribute head; `lingprobe train-head` makes one"
    tensors, facts = read_tensors(path, _FORMAT, _FORMAT_VERSION, otherwise)
    try:
        parts: dict[str, Any] = {"weight": tensors["weight"], "bias": tensors["bias"]}
        parts["fingerprint"] = tensors.get("fingerprint")
        signature = None if facts["format_version"] == "1" else json.loads(facts["signature"])
        parts["signature"] = signature and Signature.parse(signature)
        return parts | {name: json.loads(facts[name]) for name in _FACTS}
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_state_dict(path: Path, meta: Path | None) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise InputError(f"{path} is neither a trained head nor a torch file of plain tensors") from error
    if not (isinstance(state, Mapping) and all(isinstance(state.get(k), Tensor) for k in ("mlp.weight", "mlp.bias"))):
        raise InputError(f"{path} does not hold the tensors mlp.weight and mlp.bias")
    facts = {} if meta is None else _read_meta(meta)
    for key, actual in zip(("class_size", "embed_size"), state["mlp.weight"].shape, strict=False):
        if facts.get(key, actual) != actual:
            raise InputError(f"{meta} gives {key} {facts[key]!r}, but {path} has {actual}")
    names = {"classes": facts.get("class_vocab", ()), "default_class": facts.get("default_class")}
    return {"weight": state["mlp.weight"], "bias": state["mlp.bias"]} | names


def _read_meta(path: Path) -> dict[str, Any]:
    facts = parse_json(read_json_text(path), path, parse_float=_whole_if_possible)
    if not isinstance(facts, dict) or not isinstance(facts.get("class_vocab", {}), dict):
        raise InputError(f"{path} must hold a JSON object, whose class_vocab maps names to class numbers")
    return facts


def _whole_if_possible(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
