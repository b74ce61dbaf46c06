"""Where a block's heads and its MLP's hidden units are, from the calls that it made in a trial.

Its output projection is the last linear map that its attention runs, and its down projection the last outside that.
"""

import re
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from torch import nn

from lingprobe.models.trial import Call, shape_of

# By class name. Linear kinds keep a running state, as a state-space layer does, and never weigh one token against
# another. A residual's attention is over layers, and a decoder layer only holds its attention.
# Kimi Linear is a family's name.
_ATTENTION = re.compile("Attention|MLA$")
_NOT_ATTENTION = re.compile("((?<!Kimi)Linear|Lightning|Delta)Attention|Rwkv|AttentionResidual|AttentionDecoderLayer")
_EXPERTS = re.compile("Expert|Mo[eE]|Router")
# What transformers' attention modules call them.
_COUNTS = "num_heads", "num_attention_heads", "n_heads", "n_head"
_WIDTHS = "v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "dim_head"


class HeadShape(NamedTuple):
    heads: int
    width: int


def is_attention(module: nn.Module) -> bool:
    name = type(module).__name__
    return bool(_ATTENTION.search(name)) and not _NOT_ATTENTION.search(name)


def attention_calls(block: Call) -> list[Call]:
    """A block may be named after its attention and still hold an MLP."""
    return list(block.outermost(is_attention)) or [block] * is_attention(block.module)


def output_projection(attention: Call, tokens: tuple[int, ...], config: Any) -> tuple[Call, HeadShape] | None:
    """None unless it takes [*tokens, heads * width], for the heads that the attention says it has."""
    maps = list(attention.outermost(_is_linear))
    if len(maps) < 2 or not shape_of(maps[-1].input)[:-1] == shape_of(maps[-1].output)[:-1] == tokens:
        return None
    if maps[-1].input is attention.input:  # a map of keys, where experts do the projecting
        return None
    parts = [call.module for call in attention.walk() if is_attention(call.module)]
    counts = _stated([*parts, getattr(attention.module, "config", config), config], _COUNTS)
    joined, widths = shape_of(maps[-1].input)[-1], _stated(parts, _WIDTHS)
    if not counts or joined % counts[0] or (widths and joined // counts[0] not in widths):
        return None
    return maps[-1], HeadShape(counts[0], joined // counts[0])


def down_projection(block: Call, tokens: list[tuple[int, ...]]) -> Call | None:
    """None unless the block has one dense MLP, on one of these shapes of tokens.

    That is all that lies outside its attention, or else the one part that is named so, as beside a recurrent layer.
    """
    inside = {part for own in list(block.module.modules())[1:] if is_attention(own) for part in own.modules()}
    if inside and (found := _end_of_mlp(block, inside, tokens)):
        return found
    named = [call for call in block.inner if type(call.module).__name__.endswith("MLP")]
    has_experts = any(_EXPERTS.search(type(part).__name__) for part in block.module.modules())
    return _end_of_mlp(named[0], set(), tokens) if len(named) == 1 and not has_experts else None


def _end_of_mlp(whole: Call, left_out: set[nn.Module], tokens: list[tuple[int, ...]]) -> Call | None:
    """One or two maps must turn the same input into the hidden units and any gates, and the last turn those back."""
    parts = [part for part in whole.module.modules() if part not in left_out]
    if any(weight.ndim > 2 for part in parts for weight in part.parameters(recurse=False)):
        return None  # experts or a convolution join in
    # The outermost, so that an adapter counts with the map that it wraps.
    maps = [call for call in whole.outermost(_is_linear) if call.module not in left_out]
    ran = {part for call in maps for part in call.module.modules()}
    if len(maps) not in (2, 3) or any(_is_linear(part) and part not in ran for part in parts):
        return None
    *ups, down = maps
    rows, hidden = shape_of(down.input)[:-1], shape_of(down.input)[-1:]
    if rows not in tokens or shape_of(ups[0].input) != shape_of(down.output):
        return None
    widened = (*rows, *hidden), (*rows, 2 * hidden[0])  # one map may give both the units and their gates
    return down if all(up.input is ups[0].input and shape_of(up.output) in widened for up in ups) else None


def _stated(holders: list[Any], names: tuple[str, ...]) -> list[int]:
    values = []
    for holder, name in product(holders, names):
        with suppress(RuntimeError):  # a config refuses to give one number for layers that differ
            values.append(getattr(holder, name, None))
    return [value for value in values if isinstance(value, int) and value > 0]


def _is_linear(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2 and not isinstance(module, nn.Embedding)
