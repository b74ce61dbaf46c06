"""Whether the labels of a file are classes that a probe could learn and be tested on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from lingprobe.corpus.sentence import first_copies
from lingprobe.errors import InputError

_MOST_LISTED = 20
_FEWEST_TO_JUDGE = 5
_MOST_GRADES = 21  # a scale from 0 to 10 in halves
_FEWEST_TEXTS_PER_NUMBER = 5
_MOST_UNSEEN = 0.2
_NUMBER = re.compile(r"[-+\u2212]?[$€£]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)? ?%?")


def require_classes(path: str | Path, labelled: Sequence[tuple[str, str]]) -> None:
    """Refuses training labels, given with their texts, that are row numbers, ids or measurements."""
    pairs = set(zip((label for label, _ in labelled), first_copies(text for _, text in labelled), strict=True))
    sizes = Counter(label for label, _ in pairs)
    numbers = [label for label in sizes if _NUMBER.fullmatch(label)]
    are_numbers = len(numbers) > 0.9 * len(sizes)  # a few may be marks for a missing value
    is_alone = len(pairs) >= _FEWEST_TO_JUDGE and 2 * list(sizes.values()).count(1) > len(pairs)
    # Many classes are often numbered, but from 0 or 1, and each then has several texts.
    are_codes = all(label.isdecimal() and float(label) < 2 * len(sizes) for label in numbers)
    are_filled = len(pairs) >= _FEWEST_TEXTS_PER_NUMBER * len(sizes)
    if is_alone or (are_numbers and len(sizes) > _MOST_GRADES and not (are_codes and are_filled)):
        kind = "row numbers or measurements" if are_numbers else "ids or texts"
        fix = "group measurements into a few named classes" if are_numbers else "put the label first"
        raise InputError(
            f"{path} has {len(sizes):,} different labels for {len(pairs):,} texts ({listed(sizes, 3)}), which look "
            f"like {kind} and not like classes; head the column of classes label, or {fix}"
        )


def require_like_classes(path: str | Path, test: Sequence[str], train: Sequence[str]) -> None:
    """Refuses test labels that name training's classes in another way. A few new classes are merely missed."""
    known, spellings = set(train), set(map(loosely, set(train)))
    unseen = [label for label in test if label not in known]
    are_renamed = len(unseen) > _MOST_UNSEEN * len(test) and not known <= set(test)
    if are_renamed or any(loosely(label) in spellings for label in set(unseen)):
        raise InputError(
            f"{path} has the labels {listed(sorted(set(test)))}, but training has {listed(sorted(known))}; "
            "write each class the same way in both files"
        )


def loosely(label: str) -> str:
    """The same for labels that are surely meant as one class, such as Good and good, or 1 and 1.0."""
    return re.sub(r"(?<=\w)\.0*$", "", unicodedata.normalize("NFKC", label).casefold())


def listed(labels: Iterable[object], most: int = _MOST_LISTED) -> str:
    names = [str(label)[:40] for label in labels]
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)
