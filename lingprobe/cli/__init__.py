"""Argument parsing and printing. Here are the options that commands share."""

import argparse
import os
from typing import Any

ROLE_HELP = "whose messages in a chat are pooled: last, assistant, user, or all with the markers"


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add_device_options(parser)
    parser.add_argument("--backend", default="auto", help="auto (default), triton, numba, torch or reference")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda, cuda:N or mps (default: a GPU if there is one)")
    add("--dtype", help="fp32, bf16, fp16 or fp64 (default: fp32 on a CPU, the checkpoint's own on a GPU)")


class NamedSets(argparse.Action):
    """One file stays a path, several become a list, and any NAME=FILE makes them a dict. The option may be repeated."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        self._words = [*(self._words if getattr(namespace, self.dest) else []), *values]
        named = {word: word.partition("=")[::2] for word in self._words if "=" in word and not os.path.exists(word)}
        pairs = [named.get(word, (os.path.splitext(os.path.basename(word))[0], word)) for word in self._words]
        if named and len(dict(pairs)) < len(pairs):
            raise argparse.ArgumentError(self, "two sets have the same name")
        setattr(namespace, self.dest, dict(pairs) if named else self._words if len(pairs) > 1 else self._words[0])

    _words: list[str]


def add_column_options(group: Any, role: str, several: bool = False) -> None:
    """With `several`, also the columns of numbers, and more than one column of labels."""
    add, many = group.add_argument, {"nargs": "+", "action": "extend"} if several else {}
    add("--text-column", metavar="NAME", help="strings, chats or lists of words (default: text, statement, ...)")
    add("--label-column", metavar="NAME", help="classes (default: label)", **many)
    if several:
        add("--target-column", metavar="NAME", help="numbers, for ridge regression", **many)
    add(
        "--group-column", metavar="NAME", help="rows with one value stay together in every split (default: equal texts)"
    )
    add("--split-column", metavar="NAME", help="says train or test for each row")
    add("--role", default=role, metavar="R", help=f"{ROLE_HELP} (default: %(default)s)")


def penalty(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text  # "auto", or something that the solver's settings will refuse
