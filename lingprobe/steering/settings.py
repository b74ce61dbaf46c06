"""The options of a generation, under run_pplm.py's names. Importing this costs nothing."""

import math
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from lingprobe.steering.methods import BASELINES, METHODS
from lingprobe.utils.errors import InputError, require_choice

WINDOWS = ("oldest", "recent")
# The defaults that differ from run_pplm.py's when `strength` sizes the steps.
WITH_STRENGTH = {"num_iterations": 1, "window_length": 5, "gamma": 0.0, "kl_scale": 1.0, "gm_scale": 2.0}
_ATTRIBUTES = (
    *("topic", "bag_of_words", "avoid", "direction"),
    *("discrim", "class_label", "discrim_weights", "discrim_meta", "steer_heads"),
)
_NAMES_IN_TRANSFORMERS = {
    "max_new_tokens": "length",
    "max_length": "length",
    "do_sample": "sample",
    "num_return_sequences": "num_samples",
}


def _number(default: float | None, meaning: str, least: float = 0, most: float = math.inf, above: bool = False) -> Any:
    facts = {"meaning": meaning, "whole": isinstance(default, int), "range": (least, most, above)}
    return field(default=default, metadata=facts)


def usual_method(options: dict[str, Any], sought: bool, by_gradient: bool, with_direction: bool) -> str:
    """`sought` if there is a topic or a bag, and `by_gradient` if there are words to avoid or a head."""
    if sought and not turns_away(options.get("strength"), with_direction):
        return "primed"
    return "direction" if with_direction and not by_gradient else "strength"


def turns_away(strength: object, with_direction: bool) -> bool:
    """A negative strength reverses the directions. Where there are none, it reverses the topics and the bags."""
    return isinstance(strength, Real) and float(strength) < 0 and not with_direction


@dataclass(frozen=True)
class Settings:
    """`Settings.of` fills in the defaults. Those written here are run_pplm.py's."""

    length: int = _number(100, "new tokens in each sample", least=1)
    num_samples: int = _number(1, "samples of each prompt", least=1)
    best_of: int = _number(1, "candidates for each sample, of which the best is kept", least=1)
    strength: float | None = _number(
        None, "how hard to steer; 1, the default, suits any model and attribute; below 0 steers away", -100, 100
    )
    stepsize: float | None = _number(None, "in place of strength: steps of this size, exactly as published")
    num_iterations: int = _number(3, "steps for each token")
    grad_length: int = _number(10_000, "tokens after which the steps stop")
    window_length: int = _number(0, "cache entries that a step changes; 0 for all")
    horizon_length: int = _number(1, "with stepsize, tokens that an attribute head looks ahead", least=1)
    gamma: float = _number(1.5, "the power of each layer's norm that divides its gradient", most=10)
    kl_scale: float = _number(0.01, "the weight of the divergence from the plain model")
    gm_scale: float = _number(
        0.9, "the steered model's share of the mean with the plain; with strength, its limit at 1", most=2
    )
    temperature: float = _number(1.0, "divides the steered logits", above=True)
    top_k: int = _number(10, "sample among this many tokens; 0 for all")
    top_p: float = _number(1.0, "sample among the likeliest tokens that hold this much probability", most=1, above=True)
    repetition_penalty: float = _number(1.0, "above 1, discourages tokens that are already in the text", above=True)
    seed: int = _number(0, "for sampling")
    batch_size: int = _number(0, "samples at once; 0 for as many as fit")
    method: str | None = None  # one of `METHODS`; with None, `stepsize` and the attributes decide
    window: str = "oldest"
    decay: bool = False
    sample: bool = True
    stop_at_eos: bool = True
    chat: bool = False
    push: bool | None = None  # record `Sample.push`; with None, wherever that takes no further pass

    @classmethod
    def of(cls, options: dict[str, Any], usual_method: str = "strength", with_bags: bool = True) -> "Settings":
        """Options that are None count as not given. `usual_method` is the one that suits the attributes."""
        known = [option.name for option in fields(cls)]
        for name in sorted(options.keys() - known):
            meant = _NAMES_IN_TRANSFORMERS.get(name) or "".join(get_close_matches(name, [*known, *_ATTRIBUTES], 1))
            advice = f"did you mean {meant}?" if meant else f"choose from {', '.join([*_ATTRIBUTES, *known])}"
            raise InputError(f"unknown option {name!r}; {advice}")
        given = {name: value for name, value in options.items() if value is not None}
        if "stepsize" in given:
            return cls(**given)
        usual: dict[str, Any] = {"strength": 1.0, "method": usual_method} | WITH_STRENGTH
        # A pull back to the plain model would only undo a head's steady push, or a hidden line.
        if not with_bags or given.get("method", usual_method) == "primed":
            usual["kl_scale"] = 0.0
        return cls(**usual | given)

    @property
    def chosen_method(self) -> str:
        return self.method or ("pplm" if self.strength is None else "strength")

    def __post_init__(self) -> None:
        if self.method is not None:
            require_choice("method", self.method, tuple(METHODS))
        require_choice("window", self.window, WINDOWS)
        for option in fields(self):
            if (facts := option.metadata) and (value := getattr(self, option.name)) is not None:
                _require_within(option.name, value, facts["whole"], *facts["range"])
        if self.strength is not None and self.stepsize is not None:
            raise InputError("give strength or stepsize, not both")
        if self.method == "pplm" and self.stepsize is None:
            raise InputError("method pplm needs stepsize, such as 0.03")
        if self.method in ("strength", "primed", "direction", *BASELINES) and self.stepsize is not None:
            raise InputError(f"method {self.method} sizes its own steps: give strength, not stepsize")
        if self.strength is None and self.gm_scale > 1:
            raise InputError(f"with stepsize, gm_scale must be at most 1, not {self.gm_scale}")
        if self.strength is not None and self.horizon_length > 1:
            raise InputError("horizon_length goes with stepsize: strength does not look ahead")
        if self.best_of > 1 and not self.sample:
            raise InputError("best_of needs sampling: greedy candidates are all the same")


def _require_within(name: str, value: Any, whole: bool, least: float, most: float, above: bool) -> None:
    is_number = isinstance(value, Integral if whole else Real) and math.isfinite(value)
    if not (is_number and least <= value <= most) or (above and value == least):
        bounds = f"{'above' if above else 'of at least'} {least}" + (f" and at most {most}" if most < math.inf else "")
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {bounds}, not {value!r}")
