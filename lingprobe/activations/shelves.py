"""Where activations wait, for the length of one reading."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import torch
from torch import Tensor

from lingprobe.activations.chunks import Chunk
from lingprobe.errors import InputError
from lingprobe.models.capture import Site
from lingprobe_kernels import HOST

Result = TypeVar("Result")


class Shelf(ABC):
    device = HOST  # where `put` is best given its states

    @abstractmethod
    def holds(self, chunk: Chunk, site: Site) -> bool: ...

    @abstractmethod
    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None: ...

    @abstractmethod
    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]: ...

    def making_room(self, work: Callable[[], Result]) -> Result:
        """If a GPU runs out of memory in `work`, a shelf that is on it moves away, and `work` is repeated."""
        return work()


class MemoryShelf(Shelf):
    def __init__(self, device: torch.device) -> None:
        self.device, self.states = device, dict[tuple[Chunk, Site], Tensor]()

    def holds(self, chunk: Chunk, site: Site) -> bool:
        return (chunk, site) in self.states

    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None:
        for site, own in states.items():
            # Pinned memory is scarce, and is needed for the next copy.
            self.states[chunk, site] = own.to(self.device, copy=own.is_cpu and own.is_pinned())

    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]:
        return (self.states[chunk, site] for site in sites)


class GpuShelf(Shelf):
    """In a GPU's memory until that runs out, and from then on in the shelf that `fallback` opens."""

    def __init__(self, device: torch.device, fallback: Callable[[], Shelf]) -> None:
        self.device, self._fallback = device, fallback
        self._on_gpu = MemoryShelf(device)
        self._current: Shelf = self._on_gpu

    def holds(self, chunk: Chunk, site: Site) -> bool:
        return self._current.holds(chunk, site)

    def put(self, chunk: Chunk, states: Mapping[Site, Tensor]) -> None:
        self.making_room(lambda: self._current.put(chunk, states))

    def get(self, chunk: Chunk, sites: Sequence[Site]) -> Iterator[Tensor]:
        return self._current.get(chunk, sites)

    def making_room(self, work: Callable[[], Result]) -> Result:
        try:
            return work()
        except torch.OutOfMemoryError:
            if self.device == HOST:
                raise
        self.device, self._current = HOST, self._fallback()
        for chunk, site in list(self._on_gpu.states):
            self._current.put(chunk, {site: self._on_gpu.states.pop((chunk, site))})
        return work()


class ScratchShelf(Shelf):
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
            states = torch.empty(shape, dtype=dtype, device=HOST)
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
