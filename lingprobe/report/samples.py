"""Samples in a terminal."""

import sys
from collections.abc import Collection

from rich.console import Console
from rich.text import Text

from lingprobe.printable import printable
from lingprobe.steering.bags import entry_pattern
from lingprobe.steering.samples import Sample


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
