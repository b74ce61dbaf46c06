"""A text's activations, served a group of sites at a time, so that each is fetched once."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.activations.budget import Budget, Needs, gigabytes, sites_together
from lingprobe.activations.cache import CacheShelf
from lingprobe.activations.chunks import cut_into_chunks
from lingprobe.activations.shelves import MemoryShelf, Shelf, scratch_folder, scratch_shelf
from lingprobe.errors import InputError
from lingprobe.files import nearest_existing
from lingprobe.models.capture import Site
from lingprobe.models.encoding import EncodedText
from lingprobe.models.identity import digest, model_digest
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.pooling import Pooling
from lingprobe.team import Team
from lingprobe_kernels.memory import allocate

# A solver's matrices, of a layer's width squared, come to this many bytes an entry.
_SOLVER_MATRIX_BYTES = 64


class Resources(NamedTuple):
    memory: int | None
    cache: Path | None
    team: Team


class Archive:
    def __init__(self, model: LanguageModel, text: EncodedText, training_rows: int, resources: Resources) -> None:
        self.team, self.chunks = resources.team, list(cut_into_chunks(text.windows, training_rows))
        self._model, self._memory, self._root = model, resources.memory, resources.cache
        self._rows, self._training_rows = len(text.sources), training_rows
        self._longest = max(len(window.token_ids) for window in text.windows)
        widest = max(self._row_bytes([Site(1, of_heads)]) for of_heads in (False, True))
        self._together = sites_together(self._rows * widest, model.network.device)
        self._pooling = Pooling(text.windows, model.network.device)
        if self.team.size > 1:
            facts = {"text": digest(text.windows, training_rows), "device": model.network.device.type}
            self.team.require_same(**facts, model=model_digest(model.network))
        self._budget = Budget.of(resources.memory, model.network.device, self.team)
        self._cache = None if self._root is None else CacheShelf.of(self._root, model, self._longest)

    @property
    def is_cached(self) -> bool:
        return self._cache is not None

    def own(self, sites: Sequence[Site]) -> list[Site]:
        """Those that this rank keeps and fits."""
        return [site for group in self.team.share(list(_in_groups(sites, self._together))) for site in group]

    def require_room(self, sites: Sequence[Site], later: Mapping[str, Sequence[Site]]) -> None:
        """For the intact model's reading, and for those that will follow it, which are named by what they do."""
        if (cache := self._cache) is None:  # each reading then frees its room for the next
            self._require_room(None, sites)
            return
        # What an earlier run made room for may be there already. Each reading checks again as it starts.
        texts = [chunk.name for chunk in self.chunks]
        notes = {digest("room", name, self.own(own), texts): self._needs(own).kept for name, own in later.items()}
        new = {name: size for name, size in notes.items() if cache.recall(name) is None}
        self._require_room(cache, sites, sum(new.values()))
        for name, size in new.items():
            cache.remember(name, torch.tensor(size))

    def shelf(self, model: LanguageModel, sites: Sequence[Site], edit: object) -> AbstractContextManager[Shelf]:
        """`edit` tells apart whatever is done to the model as it reads, and is None for nothing."""
        # An untrained model, or another program, may have taken memory since the last reading.
        self._budget = Budget.of(self._memory, model.network.device, self.team)
        if self._root is None or self._cache is None:
            self._require_room(None, sites)
            place = self._budget.place_for(self._needs(sites))
            return scratch_shelf() if place is None else nullcontext(MemoryShelf(place))
        intact = self._cache if model is self._model else CacheShelf.of(self._root, model, self._longest)
        shelf = intact if edit is None else intact.under(edit)
        self._require_room(shelf, sites)
        return nullcontext(shelf)

    def groups(self, shelf: Shelf, sites: Sequence[Site]) -> Iterator[tuple[list[Site], Tensor]]:
        """This rank's sites, a few of one kind at a time, as [rows, sites, width]. Each overwrites the last."""
        network, needs, own = self._model.network, self._needs(sites), self.own(sites)
        place = self._budget.place_for(needs) if self._cache is None else None
        most = min(self._budget.sites_at_once(needs, place), sum(not site.of_heads for site in sites), len(own))
        buffer = allocate((most * needs.site // network.dtype.itemsize,), network.dtype, network.device)
        for group in _in_groups(own, most):
            width = group[0].width(self._model.anatomy)
            values = buffer[: self._rows * len(group) * width].view(self._rows, len(group), width)
            self._fill(values, shelf, group)
            yield group, values

    def summed(self, key: object, own_part: Callable[[], Tensor]) -> Tensor:
        """A small result of the intact model, which the ranks each give a part of. A cache keeps it under `key`."""
        name = digest(key) if self.is_cached else ""  # a key may hold the whole text
        for known in self.team.gather(None if self._cache is None else self._cache.recall(name)):
            if known is not None:
                return known
        first, *others = self.team.gather(own_part())
        total = sum(others, first)
        if self._cache is not None:
            self._cache.remember(name, total)
        return total

    def fitting_at_once(self, bytes_each: int) -> int:
        """How many things of this size fit in every rank's budget, while no reading is held."""
        return max(min(self.team.gather(self._budget.on_device)) // (2 * bytes_each), 1)

    def _fill(self, values: Tensor, shelf: Shelf, sites: list[Site]) -> None:
        self._pooling.clear(values)
        for chunk in self.chunks:
            rows, lengths = chunk.rows.to(values.device), chunk.lengths.to(values.device)
            for store, means in zip(values.unbind(1), shelf.get(chunk, sites), strict=True):
                self._pooling.place(store, rows, lengths, means)

    def _row_bytes(self, sites: Sequence[Site]) -> int:
        return sum(site.width(self._model.anatomy) for site in sites) * self._model.network.dtype.itemsize

    def _needs(self, sites: Sequence[Site]) -> Needs:
        network, width = self._model.network, self._model.anatomy.width
        standardised = self._training_rows * width * max(network.dtype.itemsize, 4)
        return Needs(
            kept=sum(map(len, self.chunks)) * self._row_bytes(self.own(sites)),
            site=self._rows * max(self._row_bytes([site]) for site in sites),
            together=self._together,
            solver=max(standardised, _SOLVER_MATRIX_BYTES * width**2),
            chunk=max(map(len, self.chunks)) * self._row_bytes(sites) * min(self.team.size, 2),
        )

    def _require_room(self, cache: CacheShelf | None, sites: Sequence[Site], later: int = 0) -> None:
        self._budget.require_room(needs := self._needs(sites))
        if cache is None:
            lacking = 0 if self._budget.place_for(needs) else needs.kept
        else:
            own = self.own(sites)
            lacking = sum(len(c) * self._row_bytes([s for s in own if not cache.holds(c, s)]) for c in self.chunks)
        folder = self._root or scratch_folder()
        disk = nearest_existing(folder)
        needed, free = self.team.sum_on_host(lacking + later, disk.stat().st_dev), shutil.disk_usage(disk).free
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
