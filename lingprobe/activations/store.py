"""Where activations wait, chunk by chunk: in memory, in a scratch file, or in a cache for later runs.

A cache's files are named by what they depend on and never change. A file appears whole or not at all, and two with one
name are alike, so runs share a folder with no locks.
"""

from __future__ import annotations

import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, islice
from pathlib import Path
from typing import IO, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lingprobe.models.capture import HookPoint, like_lengths, spans_of
from lingprobe.models.identity import are_close, digest, long_trial_states, run_digests
from lingprobe.models.loading import LanguageModel
from lingprobe.models.tokenization import Window
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import DRAFT_SUFFIX, read_tensors, write_tensors
from lingprobe_kernels import HOST

Result = TypeVar("Result")

_CACHE_FORMAT, _CACHE_VERSION, _SUFFIX = "lingprobe-activations", "1", ".safetensors"
_FILE_BYTES = 2**26  # writing a file takes two copies of it
_DRAFT_SECONDS = 3600  # an older draft is that of a run that was killed

# The same on every device and under every budget, so that all of them can share a cache.
_BATCH_TOKENS, _BATCHES = 1024, 2
CHUNK_TOKENS = _BATCH_TOKENS * _BATCHES


class ActivationStore(ABC):
    """For each chunk of text and each hook point, a tensor [spans, width]."""

    device = HOST  # where `put` is best given its states

    @abstractmethod
    def holds(self, chunk: Chunk, point: HookPoint) -> bool: ...

    @abstractmethod
    def put(self, chunk: Chunk, states: Mapping[HookPoint, Tensor]) -> None: ...

    @abstractmethod
    def get(self, chunk: Chunk, points: Sequence[HookPoint]) -> Iterator[Tensor]: ...

    def making_room(self, work: Callable[[], Result]) -> Result:
        """If a GPU runs out of memory in `work`, a store that is on it moves away, and `work` is repeated."""
        return work()


class MemoryStore(ActivationStore):
    def __init__(self, device: torch.device) -> None:
        self.device, self.states = device, dict[tuple[Chunk, HookPoint], Tensor]()

    def holds(self, chunk: Chunk, point: HookPoint) -> bool:
        return (chunk, point) in self.states

    def put(self, chunk: Chunk, states: Mapping[HookPoint, Tensor]) -> None:
        for point, own in states.items():
            # Pinned memory is scarce, and is needed for the next copy.
            self.states[chunk, point] = own.to(self.device, copy=own.is_cpu and own.is_pinned())

    def get(self, chunk: Chunk, points: Sequence[HookPoint]) -> Iterator[Tensor]:
        return (self.states[chunk, point] for point in points)


class GpuStore(ActivationStore):
    """In a GPU's memory until that runs out, and from then on in the store that `fallback` opens."""

    def __init__(self, device: torch.device, fallback: Callable[[], ActivationStore]) -> None:
        self.device, self._fallback = device, fallback
        self._on_gpu = MemoryStore(device)
        self._current: ActivationStore = self._on_gpu

    def holds(self, chunk: Chunk, point: HookPoint) -> bool:
        return self._current.holds(chunk, point)

    def put(self, chunk: Chunk, states: Mapping[HookPoint, Tensor]) -> None:
        self.making_room(lambda: self._current.put(chunk, states))

    def get(self, chunk: Chunk, points: Sequence[HookPoint]) -> Iterator[Tensor]:
        return self._current.get(chunk, points)

    def making_room(self, work: Callable[[], Result]) -> Result:
        try:
            return work()
        except torch.OutOfMemoryError:
            if self.device == HOST:
                raise
        self.device, self._current = HOST, self._fallback()
        for chunk, point in list(self._on_gpu.states):
            self._current.put(chunk, {point: self._on_gpu.states.pop((chunk, point))})
        return work()


class ScratchStore(ActivationStore):
    """One file with no name, which the system frees however the process ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._places = file, dict[tuple[Chunk, HookPoint], tuple[int, torch.Size, torch.dtype]]()

    def holds(self, chunk: Chunk, point: HookPoint) -> bool:
        return (chunk, point) in self._places

    def put(self, chunk: Chunk, states: Mapping[HookPoint, Tensor]) -> None:
        with _using_scratch():
            for point, own in states.items():
                self._places[chunk, point] = self._file.seek(0, os.SEEK_END), own.shape, own.dtype
                self._file.write(own.cpu().view(torch.uint8).numpy().data)
            self._file.flush()

    def get(self, chunk: Chunk, points: Sequence[HookPoint]) -> Iterator[Tensor]:
        for offset, shape, dtype in (self._places[chunk, point] for point in points):
            states = torch.empty(shape, dtype=dtype, device=HOST)
            with _using_scratch():
                self._file.seek(offset)
                self._file.readinto(states.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
            yield states


def scratch_folder() -> Path:
    """/tmp is often memory, which would defeat the purpose."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return Path("/var/tmp" if on_disk else tempfile.gettempdir())


