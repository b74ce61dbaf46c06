"""Filling a shelf. Each rank reads some of the chunks, and keeps some of the sites of all of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.activations.chunks import Chunk, windows_by_span
from lingprobe.activations.shelves import Shelf
from lingprobe.models.capture import Site, capture_into
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.transfers import Download, in_parts_or_on_host
from lingprobe.team import Team
from lingprobe_kernels import HOST, allocate


class Pace(NamedTuple):
    """How much is read at once. Only `tokens` may differ among the ranks."""

    device: torch.device  # where the activations are collected
    chunks: int  # that a rank reads in one turn
    tokens: int  # in a batch


class _Order(NamedTuple):
    chunk: Chunk
    lacking: list[list[Site]]  # by each rank


def extract(
    model: LanguageModel,
    chunks: Sequence[Chunk],
    own_sites: Sequence[Site],
    shelf: Shelf,
    team: Team,
    pace: Pace,
    advance: Callable[[int], None],
) -> None:
    """Only what some rank's shelf lacks is computed. `advance` is told how many more spans are done."""
    lacking = team.gather([[site for site in own_sites if not shelf.holds(chunk, site)] for chunk in chunks])
    orders = [_Order(chunk, by_rank) for chunk, *by_rank in zip(chunks, *lacking, strict=True) if any(by_rank)]
    advance(sum(map(len, chunks)) - sum(len(order.chunk) for order in orders))
    in_transit: list[Callable[[], None]] = []

    def take_a_turn(part: slice, device: torch.device) -> int:
        turn = _Turn(model, orders[part], team)
        flat = turn.read(shelf, device, pace.tokens)
        # The last turn's activations are stored while the GPU is still busy with this one's.
        while in_transit:
            in_transit.pop()()
        if flat.is_cuda and shelf.device == HOST:
            download = Download(flat)
            in_transit.append(lambda: turn.store(download.result(), shelf))
        else:
            turn.store(flat, shelf)
        return sum(len(order.chunk) for order in orders[part])

    for spans in in_parts_or_on_host(len(orders), pace.chunks * team.size, pace.device, take_a_turn):
        advance(spans)
    for store in in_transit:
        store()


@dataclass(frozen=True)
class _Turn:
    """Each rank reads a stretch of the chunks, and sends every rank the sites that it lacks for any of them."""

    model: LanguageModel
    orders: list[_Order]
    team: Team

    def read(self, shelf: Shelf, device: torch.device, tokens: int) -> Tensor:
        """What this rank receives, flat: by sender, then by site, then by chunk."""
        network, team = self.model.network, self.team
        own, wanted = self._stretch(team.rank), [self._sites(rank) for rank in range(team.size)]
        sent = [sum(self._sizes(own, sites)) for sites in wanted]
        received = [sum(self._sizes(self._stretch(rank), wanted[team.rank])) for rank in range(team.size)]

        def computed() -> tuple[Tensor, Tensor]:
            outgoing = allocate((sum(sent),), network.dtype, device)
            incoming = outgoing.new_empty(sum(received)) if team.size > 1 else outgoing
            if own:
                stores = dict(self._by_site(outgoing, own, [site for sites in wanted for site in sites]))
                capture_into(network, self.model.anatomy, windows_by_span(own), stores, tokens)
            return outgoing, incoming

        outgoing, incoming = team.unless_any_runs_out(partial(shelf.making_room, computed))
        if team.size > 1:
            team.exchange(outgoing, sent, incoming, received)
        return incoming

    def store(self, flat: Tensor, shelf: Shelf) -> None:
        sites, stretches = self._sites(self.team.rank), list(map(self._stretch, range(self.team.size)))
        parts = flat.split([sum(self._sizes(chunks, sites)) for chunks in stretches])
        for chunks, part in ((chunks, part) for chunks, part in zip(stretches, parts, strict=True) if chunks):
            pieces = {site: own.split(list(map(len, chunks))) for site, own in self._by_site(part, chunks, sites)}
            for place, chunk in enumerate(chunks):
                if states := {site: own[place] for site, own in pieces.items() if not shelf.holds(chunk, site)}:
                    shelf.put(chunk, states)

    def _stretch(self, rank: int) -> list[Chunk]:
        size = -(-len(self.orders) // self.team.size)
        return [order.chunk for order in self.orders[rank * size : (rank + 1) * size]]

    def _sites(self, rank: int) -> list[Site]:
        return list(dict.fromkeys(site for order in self.orders for site in order.lacking[rank]))

    def _sizes(self, chunks: list[Chunk], sites: list[Site]) -> list[int]:
        return [sum(map(len, chunks)) * site.width(self.model.anatomy) for site in sites]

    def _by_site(self, flat: Tensor, chunks: list[Chunk], sites: list[Site]) -> Iterator[tuple[Site, Tensor]]:
        for site, part in zip(sites, flat.split(self._sizes(chunks, sites)), strict=True):
            yield site, part.view(-1, site.width(self.model.anatomy))
