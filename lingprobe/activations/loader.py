"""A text's activations: extracted into a store, then served a few hook points at a time, so each is fetched once.

Each rank reads some of the chunks, and keeps some of the points of all of them.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.activations.budget import Budget, Needs, Overhead, gigabytes, points_together
from lingprobe.activations.store import (
    CHUNK_TOKENS,
    ActivationStore,
    CacheStore,
    Chunk,
    GpuStore,
    MemoryStore,
    cut_into_chunks,
    scratch_folder,
    scratch_store,
    windows_by_span,
)
from lingprobe.models.capture import HookPoint, Pooling, bytes_per_token, capture_into, tokens_per_batch
from lingprobe.models.identity import digest, run_digests
from lingprobe.models.loading import LanguageModel
from lingprobe.models.sites import HEADS, RESIDUAL, SITES
from lingprobe.models.tokenization import EncodedText
from lingprobe.utils.devices import Download, in_parts_or_on_host, upload
from lingprobe.utils.distributed import ProcessGroup
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import nearest_existing
from lingprobe_kernels import HOST, allocate, fitting_device

_NUMBERS_PER_UPLOAD = 2**24


class Resources(NamedTuple):
    memory: int | None
    cache: Path | None
    world: ProcessGroup


class ActivationLoader:
    """Decides where a text's activations are kept, fills that store with `read`, and hands them out with `serve`."""

    def __init__(
        self, model: LanguageModel, text: EncodedText, training_rows: int, resources: Resources, site: str = RESIDUAL
    ) -> None:
        self.world, self.chunks = resources.world, list(cut_into_chunks(text.windows, training_rows))
        self._model, self._memory, self._root = model, resources.memory, resources.cache
        self.device, self.overhead = fitting_device(model.network.device), Overhead()
        self._rows, self._windows = len(text.sources), text.windows
        self._longest = max(len(window.token_ids) for window in text.windows)
        widest = max(SITES[own].width(model.spec) for own in (site, HEADS)) * model.network.dtype.itemsize
        self.together = points_together(self._rows, widest, self.device)
        self._pooling = Pooling(text.windows)
        if self.world.size > 1:
            facts = {"text": digest(text.windows, training_rows), "device": model.network.device.type}
            self.world.require_same(**facts, model=run_digests(model)[0])
        self._budget = Budget.of(resources.memory, self.device, self.world)
        self._cache = None if self._root is None else CacheStore.of(self._root, model, self._longest)

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def own(self, points: Sequence[HookPoint]) -> list[HookPoint]:
        """Those that this rank keeps and fits."""
        return [point for group in self.world.share(list(self._in_groups(points, self.together))) for point in group]

    def require_room(self, points: Sequence[HookPoint], later: Mapping[str, Sequence[HookPoint]]) -> None:
        """For the intact model's extraction, and for those that will follow it, which are named by what they do."""
        if (cache := self._cache) is None:  # each extraction then frees its room for the next
            self._require_room(None, points)
            return
        # What an earlier run made room for may be there already. Each extraction checks again as it starts.
        texts = [chunk.name for chunk in self.chunks]
        notes = {digest("room", name, self.own(own), texts): self._needs(own).kept for name, own in later.items()}
        new = {name: size for name, size in notes.items() if cache.load(name) is None}
        self._require_room(cache, points, sum(new.values()))
        for name, size in new.items():
            cache.save(name, torch.tensor(size, device=HOST))

    @contextmanager
    def open_store(self, model: LanguageModel, points: Sequence[HookPoint], edit: object) -> Iterator[ActivationStore]:
        """`edit` tells apart whatever is done to the model as it reads, and is None for nothing."""
        self.trim_heap()
        # An untrained model, or another program, may have taken memory since the last extraction.
        self._budget, needs = Budget.of(self._memory, self.device, self.world), self._needs(points)
        if self._root is not None and self._cache is not None:
            intact = self._cache if model is self._model else CacheStore.of(self._root, model, self._longest)
            store = intact if edit is None else intact.under(edit)
            self._require_room(store, points)
            yield store
            return
        self._require_room(None, points)
        with ExitStack() as files:

            def off_gpu(in_memory: bool) -> ActivationStore:
                return MemoryStore(HOST) if in_memory else files.enter_context(scratch_store())

            if (place := self._budget.place_for(needs)) in (None, HOST):
                yield off_gpu(place == HOST)
            else:
                yield GpuStore(self.device, partial(off_gpu, self._budget.fits_on_host(needs)))

    def read(
        self, model: LanguageModel, store: ActivationStore, points: Sequence[HookPoint], advance: Callable[[int], None]
    ) -> None:
        """Put what the store lacks of this rank's points into it."""
        needs, place = self._needs(points), self._place(points)
        token_bytes = bytes_per_token(model.network, model.spec, self._windows)
        tokens = tokens_per_batch(model.network.device, token_bytes, self._budget.spare(needs, place) // 2)
        chunks = tokens // CHUNK_TOKENS
        if place != self.device or self.device == HOST or self.world.size > 1:
            chunks = min(chunks, self._budget.download_bytes(needs, place) // needs.chunk)
        limits = BatchLimits(self.device, max(min(self.world.gather(chunks)), 1), tokens)

        def advance_and_trim(spans: int) -> None:
            advance(spans)
            self.trim_heap()

        extract(model, self.chunks, self.own(points), store, self.world, limits, advance_and_trim)

    def serve(
        self, store: ActivationStore, points: Sequence[HookPoint], use: Callable[[list[HookPoint], Tensor], None]
    ) -> None:
        """Hand `use` this rank's points, a few of one site and shape at a time, as [rows, points, width].

        If a GPU runs out of memory in `use`, the same points come again: fewer at a time, and at last on the host.
        """
        dtype, needs, own = self._model.network.dtype, self._needs(points), self.own(points)
        at_once = self._budget.points_at_once(needs, self._place(points))
        most = min(at_once, sum(not point.of_heads for point in points), len(own))
        # A CPU would spend time on touching a new one for each group.
        buffer = allocate((most * needs.point // dtype.itemsize,), dtype, HOST) if self.device == HOST else None

        def fetch_and_use(group: list[HookPoint], device: torch.device) -> None:
            shape = torch.Size((self._rows, len(group), group[0].width(self._model.spec)))
            values = allocate(shape, dtype, device) if buffer is None else buffer[: shape.numel()].view(shape)
            self._fill(values, store, group)
            use(group, values)

        def attempt(kind: list[HookPoint], part: slice, device: torch.device) -> None:
            store.making_room(partial(fetch_and_use, kind[part], device))

        for kind in self._in_groups(own, len(own)):
            list(in_parts_or_on_host(len(kind), most, self.device, partial(attempt, kind)))

    def summed(self, key: object, own_part: Callable[[], Tensor]) -> Tensor:
        """A small result of the intact model, which the ranks each give a part of. A cache keeps it under `key`."""
        name = digest(key) if self.is_cached else ""  # a key may hold the whole text
        for known in self.world.gather(None if self._cache is None else self._cache.load(name)):
            if known is not None:
                return known
        first, *others = self.world.gather(own_part())
        total = sum(others, first)
        if self._cache is not None:
            self._cache.save(name, total)
        return total

    def room(self) -> int:
        """The bytes that every rank's budget has on its device, while no store is open."""
        self.trim_heap()
        budget = Budget.of(self._memory, self.device, self.world)
        return min(self.world.gather(budget.spare(self._needs([HookPoint(0)]), None)))

    def trim_heap(self) -> None:
        self._budget.trim_heap()

    def _in_groups(self, points: Sequence[HookPoint], most: int) -> Iterator[list[HookPoint]]:
        """Different sites never share one, nor do heads of different shapes."""
        shapes = self._model.spec.head_shapes
        for _, kind in groupby(points, lambda point: shapes[point.layer] if point.of_heads else point.site):
            while group := list(islice(kind, most)):
                yield group

    def _place(self, points: Sequence[HookPoint]) -> torch.device | None:
        return self._budget.place_for(self._needs(points)) if self._cache is None else None

    def _fill(self, values: Tensor, store: ActivationStore, points: list[HookPoint]) -> None:
        """A GPU gets several chunks of a point at a time, so that there are few copies and launches."""
        self._pooling.clear(values)
        step = 1 if values.is_cpu else max(_NUMBERS_PER_UPLOAD // (CHUNK_TOKENS * values.shape[2]), 1)
        for chunks in (self.chunks[first : first + step] for first in range(0, len(self.chunks), step)):
            rows = upload([chunk.rows for chunk in chunks], values.device)
            lengths = upload([chunk.lengths for chunk in chunks], values.device)
            for of_point, *parts in zip(values.unbind(1), *(store.get(chunk, points) for chunk in chunks), strict=True):
                self._pooling.place(of_point, rows, lengths, upload(parts, values.device))

    def _row_bytes(self, points: Sequence[HookPoint]) -> int:
        return sum(point.width(self._model.spec) for point in points) * self._model.network.dtype.itemsize

    def _needs(self, points: Sequence[HookPoint]) -> Needs:
        return Needs(
            kept=sum(map(len, self.chunks)) * self._row_bytes(self.own(points)),
            point=self._rows * max(self._row_bytes([point]) for point in points),
            together=self.together,
            chunk=max(map(len, self.chunks)) * self._row_bytes(points) * min(self.world.size, 2),
            overhead=self.overhead,
        )

    def _require_room(self, cache: CacheStore | None, points: Sequence[HookPoint], later: int = 0) -> None:
        self._budget.require_room(needs := self._needs(points))
        if cache is None:
            lacking = 0 if self._budget.place_for(needs) else needs.kept
        else:
            own = self.own(points)
            lacking = sum(len(c) * self._row_bytes([s for s in own if not cache.holds(c, s)]) for c in self.chunks)
        folder = self._root or scratch_folder()
        disk = nearest_existing(folder)
        needed, free = self.world.sum_on_host(lacking + later, disk.stat().st_dev), shutil.disk_usage(disk).free
        if needed <= free:
            return
        self._budget = self._budget.stretched()
        if cache is not None or self._budget.place_for(needs) is None:
            raise InputError(
                f"the activations need {gigabytes(needed)} of disk, but {folder} has {gigabytes(free)} free; "
                "give cache a folder on a larger disk, allow more memory, "
                "or use fewer layers, no heads, a 16-bit dtype or less text"
            )


class BatchLimits(NamedTuple):
    """How much is read at once. Only `tokens` may differ among the ranks."""

    device: torch.device  # where the activations are collected
    chunks: int  # that a rank reads in one step
    tokens: int  # in a batch


class _Request(NamedTuple):
    chunk: Chunk
    lacking: list[list[HookPoint]]  # by each rank


def extract(
    model: LanguageModel,
    chunks: Sequence[Chunk],
    own_points: Sequence[HookPoint],
    store: ActivationStore,
    world: ProcessGroup,
    limits: BatchLimits,
    advance: Callable[[int], None],
) -> None:
    """Only what some rank's store lacks is computed. `advance` is told how many more spans are done."""
    lacking = world.gather([[point for point in own_points if not store.holds(chunk, point)] for chunk in chunks])
    requests = [_Request(chunk, by_rank) for chunk, *by_rank in zip(chunks, *lacking, strict=True) if any(by_rank)]
    advance(sum(map(len, chunks)) - sum(len(request.chunk) for request in requests))
    in_transit: list[Callable[[], None]] = []

    def run_step(part: slice, device: torch.device) -> int:
        step = _Step(model, requests[part], world)
        flat = step.read(store, device, limits.tokens)
        # The last step's activations are stored while the GPU is still busy with this one's.
        while in_transit:
            in_transit.pop()()
        if flat.is_cuda and store.device == HOST:
            download = Download(flat)
            in_transit.append(lambda: step.write(download.result(), store))
        else:
            step.write(flat, store)
        return sum(len(request.chunk) for request in requests[part])

    for spans in in_parts_or_on_host(len(requests), limits.chunks * world.size, limits.device, run_step):
        advance(spans)
    for finish in in_transit:
        finish()


@dataclass(frozen=True)
class _Step:
    """Each rank reads a stretch of the chunks, and sends every rank the points that it lacks for any of them."""

    model: LanguageModel
    requests: list[_Request]
    world: ProcessGroup

    def read(self, store: ActivationStore, device: torch.device, tokens: int) -> Tensor:
        """What this rank receives, flat: by sender, then by point, then by chunk."""
        network, world = self.model.network, self.world
        own, wanted = self._stretch(world.rank), [self._points(rank) for rank in range(world.size)]
        sent = [sum(self._sizes(own, points)) for points in wanted]
        received = [sum(self._sizes(self._stretch(rank), wanted[world.rank])) for rank in range(world.size)]

        def computed() -> tuple[Tensor, Tensor]:
            outgoing = allocate((sum(sent),), network.dtype, device)
            incoming = outgoing.new_empty(sum(received)) if world.size > 1 else outgoing
            if own:
                by_point = dict(self._by_point(outgoing, own, [point for points in wanted for point in points]))
                capture_into(network, self.model.spec, windows_by_span(own), by_point, tokens)
            return outgoing, incoming

        outgoing, incoming = world.unless_any_runs_out(partial(store.making_room, computed))
        if world.size > 1:
            world.exchange(outgoing, sent, incoming, received)
        return incoming

    def write(self, flat: Tensor, store: ActivationStore) -> None:
        points, stretches = self._points(self.world.rank), list(map(self._stretch, range(self.world.size)))
        parts = flat.split([sum(self._sizes(chunks, points)) for chunks in stretches])
        for chunks, part in ((chunks, part) for chunks, part in zip(stretches, parts, strict=True) if chunks):
            pieces = {point: own.split(list(map(len, chunks))) for point, own in self._by_point(part, chunks, points)}
            for place, chunk in enumerate(chunks):
                if states := {point: own[place] for point, own in pieces.items() if not store.holds(chunk, point)}:
                    store.put(chunk, states)

    def _stretch(self, rank: int) -> list[Chunk]:
        size = -(-len(self.requests) // self.world.size)
        return [request.chunk for request in self.requests[rank * size : (rank + 1) * size]]

    def _points(self, rank: int) -> list[HookPoint]:
        return list(dict.fromkeys(point for request in self.requests for point in request.lacking[rank]))

    def _sizes(self, chunks: list[Chunk], points: list[HookPoint]) -> list[int]:
        return [sum(map(len, chunks)) * point.width(self.model.spec) for point in points]

    def _by_point(
        self, flat: Tensor, chunks: list[Chunk], points: list[HookPoint]
    ) -> Iterator[tuple[HookPoint, Tensor]]:
        for point, part in zip(points, flat.split(self._sizes(chunks, points)), strict=True):
            yield point, part.view(-1, point.width(self.model.spec))
