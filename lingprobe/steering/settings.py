"""The options of a generation, under run_pplm.py's names and with its defaults. Importing this costs nothing."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from lingprobe.errors import InputError, require_choice

WINDOWS = ("oldest", "recent")


def _number(default: float, meaning: str, least: float = 0, most: float = math.inf, above: bool = False) -> Any:
    return field(default=default, metadata={"meaning": meaning, "range": (least, most, above)})


@dataclass(frozen=True)
class Settings:
    length: int = _number(100, "new tokens in each sample", least=1)
    num_samples: int = _number(1, "samples of each prompt", least=1)
    stepsize: float = _number(0.02, "the size of each step on the cache")
    num_iterations: int = _number(3, "steps for each token")
    grad_length: int = _number(10_000, "tokens after which the steps stop")
    window_length: int = _number(0, "cache entries that a step changes; 0 for all")
    horizon_length: int = _number(1, "tokens that an attribute head looks ahead", least=1)
    gamma: float = _number(1.5, "the power of the norm that divides the gradient", most=10)
    kl_scale: float = _number(0.01, "the weight of the divergence from the plain model")
    gm_scale: float = _number(0.9, "the steered model's share in the geometric mean with the plain one", most=1)
    temperature: float = _number(1.0, "divides the steered logits", above=True)
    top_k: int = _number(10, "sample among this many tokens; 0 for all")
    top_p: float = _number(1.0, "sample among the likeliest tokens that hold this much probability", most=1, above=True)
    repetition_penalty: float = _number(1.0, "above 1, discourages tokens that are already in the text", above=True)
    seed: int = _number(0, "for sampling")
    window: str = "oldest"
    decay: bool = False
    sample: bool = True
    stop_at_eos: bool = True

    def __post_init__(self) -> None:
        require_choice("window", self.window, WINDOWS)
        for option in fields(self):
            if option.metadata:
                _require_within(option.name, getattr(self, option.name), option.type is int, *option.metadata["range"])


def _require_within(name: str, value: Any, whole: bool, least: float, most: float, above: bool) -> None:
    is_number = isinstance(value, Integral if whole else Real) and math.isfinite(value)
    if not (is_number and least <= value <= most) or (above and value == least):
        bounds = f"{'above' if above else 'of at least'} {least}" + (f" and at most {most}" if most < math.inf else "")
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}")
