"""The structure task: how much of each sentence's tree lies in the distances between its words' vectors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.data.sentence import ROOT, Word
from lingprobe.linear.grid import CellRecord, SolverSettings, spearman
from lingprobe.linear.structural import DEPTH, DISTANCE, Trees, fit_maps, hold_out_trees, project, squared_distances
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.dataset import text_numbers
from lingprobe.probing.registry import Draws
from lingprobe.probing.statistics import Bootstrap
from lingprobe.probing.tasks import require_enough_rows
from lingprobe_kernels import HOST, piece_size

_SPEARMAN_LENGTHS = range(5, 51)
_EXAMPLE_LENGTHS = (8, 10, 12, 14)

# From the rows of some sentences, [sentences, words]: distances [cells, sentences, words, words] and depths.
Geometry = Callable[[Tensor], tuple[Tensor, Tensor]]

_UNSCORED_TAGS = ("PUNCT", "SPACE")
# The work grows with the square of the length, and anything longer is hardly a sentence.
_MAX_SENTENCE_WORDS = 256


def build_tree_task(train: Sequence[RowSource], test: Sequence[RowSource], seed: int) -> TreeTask:
    trained, tested = gather_parses(train), gather_parses(test)
    texts = [parses.sentences for parses in trained]
    require_enough_rows(_words(trained), _words(tested), len({number for own in texts for number in own.tolist()}))
    kept, stopping, held = (
        [parses.take(chosen) for parses, chosen in zip(trained, part, strict=True) if len(chosen)]
        for part in hold_out_trees(texts, seed)
    )
    return TreeTask(kept, stopping, held, tested)


@dataclass(frozen=True)
class TreeTask:
    """A `Task`, probed by one linear map for distances in the tree and one for depths."""

    kept: list[Parses]
    stopping: list[Parses]  # training sentences that tell the fit when to stop
    held: list[Parses]  # training sentences that have no part in the fit, and score it
    test: list[Parses]
    name: str = "structure"
    description: str = "The share of dependency edges that the distances between words recover."

    @property
    def classes(self) -> list[str]:
        return []

    @property
    def sizes(self) -> tuple[int, int]:
        return _words(self.kept + self.stopping + self.held), _words(self.test)

    @property
    def test_rows(self) -> Tensor:
        return torch.cat([parses.trees.rows.flatten() for parses in self.test])

    def fit(self, values: Tensor, settings: SolverSettings) -> TreeProbes:
        kept, stopping = ([parses.trees.to(values.device) for parses in part] for part in (self.kept, self.stopping))
        distance, depth = fit_maps(values, kept, stopping, (DISTANCE, DEPTH), settings)
        converged = distance.converged & depth.converged
        probes = TreeProbes(distance.weights, depth.weights, converged, converged.double())
        probes.validation.copy_(self.held_out_uuas(partial(probes.geometry, values), values.shape[1]))
        return probes

    def evaluate(self, probes: TreeProbes, values: Tensor, bootstrap: Bootstrap, backend: str = "auto") -> Draws:
        """Every back end does this in torch."""
        return self.measure(partial(probes.geometry, values), bootstrap, values.shape[1])

    def measure(self, geometry: Geometry, bootstrap: Bootstrap, cells: int = 1) -> Draws:
        """The draws of each metric, the main one first."""
        parts = [_sentence_scores(parses, *geometry(parses.trees.rows)) for parses in _pieces(self.test, cells)]
        columns = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        found, edges, rooted, distance_order, depth_order = columns
        sentences = torch.cat([parses.sentences for parses in self.test])
        has_root = torch.cat([(parses.scored & (parses.trees.depths == 0)).any(1) for parses in self.test])
        lengths = torch.cat([torch.full_like(parses.sentences, parses.scored.shape[1]) for parses in self.test])
        usual = (lengths >= _SPEARMAN_LENGTHS.start) & (lengths < _SPEARMAN_LENGTHS.stop)
        return {
            "uuas": bootstrap.mean(found, sentences, edges),
            "distance_spearman": bootstrap.balanced_mean(distance_order[usual], sentences[usual], lengths[usual]),
            "root_accuracy": bootstrap.mean(rooted[has_root], sentences[has_root]),
            "norm_spearman": bootstrap.balanced_mean(depth_order[usual], sentences[usual], lengths[usual]),
        }

    def held_out_uuas(self, geometry: Geometry, cells: int = 1) -> Tensor:
        if not self.held:
            return torch.full((cells,), torch.nan, dtype=torch.float64, device=HOST)
        parts = [_edges(parses, geometry(parses.trees.rows)[0]) for parses in _pieces(self.held, cells)]
        found, edges = (torch.cat(column).sum(0).cpu().double() for column in zip(*parts, strict=True))
        return found / edges

    def baselines(self, bootstrap: Bootstrap) -> dict[str, Draws]:
        return {"chain": self.measure(chain, bootstrap)}

    def chance(self, bootstrap: Bootstrap) -> Tensor:
        return self.measure(chain, bootstrap)["uuas"]

    def ceiling(self, kinds: Tensor, bootstrap: Bootstrap) -> Draws:
        """The draws of the best UUAS, if rows with one number in `kinds` are one point and ties fall right."""
        parts = []
        for parses in _pieces(self.test, 1):
            own = kinds[parses.trees.rows]
            distances = 2.0 * (own[:, :, None] != own[:, None]) + (parses.trees.distances != 1)
            parts.append(_edges(parses, distances[None]))
        found, edges = (torch.cat(column) for column in zip(*parts, strict=True))
        return {"uuas": bootstrap.mean(found, torch.cat([parses.sentences for parses in self.test]), edges)}

    def control_task(self, random: torch.Generator) -> None:
        """A word type has no place of its own in a tree."""


@dataclass(frozen=True)
class TreeProbes(CellRecord):
    distance: Tensor  # [cells, rank, width], as is the next
    depth: Tensor
    converged: Tensor
    validation: Tensor  # UUAS on held-out training sentences

    @property
    def l2(self) -> Tensor:
        """None: they stop early instead."""
        return self.validation * torch.nan

    def geometry(self, values: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        points = project(values, rows, torch.cat([self.distance, self.depth], dim=1))
        for_distance, for_depth = points.chunk(2, dim=3)
        # Measured from the first word, so that a large mean cannot swamp the differences.
        return squared_distances(for_distance - for_distance[:, :, :1]), for_depth.square().sum(3)


def chain(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The tree in which each word hangs from the one before."""
    places = torch.arange(rows.shape[1], device=rows.device).float().expand(1, len(rows), -1)
    return (places[..., None] - places[..., None, :]).abs(), places