@contextmanager
def scratch_store() -> Iterator[ScratchStore]:
    with _using_scratch():
        file = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
    try:
        yield ScratchStore(file)
    finally:
        with _using_scratch():
            file.close()


@contextmanager
def _using_scratch() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot keep activations in {scratch_folder()}: {error.strerror}; set TMPDIR or give cache"
        ) from error


class CacheStore(ActivationStore):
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
    def of(cls, root: Path, model: LanguageModel, longest_window: int) -> CacheStore:
        """Weights do not show a hook or a switched-off adapter, so the model must also compute what it did then."""
        states, name = long_trial_states(model, longest_window).nan_to_num(), run_digests(model)[0]
        tolerance = max(2 * torch.finfo(model.network.dtype).eps, 1e-4)
        for store in (cls(root / f"{name}.{number}") for number in count()):
            known = store.load("trial")
            if known is None and not store._files:
                store.save("trial", states)
                known = store.load("trial")
            if known is not None and are_close(states, known, tolerance):
                break
        return store

    def under(self, edit: object) -> CacheStore:
        return CacheStore(self._folder / digest(edit))

    def holds(self, chunk: Chunk, point: HookPoint) -> bool:
        return str(point) in self._contents_of(chunk)

    def put(self, chunk: Chunk, states: Mapping[HookPoint, Tensor]) -> None:
        waiting, most = iter(states.items()), max(_FILE_BYTES // max(own.nbytes for own in states.values()), 1)
        while tensors := {str(point): own for point, own in islice(waiting, most)}:
            path = self._folder / f"{chunk.name}-{digest(sorted(tensors))}{_SUFFIX}"
            write_tensors(path, _CACHE_FORMAT, _CACHE_VERSION, tensors, {})
            self._contents_of(chunk).update(dict.fromkeys(tensors, path))

    def get(self, chunk: Chunk, points: Sequence[HookPoint]) -> Iterator[Tensor]:
        for name in map(str, points):
            path = self._contents[chunk][name]
            try:
                with safe_open(path, framework="pt") as file:
                    yield file.get_tensor(name)
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} was changed or removed while in use; run again") from error

    def load(self, name: str) -> Tensor | None:
        """A small result of a forward pass."""
        with suppress(InputError, KeyError):
            return read_tensors(self._folder / f"{name}{_SUFFIX}", _CACHE_FORMAT, _CACHE_VERSION, "")[0]["value"]
        return None

    def save(self, name: str, value: Tensor) -> None:
        write_tensors(self._folder / f"{name}{_SUFFIX}", _CACHE_FORMAT, _CACHE_VERSION, {"value": value}, {})

    def _contents_of(self, chunk: Chunk) -> dict[str, Path]:
        if chunk not in self._contents:
            self._contents[chunk] = {name: path for path in self._files[chunk.name] for name in _points_in(path)}
        return self._contents[chunk]


def _points_in(path: Path) -> list[str]:
    """None, if the file is of another version, or is not the length that its header states."""
    with suppress(OSError, SafetensorError), safe_open(path, framework="pt") as file:
        if (file.metadata() or {}).items() >= {("format", _CACHE_FORMAT), ("format_version", _CACHE_VERSION)}:
            return list(file.keys())
    return []


@dataclass(frozen=True, eq=False)
class Chunk:
    """A point's activations for it are [spans, width]: the mean of each span, in the order of the windows."""

    windows: list[Window]
    rows: Tensor  # of each span, in the whole text
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def name(self) -> str:
        """Stands for all that the text, the tokenizer and the pooling do to its activations."""
        return digest([(own.token_ids, [(span.start, span.stop) for span in own.spans]) for own in self.windows])


def cut_into_chunks(windows: list[Window], training_rows: int) -> Iterator[Chunk]:
    """The training text gets chunks of its own, so that the test text cannot touch even its rounding."""
    for _, part in groupby(windows, lambda window: window.rows[0] < training_rows):
        own = sorted(part, key=lambda window: window.token_ids)  # those that start alike share their work
        batches = like_lengths([window.token_ids for window in own], _BATCH_TOKENS)
        while chosen := [own[index] for batch in islice(batches, _BATCHES) for index in batch]:
            yield Chunk(chosen, *spans_of(chosen))


def windows_by_span(chunks: Sequence[Chunk]) -> list[Window]:
    """Those of the chunks in turn, with a row for each span."""
    numbers = count()
    return [own._replace(rows=list(islice(numbers, len(own.spans)))) for chunk in chunks for own in chunk.windows]
