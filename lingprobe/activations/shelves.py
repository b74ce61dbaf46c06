"""Where activations wait, for the length of one reading."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol

import torch
from torch import Tensor

from lingprobe.activations.chunks import Chunk
from lingprobe.errors import InputError
from lingprobe.models.capture import Site


class Shelf(Protocol):
    def holds(self, chunk: Chunk, site: Site) -> bool: ...

    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None: ...

    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]: ...


class MemoryShelf:
    def __init__(self, device: torch.device) -> None:
        self._device, self._states = device, dict[tuple[Chunk, Site], Tensor]()

    def holds(self, chunk: Chunk, site: Site) -> bool:
        return (chunk, site) in self._states

    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None:
        self._states |= {(chunk, site): own.to(self._device) for site, own in states.items()}

    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]:
        return (self._states[chunk, site] for site in sites)


class ScratchShelf:
    """One file with no name, which the system frees however the process ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._places = file, dict[tuple[Chunk, Site], tuple[int, torch.Size, torch.dtype]]()

    def holds(self, chunk: Chunk, site: Site) -> bool:
        return (chunk, site) in self._places

    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None:
        with _explained():
            for site, own in states.items():
                self._places[chunk, site] = self._file.seek(0, os.SEEK_END), own.shape, own.dtype
                self._file.write(own.cpu().view(torch.uint8).numpy().data)
            self._file.flush()

    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]:
        for offset, shape, dtype in (self._places[chunk, site] for site in sites):
            states = torch.empty(shape, dtype=dtype)
            with _explained():
                self._file.seek(offset)
                self._file.readinto(states.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
            yield states


def scratch_folder() -> Path:
    """/tmp is often memory, which would defeat the purpose."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())


@contextmanager
def scratch_shelf() -> Iterator[ScratchShelf]:
    with _explained():
        file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
    try:
        yield ScratchShelf(file)
    finally:
        with _explained():
            file.close()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot keep activations in {scratch_folder()}: {error.strerror}; set TMPDIR or give cache"
        ) from error