class ExampleTree(NamedTuple):
    """A test sentence. An edge is the places of two words, the lower first; as in UUAS, punctuation has none."""

    words: list[str]
    gold: list[tuple[int, int]]
    predicted: list[tuple[int, int]]


def example_trees(task: TreeTask, probes: TreeProbes, values: Tensor, test: list[RowSource]) -> list[list[ExampleTree]]:
    """For each cell, the same few sentences. They are chosen by length alone, so they do not flatter a probe."""
    lengths = torch.tensor([parses.scored.shape[1] for parses in task.test], device=HOST)
    nearest = dict.fromkeys(int((lengths - wanted).abs().argmin()) for wanted in _EXAMPLE_LENGTHS)
    examples: list[list[ExampleTree]] = [[] for _ in range(values.shape[1])]
    for parses in (task.test[group].take(lengths.new_zeros(1)) for group in nearest):
        words = [test[row].word.form for row in parses.trees.rows[0].tolist()]
        gold, parents = _gold_and_predicted(parses, probes.geometry(values, parses.trees.rows)[0])
        gold_edges = [(low, high) for low, high in gold[0].triu().nonzero().tolist()]
        for own, found in zip(examples, parents[:, 0].tolist(), strict=True):
            edges = sorted((min(pair), max(pair)) for pair in enumerate(found) if pair[0] != pair[1])
            own.append(ExampleTree(words, gold_edges, edges))
    return examples


def _words(forest: list[Parses]) -> int:
    return sum(parses.scored.numel() for parses in forest)


