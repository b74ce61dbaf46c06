"""Filling a shelf. Each rank reads some of the chunks, and keeps some of the sites of all of them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lingprobe.activations.chunks import Chunk
from lingprobe.activations.shelves import Shelf
from lingprobe.models.capture import Site, capture_into
from lingprobe.models.language_model import LanguageModel
from lingprobe.team import Team
from lingprobe_kernels.memory import allocate


def extract(
    model: LanguageModel,
    chunks: Sequence[Chunk],
    own_sites: Sequence[Site],
    shelf: Shelf,
    team: Team,
    advance: Callable[[int], None],
) -> None:
    """Only what some rank's shelf lacks is computed. `advance` is told how many more spans are done."""
    lacking = team.gather([[site for site in own_sites if not shelf.holds(chunk, site)] for chunk in chunks])
    orders = [(chunk, by_rank) for chunk, *by_rank in zip(chunks, *lacking, strict=True) if any(by_rank)]
    advance(sum(map(len, chunks)) - sum(len(chunk) for chunk, _ in orders))
    for first in range(0, len(orders), team.size):
        turn = orders[first : first + team.size]
        _take_a_turn(model, turn, shelf, team)
        advance(sum(len(chunk) for chunk, _ in turn))


def _take_a_turn(model: LanguageModel, orders: list[tuple[Chunk, list[list[Site]]]], shelf: Shelf, team: Team) -> None:
    """Rank r reads the r-th chunk, if there is one, and sends each rank the sites that it asked for."""
    network, anatomy = model.network, model.anatomy

    def sizes(chunk: Chunk, sites: list[Site]) -> list[int]:
        return [len(chunk) * site.width(anatomy) for site in sites]

    def by_site(flat: Tensor, chunk: Chunk, sites: list[Site]) -> dict[Site, Tensor]:
        return {
            site: part.view(len(chunk), -1) for site, part in zip(sites, flat.split(sizes(chunk, sites)), strict=True)
        }

    outgoing, sent = torch.empty(0, dtype=network.dtype, device=network.device), [0] * team.size
    for chunk, by_rank in team.share(orders):
        sent = [sum(sizes(chunk, sites)) for sites in by_rank]
        outgoing = allocate((sum(sent),), network.dtype, network.device)
        stores = by_site(outgoing, chunk, [site for sites in by_rank for site in sites])
        capture_into(network, anatomy, chunk.windows, stores)
    received = [sum(sizes(chunk, by_rank[team.rank])) for chunk, by_rank in orders]
    incoming = team.exchange(outgoing, sent, received + [0] * (team.size - len(orders)))
    for (chunk, by_rank), flat in zip(orders, incoming.split(received), strict=True):
        if sites := by_rank[team.rank]:
            shelf.put(chunk, by_site(flat, chunk, sites))
