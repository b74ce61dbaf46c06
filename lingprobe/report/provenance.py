"""What it takes to repeat a run: its command, its input files and the software."""

import hashlib
import platform
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lingprobe import __version__
from lingprobe.probing.plan import parse_heads

_PACKAGES = ("torch", "transformers", "triton", "numba", "numpy", "spacy")
_WITHOUT_EFFECT_ON_SCORES = ("out", "progress", "distributed", "memory", "cache")


def command_parts(settings: Mapping[str, Any]) -> list[str]:
    """`lingprobe probe`, then each option with its value, quoted for a shell. Defaults are spelled out too."""
    given = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT_ON_SCORES}
    if given["device_map"] is not None:  # the command takes a strategy's name, and no device beside it
        given |= {"device": None, "device_map": given["device_map"] if isinstance(given["device_map"], str) else "auto"}
    elif torch.device(given["device"]).type == "cuda":  # the default where there is one; another machine may have none
        given["device"] = None
    given["signature"] = given.pop("signature")  # last, since it is long
    return ["lingprobe probe", *(shlex.join(words) for name in given for words in _options(name, given[name]))]


def _options(name: str, value: Any) -> Iterator[list[str]]:
    flag = "--" + name.replace("_", "-")
    if name in ("ablate", "patch"):
        heads, sweep = parse_heads(name, value)
        yield from ([flag, str(head)] for head in [*heads, *["all"] * sweep])
    elif name == "heads":
        yield from [] if value else [["--no-heads"]]
    elif isinstance(value, bool | None):
        yield from [[flag]] if value else []
    elif name == "valence":
        yield [flag, *map(str, value)]
    elif name == "layers":
        yield [flag, ",".join(str(int(layer)) for layer in value) or "0"]
    elif name in ("tasks", "controls") and not isinstance(value, str):
        yield from [[flag, ",".join(value)]] if len(value) else []
    else:
        yield [flag, spelled(value)]


def spelled(value: object) -> str:
    """As on the command line."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)


def machine_line(backend: str, device: object, dtype: object) -> str:
    return f"Ran on {device} in {spelled(dtype)}, with the {backend} back end"


def versions(device: Any) -> dict[str, str]:
    found = {"lingprobe": __version__, "Python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    gpu = f", {torch.cuda.get_device_name(device)}" if torch.device(device).type == "cuda" else ""
    return found | {"machine": f"{platform.system()} {platform.machine()}{gpu}"}


def checksums(settings: Mapping[str, Any]) -> dict[str, str]:
    """The SHA-256 of each file of text. A pipe cannot be read again, and has none."""
    found = {}
    for path in filter(None, (settings["data"], settings["test"], *(settings["valence"] or ()))):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                found[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()
    return found
