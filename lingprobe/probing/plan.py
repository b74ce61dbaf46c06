"""What a study is asked to do, checked before any of it starts."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from lingprobe import defaults
from lingprobe.errors import InputError, require_choice
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.interventions import Head
from lingprobe.probing.labels import TaskOptions, require_tasks
from lingprobe.solvers.settings import Settings

# One head, as "4,2" or (4, 2), or several.
Heads = str | Sequence[int] | Sequence[str | Sequence[int]] | None

_ABLATION_MODES = ("zero", "mean")
# Fewer could not show a p-value below the error rate, or either end of an interval.
_FEWEST_RESAMPLES, _MOST_RESAMPLES = 100, 100_000


@dataclass(frozen=True)
class Plan:
    tasks: list[str]
    options: TaskOptions
    layers: Sequence[int] | None  # None for all
    heads: bool
    settings: Settings
    resamples: int
    controls: list[str]
    ablated: list[Head]  # together
    sweep: bool  # ablate each head in turn
    ablation_mode: str
    patched: list[Head]  # one at a time

    def __post_init__(self) -> None:
        require_tasks(self.tasks)
        require_choice("ablation mode", self.ablation_mode, _ABLATION_MODES)
        for control in self.controls:
            require_choice("control", control, defaults.CONTROLS)
        if self.resamples != 0 and self.resamples not in range(_FEWEST_RESAMPLES, _MOST_RESAMPLES + 1):
            limits = f"0, or from {_FEWEST_RESAMPLES} to {_MOST_RESAMPLES:,}"
            raise InputError(f"resamples must be {limits}, not {self.resamples!r}")

    def layers_of(self, anatomy: Anatomy) -> list[int]:
        """Always with layer 0, which the gains are measured from. Refuses any cell that the model lacks."""
        blocks = len(anatomy.blocks)
        if anatomy.why_no_heads and (self.heads or self.ablated or self.patched or self.sweep):
            raise InputError(f"{anatomy.why_no_heads}, so only its layers can be probed, with --no-heads")
        for layer in self.layers or ():
            if layer not in range(blocks + 1):
                raise InputError(f"there is no layer {layer!r}: the model has layers 0 to {blocks}")
        layers = list(range(blocks + 1)) if self.layers is None else sorted({0, *map(int, self.layers)})
        for head in self.ablated + self.patched:
            if not (1 <= head.layer <= blocks and 1 <= head.head <= anatomy.heads):
                raise InputError(
                    f"there is no head {head}: give K,H with layer K from 1 to {blocks} "
                    f"and head H from 1 to {anatomy.heads}"
                )
            if head.layer > layers[-1]:
                raise InputError(f"head {head} comes after every probed layer; add layer {head.layer} or a later one")
        if self.sweep and not layers[-1]:
            raise InputError("layer 0 has no heads to ablate; probe a later layer")
        if (self.ablated or self.patched or self.sweep) and not anatomy.projections:
            raise InputError(
                "to ablate or patch a head, `run` must call each of `atts` and keep its output as the slot"
            )
        return layers

    def choices(self) -> dict[str, object]:
        """What ranks must agree on. Their back ends, and the paths of their files, may differ."""
        solver = self.settings.l2, self.settings.seed, self.settings.max_iter
        return vars(self) | {"options": self.options.ambig_min, "settings": solver}

    def ablated_layers(self, layers: list[int]) -> list[int]:
        """Those that the ablated heads can change."""
        return [layer for layer in layers if self.ablated and layer >= self.ablated[0].layer]


def names(listed: str | Iterable[str]) -> list[str]:
    """From a list, or from names joined by commas. Each comes once."""
    return list(dict.fromkeys(filter(None, map(str.strip, listed.split(","))) if isinstance(listed, str) else listed))


def parse_heads(option: str, heads: Heads) -> tuple[list[Head], bool]:
    """The heads, and whether "all" was among them."""
    if not isinstance(heads, list | tuple) or (heads and isinstance(heads[0], Integral)):
        listed: Sequence[object] = [] if heads is None else [heads]
    else:
        listed = heads
    texts = [",".join(map(str, head)) if isinstance(head, list | tuple) else str(head) for head in listed]
    parsed = []
    for text in texts:
        if match := re.fullmatch(r"\s*(-?[0-9]{1,6})\s*,\s*(-?[0-9]{1,6})\s*", text):
            parsed.append(Head(int(match[1]), int(match[2])))
        elif (option, text) != ("ablate", "all"):
            raise InputError(f"{option} takes a layer and a head, such as 4,2, not {text!r}")
    return sorted(set(parsed)), "all" in texts
