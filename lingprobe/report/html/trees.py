"""A sentence with its gold edges as arcs above, and the predicted ones below."""

import unicodedata
from itertools import accumulate
from typing import NamedTuple

from lingprobe.probing.structure import ExampleTree

_CHARACTER_WIDTH, _GAP, _LONGEST_WORD = 8.4, 18, 24
_LEVEL_HEIGHT, _TEXT_HEIGHT, _MARGIN = 15, 12, 8


class Arc(NamedTuple):
    start: float
    end: float
    base: float
    top: float
    kind: str  # gold, missed, right or wrong


class TreeDrawing(NamedTuple):
    width: float
    height: float
    middle: float
    words: list[tuple[float, str]]
    arcs: list[Arc]
    found: int
    edges: int


def tree_drawing(tree: ExampleTree) -> TreeDrawing:
    words = [word if len(word) <= _LONGEST_WORD else word[: _LONGEST_WORD - 1] + "…" for word in tree.words]
    widths = [_GAP + _CHARACTER_WIDTH * _columns(word) for word in words]
    centres = [end - width / 2 for end, width in zip(accumulate(widths), widths, strict=True)]
    above, below = _levels(tree.gold), _levels(tree.predicted)
    reach = [_MARGIN + _TEXT_HEIGHT + _LEVEL_HEIGHT * max(side.values(), default=0) for side in (above, below)]
    middle, arcs = float(reach[0]), []
    for levels, other, way, kinds in (above, below, -1, ("missed", "gold")), (below, above, 1, ("wrong", "right")):
        base = middle + way * _TEXT_HEIGHT
        for (low, high), level in levels.items():
            top = base + way * _LEVEL_HEIGHT * level
            arcs.append(Arc(centres[low] + 2, centres[high] - 2, base, top, kinds[(low, high) in other]))
    placed = list(zip(centres, words, strict=True))
    return TreeDrawing(sum(widths), float(sum(reach)), middle, placed, arcs, len(above.keys() & below), len(above))


def _levels(edges: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Each arc clears the shorter ones that it overlaps."""
    levels: dict[tuple[int, int], int] = {}
    for low, high in sorted(edges, key=lambda edge: edge[1] - edge[0]):
        levels[low, high] = 1 + max((level for (a, b), level in levels.items() if a < high and low < b), default=0)
    return levels


def _columns(word: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in word)
