"""What each way of steering costs: ten samples of 50 tokens from GPT-2, toward one topic or along one direction."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from bench.rows import OURS, Cases, Row
from bench.steering_topics import TUNING
from bench.timing import timed
from lingprobe import Direction, Steerer, defaults

_TOPIC = "life in the ocean"
_BAG = {"bag_of_words": [TUNING.topics[_TOPIC].split()]}


def cases(device: torch.device, model: Any = defaults.MODEL, length: int = 50) -> Cases:
    return {"10 samples": partial(rules, "10 samples", Steerer(model, device=device, dtype="fp32"), length)}


def rules(case: str, steerer: Steerer, length: int) -> Iterator[Row]:
    """Each is timed after a first call, which also measures the bag or the direction; the note has that call's time."""
    decoder = steerer._decoder
    vector = torch.nn.functional.normalize(torch.arange(decoder.width, device="cpu").sin(), dim=0)
    direction = Direction(vector, decoder.layers // 2, vector.new_ones(()), vector.new_zeros(2), vector.new_ones(()))
    settings: dict[str, tuple[dict[str, Any], str]] = {  # the options, and the row to compare with
        "plain": ({}, ""),
        "a direction": ({"direction": direction}, "plain"),
        "a bag, by gradient alone": (_BAG | {"method": "strength"}, ""),
        "a bag": (_BAG, "a bag, by gradient alone"),
        "a topic": ({"topic": _TOPIC}, "a bag, by gradient alone"),
    }
    generate = partial(steerer.generate, "The potato", num_samples=10, stop_at_eos=False)
    generate("space", length=3, method="strength")  # compiles the loops and lays out the weights
    seconds: dict[str, float] = {}
    for name, (options, other) in settings.items():
        first, *later = (timed(partial(generate, length=length, **options), steerer.device).seconds for _ in range(3))
        seconds[name] = min(later)
        ratio = f"{seconds[name] / seconds[other]:.2f}× {other}; " if other else ""
        yield Row(case, f"{OURS}, {name}", seconds[name], note=f"{ratio}{first:.1f} s at first")
