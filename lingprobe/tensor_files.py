"""safetensors files that name their format and its version."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.files import write_whole


def write_tensors(path: Path, kind: str, version: str, tensors: dict[str, Tensor], facts: dict[str, str]) -> None:
    on_host = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_whole(path, save(on_host, facts | {"format": kind, "format_version": version}))


def read_tensors(path: Path, kind: str, newest: str, otherwise: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata, of any version up to `newest`. `otherwise` says what is wrong with another kind."""
    try:
        with safe_open(path, framework="pt") as file:
            facts, tensors = file.metadata() or {}, {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error
    if facts.get("format") != kind:
        raise InputError(f"{path} {otherwise}")
    if (found := facts.get("format_version")) not in [str(own + 1) for own in range(int(newest))]:
        raise InputError(f"{path} has format version {found}, but this lingprobe reads up to {newest}; upgrade it")
    return tensors, facts
