"""A text's activations: extracted into a store, then served a group of sites at a time, so that each is fetched once.

Each rank reads some of the chunks, and keeps some of the sites of all of them.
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

from lingprobe.activations.budget import Budget, Needs, Overhead, gigabytes, sites_together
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
from lingprobe.models.capture import Pooling, Site, bytes_per_token, capture_into, tokens_per_batch
from lingprobe.models.identity import digest, run_digests
from lingprobe.models.loading import LanguageModel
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

    def __init__(self, model: LanguageModel, text: EncodedText, training_rows: int, resources: Resources) -> None:
        self.world, self.chunks = resources.world, list(cut_into_chunks(text.windows, training_rows))
        self._model, self._memory, self._root = model, resources.memory, resources.cache
        self.device, self.overhead = fitting_device(model.network.device), Overhead()
        self._rows, self._windows = len(text.sources), text.windows
        self._longest = max(len(window.token_ids) for window in text.windows)
        widest = max(self._row_bytes([Site(1, of_heads)]) for of_heads in (False, True))
        self.together = sites_together(self._rows, widest, self.device)
        self._pooling = Pooling(text.windows)
        if self.world.size > 1:
            facts = {"text": digest(text.windows, training_rows), "device": model.network.device.type}
            self.world.require_same(**facts, model=run_digests(model)[0])
        self._budget = Budget.of(resources.memory, self.device, self.world)
        self._cache = None if self._root is None else CacheStore.of(self._root, model, self._longest)

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def own(self, sites: Sequence[Site]) -> list[Site]:
        """Those that this rank keeps and fits."""
        return [site for group in self.world.share(list(_in_groups(sites, self.together))) for site in group]

    def require_room(self, sites: Sequence[Site], later: Mapping[str, Sequence[Site]]) -> None:
        """For the intact model's extraction, and for those that will follow it, which are named by what they do."""
        if (cache := self._cache) is None:  # each extraction then frees its room for the next
            self._require_room(None, sites)
            return
        # What an earlier run made room for may be there already. Each extraction checks again as it starts.
        texts = [chunk.name for chunk in self.chunks]
        notes = {digest("room", name, self.own(own), texts): self._needs(own).kept for name, own in later.items()}
        new = {name: size for name, size in notes.items() if cache.load(name) is None}
        self._require_room(cache, sites, sum(new.values()))
        for name, size in new.items():
            cache.save(name, torch.tensor(size, device=HOST))

    @contextmanager
    def open_store(self, model: LanguageModel, sites: Sequence[Site], edit: object) -> Iterator[ActivationStore]:
        """`edit` tells apart whatever is done to the model as it reads, and is None for nothing."""
        self.trim_heap()
        # An untrained model, or another program, may have taken memory since the last extraction.
        self._budget, needs = Budget.of(self._memory, self.device, self.world), self._needs(sites)
        if self._root is not None and self._cache is not None:
            intact = self._cache if model is self._model else CacheStore.of(self._root, model, self._longest)
            store = intact if edit is None else intact.under(edit)
            self._require_room(store, sites)
            yield store
            return
        self._require_room(None, sites)
        with ExitStack() as files:

            def off_gpu(in_memory: bool) -> ActivationStore:
                return MemoryStore(HOST) if in_memory else files.enter_context(scratch_store())

            if (place := self._budget.place_for(needs)) in (None, HOST):
                yield off_gpu(place == HOST)
            else:
                yield GpuStore(self.device, partial(off_gpu, self._budget.fits_on_host(needs)))

    def read(
        self, model: LanguageModel, store: ActivationStore, sites: Sequence[Site], advance: Callable[[int], None]
    ) -> None:
        """Put what the store lacks of this rank's sites into it."""
        needs, place = self._needs(sites), self._place(sites)
        token_bytes = bytes_per_token(model.network, model.spec, self._windows)
        tokens = tokens_per_batch(model.network.device, token_bytes, self._budget.spare(needs, place) // 2)
        chunks = tokens // CHUNK_TOKENS
        if place != self.device or self.device == HOST or self.world.size > 1:
            chunks = min(chunks, self._budget.download_bytes(needs, place) // needs.chunk)
        limits = BatchLimits(self.device, max(min(self.world.gather(chunks)), 1), tokens)

        def advance_and_trim(spans: int) -> None:
            advance(spans)
            self.trim_heap()

        extract(model, self.chunks, self.own(sites), store, self.world, limits, advance_and_trim)

    def serve(self, store: ActivationStore, sites: Sequence[Site], use: Callable[[list[Site], Tensor], None]) -> None:
        """Hand `use` this rank's sites, a few of one kind at a time, as [rows, sites, width].

        If a GPU runs out of memory in `use`, the same sites come again: fewer at a time, and at last on the host.
        """
        dtype, needs, own = self._model.network.dtype, self._needs(sites), self.own(sites)
        at_once = self._budget.sites_at_once(needs, self._place(sites))
        most = min(at_once, sum(not site.of_heads for site in sites), len(own))
        # A CPU would spend time on touching a new one for each group.
        buffer = allocate((most * needs.site // dtype.itemsize,), dtype, HOST) if self.device == HOST else None

        def fetch_and_use(group: list[Site], device: torch.device) -> None:
            shape = torch.Size((self._rows, len(group), group[0].width(self._model.spec)))
            values = allocate(shape, dtype, device) if buffer is None else buffer[: shape.numel()].view(shape)
            self._fill(values, store, group)
            use(group, values)

        def attempt(kind: list[Site], part: slice, device: torch.device) -> None:
            store.making_room(partial(fetch_and_use, kind[part], device))

        for kind in _in_groups(own, len(own)):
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
        return min(self.world.gather(budget.spare(self._needs([Site(0)]), None)))

    def trim_heap(self) -> None:
        self._budget.trim_heap()

    def _place(self, sites: Sequence[Site]) -> torch.device | None:
        return self._budget.place_for(self._needs(sites)) if self._cache is None else None

    def _fill(self, values: Tensor, store: ActivationStore, sites: list[Site]) -> None:
        """A GPU gets several chunks of a site at a time, so that there are few copies and launches."""
        self._pooling.clear(values)
        step = 1 if values.is_cpu else max(_NUMBERS_PER_UPLOAD // (CHUNK_TOKENS * values.shape[2]), 1)
        for chunks in (self.chunks[first : first + step] for first in range(0, len(self.chunks), step)):
            rows = upload([chunk.rows for chunk in chunks], values.device)
            lengths = upload([chunk.lengths for chunk in chunks], values.device)
            for of_site, *parts in zip(values.unbind(1), *(store.get(chunk, sites) for chunk in chunks), strict=True):
                self._pooling.place(of_site, rows, lengths, upload(parts, values.device))

    def _row_bytes(self, sites: Sequence[Site]) -> int:
        return sum(site.width(self._model.spec) for site in sites) * self._model.network.dtype.itemsize

    def _needs(self, sites: Sequence[Site]) -> Needs:
        return Needs(
            kept=sum(map(len, self.chunks)) * self._row_bytes(self.own(sites)),
            site=self._rows * max(self._row_bytes([site]) for site in sites),
            together=self.together,
            chunk=max(map(len, self.chunks)) * self._row_bytes(sites) * min(self.world.size, 2),
            overhead=self.overhead,
        )

    def _require_room(self, cache: CacheStore | None, sites: Sequence[Site], later: int = 0) -> None:
        self._budget.require_room(needs := self._needs(sites))
        if cache is None:
            lacking = 0 if self._budget.place_for(needs) else needs.kept
        else:
            own = self.own(sites)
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


def _in_groups(sites: Sequence[Site], most: int) -> Iterator[list[Site]]:
    """Layers and heads never share one."""
    for _, kind in groupby(sites, lambda site: site.of_heads):
        while group := list(islice(kind, most)):
            yield group


class BatchLimits(NamedTuple):
    """How much is read at once. Only `tokens` may differ among the ranks."""

    device: torch.device  # where the activations are collected
    chunks: int  # that a rank reads in one step
    tokens: int  # in a batch


class _Request(NamedTuple):
    chunk: Chunk
    lacking: list[list[Site]]  # by each rank


def extract(
    model: LanguageModel,
    chunks: Sequence[Chunk],
    own_sites: Sequence[Site],
    store: ActivationStore,
    world: ProcessGroup,
    limits: BatchLimits,
    advance: Callable[[int], None],
) -> None:
    """Only what some rank's store lacks is computed. `advance` is told how many more spans are done."""
    lacking = world.gather([[site for site in own_sites if not store.holds(chunk, site)] for chunk in chunks])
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
    """Each rank reads a stretch of the chunks, and sends every rank the sites that it lacks for any of them."""

    model: LanguageModel
    requests: list[_Request]
    world: ProcessGroup

    def read(self, store: ActivationStore, device: torch.device, tokens: int) -> Tensor:
        """What this rank receives, flat: by sender, then by site, then by chunk."""
        network, world = self.model.network, self.world
        own, wanted = self._stretch(world.rank), [self._sites(rank) for rank in range(world.size)]
        sent = [sum(self._sizes(own, sites)) for sites in wanted]
        received = [sum(self._sizes(self._stretch(rank), wanted[world.rank])) for rank in range(world.size)]

        def computed() -> tuple[Tensor, Tensor]:
            outgoing = allocate((sum(sent),), network.dtype, device)
            incoming = outgoing.new_empty(sum(received)) if world.size > 1 else outgoing
            if own:
                by_site = dict(self._by_site(outgoing, own, [site for sites in wanted for site in sites]))
                capture_into(network, self.model.spec, windows_by_span(own), by_site, tokens)
            return outgoing, incoming

        outgoing, incoming = world.unless_any_runs_out(partial(store.making_room, computed))
        if world.size > 1:
            world.exchange(outgoing, sent, incoming, received)
        return incoming

    def write(self, flat: Tensor, store: ActivationStore) -> None:
        sites, stretches = self._sites(self.world.rank), list(map(self._stretch, range(self.world.size)))
        parts = flat.split([sum(self._sizes(chunks, sites)) for chunks in stretches])
        for chunks, part in ((chunks, part) for chunks, part in zip(stretches, parts, strict=True) if chunks):
            pieces = {site: own.split(list(map(len, chunks))) for site, own in self._by_site(part, chunks, sites)}
            for place, chunk in enumerate(chunks):
                if states := {site: own[place] for site, own in pieces.items() if not store.holds(chunk, site)}:
                    store.put(chunk, states)

    def _stretch(self, rank: int) -> list[Chunk]:
        size = -(-len(self.requests) // self.world.size)
        return [request.chunk for request in self.requests[rank * size : (rank + 1) * size]]

    def _sites(self, rank: int) -> list[Site]:
        return list(dict.fromkeys(site for request in self.requests for site in request.lacking[rank]))

    def _sizes(self, chunks: list[Chunk], sites: list[Site]) -> list[int]:
        return [sum(map(len, chunks)) * site.width(self.model.spec) for site in sites]

    def _by_site(self, flat: Tensor, chunks: list[Chunk], sites: list[Site]) -> Iterator[tuple[Site, Tensor]]:
        for site, part in zip(sites, flat.split(self._sizes(chunks, sites)), strict=True):
            yield site, part.view(-1, site.width(self.model.spec))
