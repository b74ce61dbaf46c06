"""Activations kept for later runs, in files that are named by what they depend on and never change.

A file appears whole or not at all, and two with one name are alike, so runs share a folder with no locks.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lingprobe.activations.chunks import Chunk
from lingprobe.activations.shelves import Shelf
from lingprobe.errors import InputError
from lingprobe.files import DRAFT_SUFFIX
from lingprobe.models.capture import Site
from lingprobe.models.identity import are_close, digest, long_trial_states, run_digests
from lingprobe.models.language_model import LanguageModel
from lingprobe.tensor_files import read_tensors, write_tensors

_FORMAT, _VERSION, _SUFFIX = "lingprobe-activations", "1", ".safetensors"
_FILE_BYTES = 2**26  # writing a file takes two copies of it
_DRAFT_SECONDS = 3600  # an older draft is that of a run that was killed


class CacheShelf(Shelf):
    """The folder of one model, intact or under one edit."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: defaultdict[str, list[Path]] = defaultdict(list)
        self._contents: dict[Chunk, dict[str, Path]] = {}
        for path in sorted(folder.glob(f"*-*{_SUFFIX}")):
            self._files[path.name.partition("-")[0]].append(path)
        for draft in folder.glob(f".*{DRAFT_SUFFIX}"):
            with suppress(OSError):
                if time.time() - draft.stat().st_mtime > _DRAFT_SECONDS:
                    draft.unlink()

    @classmethod
    def of(cls, root: Path, model: LanguageModel, longest_window: int) -> "CacheShelf":
        """Weights do not show a hook or a switched-off adapter, so the model must also compute what it did then."""
        states, name = long_trial_states(model, longest_window).nan_to_num(), run_digests(model)[0]
        tolerance = max(2 * torch.finfo(model.network.dtype).eps, 1e-4)
        for shelf in (cls(root / f"{name}.{number}") for number in count()):
            known = shelf.recall("trial")
            if known is None and not shelf._files:
                shelf.remember("trial", states)
                known = shelf.recall("trial")
            if known is not None and are_close(states, known, tolerance):
                break
        return shelf

    def under(self, edit: object) -> "CacheShelf":
        return CacheShelf(self._folder / digest(edit))

    def holds(self, chunk: Chunk, site: Site) -> bool:
        return str(site) in self._contents_of(chunk)

    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None:
        waiting, most = iter(states.items()), max(_FILE_BYTES // max(own.nbytes for own in states.values()), 1)
        while tensors := {str(site): own for site, own in islice(waiting, most)}:
            path = self._folder / f"{chunk.name}-{digest(sorted(tensors))}{_SUFFIX}"
            write_tensors(path, _FORMAT, _VERSION, tensors, {})
            self._contents_of(chunk).update(dict.fromkeys(tensors, path))

    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]:
        for name in map(str, sites):
            path = self._contents[chunk][name]
            try:
                with safe_open(path, framework="pt") as file:
                    yield file.get_tensor(name)
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} was changed or removed while in use; run again") from error

    def recall(self, name: str) -> Tensor | None:
        """A small result of a forward pass."""
        with suppress(InputError, KeyError):
            return read_tensors(self._folder / f"{name}{_SUFFIX}", _FORMAT, _VERSION, "")[0]["value"]
        return None

    def remember(self, name: str, value: Tensor) -> None:
        write_tensors(self._folder / f"{name}{_SUFFIX}", _FORMAT, _VERSION, {"value": value}, {})

    def _contents_of(self, chunk: Chunk) -> dict[str, Path]:
        if chunk not in self._contents:
            self._contents[chunk] = {name: path for path in self._files[chunk.name] for name in _sites_in(path)}
        return self._contents[chunk]


def _sites_in(path: Path) -> list[str]:
    """None, if the file is of another version, or is not the length that its header states."""
    with suppress(OSError, SafetensorError), safe_open(path, framework="pt") as file:
        if (file.metadata() or {}).items() >= {("format", _FORMAT), ("format_version", _VERSION)}:
            return list(file.keys())
    return []