def _pieces(forest: list[Parses], cells: int) -> Iterator[Parses]:
    for parses in forest:
        count, length = parses.scored.shape
        step = max(piece_size(parses.scored.device) // (cells * length * length), 1)
        yield from map(parses.take, torch.arange(count, device=HOST).split(step))


def _gold_and_predicted(parses: Parses, distances: Tensor) -> tuple[Tensor, Tensor]:
    """The scored gold edges, [sentences, words, words], and each word's predicted parent, [cells, sentences, words]."""
    scored = parses.scored.to(distances.device)
    gold = (parses.trees.distances == 1).to(distances.device) & scored[:, :, None] & scored[:, None]
    return gold, spanning_trees(distances, scored, scored.int().argmax(1).expand(len(distances), -1))


def _edges(parses: Parses, distances: Tensor) -> tuple[Tensor, Tensor]:
    """How many gold edges each cell's spanning tree has, [sentences, cells], and how many there are, [sentences, 1]."""
    gold, parents = _gold_and_predicted(parses, distances)
    found = gold[None].take_along_dim(parents[..., None], dim=3).sum((2, 3))
    return found.T, gold.sum((1, 2))[:, None] // 2


def _sentence_scores(parses: Parses, distances: Tensor, depths: Tensor) -> tuple[Tensor, ...]:
    """`_edges`, then whether the root is right and the two rank correlations, each [sentences, cells]."""
    trees, scored = parses.trees.to(distances.device), parses.scored.to(distances.device)
    roots = depths.masked_fill(~scored, torch.inf).argmin(2, keepdim=True)
    rooted = trees.depths[None].take_along_dim(roots, dim=2)[..., 0] == 0
    scores = rooted, spearman(distances, trees.distances).mean(2), spearman(depths, trees.depths)
    return *_edges(parses, distances), *(score.T for score in scores)


class Parses(NamedTuple):
    """Sentences with the same number of words."""

    trees: Trees
    sentences: Tensor  # their numbers, from 0 within their own text; copies share one
    scored: Tensor  # [sentences, words]: false for punctuation

    def take(self, chosen: Tensor) -> Parses:
        return Parses(self.trees.take(chosen), self.sentences[chosen], self.scored[chosen])


def word_rows(sources: Sequence[RowSource]) -> Iterator[dict[int, int]]:
    """For each sentence, the row of the word at each position. Where every token is a row, it is the word's last."""
    for _, rows in groupby(range(len(sources)), lambda row: sources[row].sentence):
        yield {sources[row].position: row for row in rows}


def gather_parses(sources: Sequence[RowSource]) -> list[Parses]:
    """Of the sentences with a whole tree and 2 to 256 words. Paths still run through words that have no row."""
    by_length: defaultdict[int, list[list[int]]] = defaultdict(list)
    for rows in word_rows(sources):
        if 1 < len(rows) <= _MAX_SENTENCE_WORDS and all(sources[row].word.depth is not None for row in rows.values()):
            by_length[len(rows)].append(list(rows.values()))
    numbers = text_numbers(sources)
    return [_parses(sources, numbers, by_length[length]) for length in sorted(by_length)]


def _parses(sources: Sequence[RowSource], numbers: Tensor, rows: list[list[int]]) -> Parses:
    members = [[sources[row] for row in own] for own in rows]
    positions = torch.tensor([[source.position for source in own] for own in members], device=HOST)
    above = _ancestry([own[0].sentence_words for own in members], positions)
    depths = above.sum(2) - 1
    # The path between two words is what their ways to the root do not share.
    distances = depths[:, :, None] + depths[:, None] + 2 - 2 * above @ above.mT
    scored = torch.tensor([[source.word.upos not in _UNSCORED_TAGS for source in own] for own in members], device=HOST)
    trees = Trees(torch.tensor(rows, device=HOST), distances, depths)
    return Parses(trees, numbers[trees.rows[:, 0]], scored)


def _ancestry(sentences: list[Sequence[Word]], positions: Tensor) -> Tensor:
    """[sentences, positions, words]: 1 for a word itself and for each of its ancestors."""
    longest = max(map(len, sentences))
    heads = [[longest if word.head in (ROOT, None) else word.head for word in words] for words in sentences]
    parents = torch.tensor([own + [longest] * (longest + 1 - len(own)) for own in heads], device=HOST)
    above = torch.zeros(*positions.shape, longest + 1, device=HOST)
    while (positions < longest).any():
        above.scatter_(2, positions[..., None], 1.0)
        positions = parents.gather(1, positions)
    return above[..., :longest]


def spanning_trees(distances: Tensor, members: Tensor, roots: Tensor) -> Tensor:
    """Prim's algorithm on [..., words, words]: each member's parent. A root, or a word left out, is its own."""
    words = torch.arange(distances.shape[-1], device=distances.device)
    parents = words.expand(distances.shape[:-1])
    nearest = torch.full_like(distances[..., 0], torch.inf)
    newest, outside = roots[..., None], members.expand_as(parents)
    for _ in words[1:]:
        outside = outside & (words != newest)
        offered = distances.take_along_dim(newest[..., None], dim=-2)[..., 0, :]
        closer = outside & (offered < nearest)
        nearest, parents = torch.where(closer, offered, nearest), torch.where(closer, newest, parents)
        newest = nearest.masked_fill(~outside, torch.inf).argmin(-1, keepdim=True)
    return parents
