"""Gold dependency trees as tensors, and the trees that predicted distances imply."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.corpus.sentence import ROOT, Word
from lingprobe.models.encoding import RowSource
from lingprobe.probing.splits import text_numbers
from lingprobe.solvers.structural import Trees
from lingprobe_kernels import HOST

_UNSCORED_TAGS = ("PUNCT", "SPACE")
# The work grows with the square of the length, and anything longer is hardly a sentence.
_LONGEST = 256


class Parses(NamedTuple):
    """Sentences with the same number of words."""

    trees: Trees
    sentences: Tensor  # their numbers, from 0 within their own text; copies share one
    scored: Tensor  # [sentences, words]: false for punctuation

    def take(self, chosen: Tensor) -> "Parses":
        return Parses(self.trees.take(chosen), self.sentences[chosen], self.scored[chosen])


def word_rows(sources: Sequence[RowSource]) -> Iterator[dict[int, int]]:
    """For each sentence, the row of the word at each position. Where every token is a row, it is the word's last."""
    for _, rows in groupby(range(len(sources)), lambda row: sources[row].sentence):
        yield {sources[row].position: row for row in rows}


def gather_parses(sources: Sequence[RowSource]) -> list[Parses]:
    """Of the sentences with a whole tree and 2 to 256 words. Paths still run through words that have no row."""
    by_length: defaultdict[int, list[list[int]]] = defaultdict(list)
    for rows in word_rows(sources):
        if 1 < len(rows) <= _LONGEST and all(sources[row].word.depth is not None for row in rows.values()):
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
