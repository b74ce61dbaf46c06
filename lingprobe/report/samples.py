"""Plain and steered samples, side by side on a page or as they come in a terminal."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate, groupby
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from lingprobe.report import fragment, whole_page
from lingprobe.steering.bags import BagSource, entry_pattern, merged, read_bags
from lingprobe.steering.samples import Sample, opening
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import write_whole
from lingprobe.utils.terminal import printable

_FULL_COLOUR = 5.0  # nats; the same on every page, so that pages can be compared


class SamplePage:
    """Shows in a notebook, and `save` writes it as one HTML file. The words of `bag_of_words` and `avoid` are marked.

    `settings` are listed at the foot.
    """

    __module__ = "lingprobe"

    def __init__(
        self,
        samples: Iterable[Sample],
        bag_of_words: BagSource | None = None,
        avoid: BagSource | None = None,
        *,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._samples, self._settings = list(samples), dict(settings or {})
        if not self._samples:
            raise InputError("there are no samples to show")
        lists = {"bag": merged(read_bags(bag_of_words)), "avoided": merged(read_bags(avoid))}
        self._patterns = {mark: entry_pattern(entries) for mark, entries in lists.items() if entries}
        self._title = "Samples from " + (", ".join(dict.fromkeys(s.model for s in self._samples)) or "a language model")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), whole_page(self._title, self._repr_html_()).encode())

    def _repr_html_(self) -> str:
        prompts: defaultdict[str, dict[str, list[SampleView]]] = defaultdict(dict)
        for sample in sorted(self._samples, key=lambda sample: sample.steered):
            side = prompts[sample.prompt].setdefault("Steered" if sample.steered else "Plain", [])
            side.append(_view(sample, self._patterns))
        legend = {"marks": list(self._patterns), "pushed": any(s.push for s in self._samples), "reach": _FULL_COLOUR}
        return fragment("samples.html", title=self._title, prompts=prompts, settings=self._settings, **legend)


class Token(NamedTuple):
    gap: str  # the space before a word, which takes no colour
    runs: list[tuple[str, str]]  # its text, cut where a mark starts or ends: each part's mark and text
    push: str
    shade: str  # from -1 to 1


class SampleView(NamedTuple):
    opening: str
    tokens: list[Token]
    marked: int
    mean_push: str


def _view(sample: Sample, patterns: Mapping[str, re.Pattern[str]]) -> SampleView:
    before = opening(sample.prompt, sample.chat)
    marks, marked = [""] * len(sample.text), 0
    for mark, pattern in patterns.items():
        # With the prompt, since the text's first letters may only finish its last word.
        for start, end in (match.span() for match in pattern.finditer(before + sample.text)):
            for place in range(max(start - len(before), 0), end - len(before)):
                marks[place] = mark
            marked += end > len(before)
    pushed = len(sample.push) == len(sample.pieces) > 0 and "".join(sample.pieces) == sample.text
    pieces, pushes = (sample.pieces, sample.push) if pushed else ([sample.text], [0.0])
    tokens, push = [], 0.0
    for piece, own, end in zip(pieces, pushes, accumulate(map(len, pieces)), strict=True):
        push += own
        if piece:  # the tokens of one character add up
            shown = piece.lstrip(" ") or piece
            letters = groupby(zip(marks[end - len(shown) : end], shown, strict=True), lambda pair: pair[0])
            runs = [(mark, "".join(letter for _, letter in run)) for mark, run in letters]
            shade = max(-1, min(push / _FULL_COLOUR, 1))
            tokens.append(Token(piece.removesuffix(shown), runs, f"{push:+z.2f}" * pushed, f"{shade:z.2f}"))
            push = 0.0
    return SampleView(before, tokens, marked, f"{fmean(pushes):+z.2f}" * pushed)


class SamplePrinter:
    """Prints text as it comes, with the `marked` words in colour.

    `loss_detail` is 0 for no losses, 1 for each sample's mean, and 2 for every token's.
    """

    def __init__(self, marked: Collection[str], loss_detail: int) -> None:
        self._loss_detail, self._waiting = loss_detail, ""
        self._console = Console(soft_wrap=True, force_terminal=True if marked else None)
        self._pattern = entry_pattern(marked) if marked else None

    def start(self, title: str, text: str) -> None:
        self._console.print(Text(f"= {title} =", style="bold"))
        self.write(text)

    def write(self, piece: str) -> None:
        shown = printable(piece, keep="\n\t")
        if not self._pattern:
            sys.stdout.write(shown)
            sys.stdout.flush()
            return
        # An entry can run over several pieces, so coloured text comes a line at a time.
        lines, newline, self._waiting = (self._waiting + shown).rpartition("\n")
        text = Text(lines + newline)
        text.highlight_regex(self._pattern, "red")
        self._console.print(text, end="")

    def finish(self, sample: Sample) -> None:
        self.write("\n")
        if sample.loss and self._loss_detail:
            self.write(f"mean loss {sum(token[-1] for token in sample.loss) / len(sample.loss):.3f}\n")
        for number, token in enumerate(sample.loss if self._loss_detail > 1 else (), start=1):
            self.write(f"token {number}: loss {' '.join(f'{loss:.3f}' for loss in token)}\n")
        self.write("\n")
