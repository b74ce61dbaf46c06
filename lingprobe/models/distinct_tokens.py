"""Most of a block's work is done token by token, and a causal model gives the same states to texts that start alike.

So that work is done once for each distinct start, and never for padding: a seventh less, on sentences.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe.models.customised import is_customised
from lingprobe.models.spread import is_spread
from lingprobe.models.steerable import is_known_causal
from lingprobe.models.working_copy import FastLinear, replacing_forward
from lingprobe_kernels import HOST

_ROW_STEP = 32


def tokenwise_modules(model: Any, blocks: list[nn.Module]) -> list[nn.Module]:
    """None unless the family is known to look only back, and no hook or subclass can treat positions differently."""
    if not (is_known_causal(model.config) and model.device.type == "cpu") or is_spread(model) or is_customised(model):
        return []
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        return []
    feeding: list[Any] = [block.mlp for block in blocks]
    within = {module for mlp in feeding for module in mlp.modules()}
    return feeding + [m for block in blocks for m in block.modules() if type(m) is FastLinear and m not in within]


@contextmanager
def distinct_tokens_only(modules: list[nn.Module], texts: Sequence[Sequence[int]]) -> Iterator[None]:
    """For a forward pass over these texts, padded on the right."""
    with ExitStack() as patches:
        if modules:
            firsts, numbers = _distinct_starts(texts)
            for module in modules:
                patches.enter_context(replacing_forward(module, partial(_once_each, module.forward, firsts, numbers)))
        yield


def _distinct_starts(texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Where each start first ends in the flattened batch, and the number of the start that ends at each position."""
    length = max(map(len, texts))
    known: dict[tuple[int, int], int] = {}
    firsts: list[int] = []
    numbers = [0] * length * len(texts)  # nothing reads the padding, which may be any finite state
    for row, tokens in enumerate(texts):
        start = -1
        for position, token in enumerate(tokens, row * length):
            start = numbers[position] = known.setdefault((start, token), len(known))
            if start == len(firsts):
                firsts.append(position)
    # oneDNN compiles, and keeps, about 400 KB of code for each number of rows. Nothing reads the added ones.
    firsts += [0] * (-len(firsts) % _ROW_STEP)
    return torch.tensor(firsts, device=HOST), torch.tensor(numbers, device=HOST)


def _once_each(forward: Callable[[Tensor], Tensor], firsts: Tensor, numbers: Tensor, states: Tensor) -> Tensor:
    return forward(states.flatten(0, 1).index_select(0, firsts)).index_select(0, numbers).unflatten(0, states.shape[:2])
