"""Samples in a terminal and in a file."""

import dataclasses
import json
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from lingprobe.files import write_whole
from lingprobe.printable import printable
from lingprobe.steering.samples import Sample

FORMAT_VERSION = 1


def save_samples(path: Path, samples: Iterable[Sample]) -> None:
    records = (dataclasses.asdict(sample) | {"format_version": FORMAT_VERSION} for sample in samples)
    write_whole(path, "".join(json.dumps(record) + "\n" for record in records).encode())


class SamplePrinter:
    """Prints text as it comes, with the `marked` words in colour."""

    def __init__(self, marked: Collection[str]) -> None:
        self._console = Console(soft_wrap=True, force_terminal=True if marked else None)
        words = "|".join(map(re.escape, sorted(marked, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<= )(?:{words})(?!\w)") if marked else None

    def heading(self, title: str) -> None:
        self._console.print(Text(f"= {title} =", style="bold"))

    def write(self, piece: str) -> None:
        shown = printable(piece, keep="\n\t")
        if self._pattern:
            text = Text(shown)
            text.highlight_regex(self._pattern, "red")
            self._console.print(text, end="")
        else:
            sys.stdout.write(shown)
            sys.stdout.flush()

    def finish(self, sample: Sample, loss_detail: int) -> None:
        """`loss_detail` is 0 for nothing, 1 for the mean loss, 2 for every token's."""
        self.write("\n")
        if sample.loss and loss_detail:
            self.write(f"mean loss {sum(token[-1] for token in sample.loss) / len(sample.loss):.3f}\n")
        for number, token in enumerate(sample.loss if loss_detail > 1 else (), start=1):
            self.write(f"token {number}: loss {' '.join(f'{loss:.3f}' for loss in token)}\n")
        self.write("\n")
