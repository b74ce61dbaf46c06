"""What the pictures and the pages agree on about colour."""

from collections.abc import Iterable


def red_for_harm(metric: str) -> str:
    """The name of matplotlib's colour map for changes in this metric."""
    return "RdBu_r" if metric == "loss" else "RdBu"


def is_dark(colour: Iterable[float]) -> bool:
    red, green, blue, _ = colour
    return 0.3 * red + 0.6 * green + 0.1 * blue <= 0.45
