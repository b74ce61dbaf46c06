"""Where a transformers model's layers, heads and MLPs are.

One rule finds them in any family, by running the model on a few tokens. The blocks are the largest listed modules
that it calls in turn on one residual stream, whatever they hold and however often each of them runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lingprobe.models.projections import HeadShape, attention_calls, down_projection, is_attention, output_projection
from lingprobe.models.quantised import rounding_of
from lingprobe.models.trial import Call, Trial, Turns, shape_of, trial_texts, unsupported
from lingprobe.models.working_copy import FastLinear, is_customised, is_spread

_MIN_CHANGE = 1e-4  # relative to a token's state
# Deeper down, rounding can grow until it looks like a real change: in 16 bits, and in Pythia even in 32.
_EARLY_LAYERS = 2

# Which texts can share a batch and still get the states that they get alone: any, those of one length, or none.
Batching = Literal["padded", "unpadded", "single"]

# Their MLPs and linear maps are known to treat every token alike, and their attention to look only back.
_TOKENWISE_FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")


class Layout(NamedTuple):
    """How a model's residual stream differs from [batch, token, width]."""

    batch_axis: int = 0
    token_axis: int = 1
    prefix: int = 0  # positions before the text, such as a learned prompt's

    def arranged(self, stream: Tensor) -> Tensor:
        """Parallel streams come side by side."""
        return stream.movedim((self.batch_axis, self.token_axis), (0, 1)).flatten(2)


@dataclass(frozen=True)
class ModelSpec:
    """Where a model's layers and heads are, how large they are, and how its texts may be batched."""

    blocks: list[nn.Module]  # their outputs are the layers
    projections: dict[int, nn.Module]  # by layer; their inputs are the heads, unless those cannot be edited
    width: int
    head_shapes: dict[int, HeadShape]  # of the layers that have heads
    causal: bool
    positions: int | None  # the longest input that the weights allow
    vocabulary: int
    stages: list[list[nn.Module]]  # for each layer, the modules that do its work and no other's
    heads_are_slices: bool = False  # of their layer, as in a slot stack
    tokenwise: list[nn.Module] = field(default_factory=list)  # may skip the tokens that texts share
    batching: Batching = "padded"
    entries: dict[int, nn.Module] = field(default_factory=dict)  # of the layers that are read as they go into a module
    layout: Layout = field(default_factory=Layout)
    start_token: int | None = None  # the one that the config names
    why_no_heads: str | None = None  # a sentence, if some layer has none
    attention_width: int = 0  # of the projections' outputs; 0 unless every block has one
    down_projections: list[nn.Module] = field(default_factory=list)  # of the MLPs; empty if those cannot be found
    mlp_width: int = 0

    @property
    def heads(self) -> int:
        """The most in a layer."""
        return max((shape.heads for shape in self.head_shapes.values()), default=0)

    @property
    def head_width(self) -> int:
        """That of the widest heads, or of a layer if there are none."""
        return max((shape.width for shape in self.head_shapes.values()), default=self.width)


def find_model_spec(model: Any) -> ModelSpec:
    """Refuses a model whose layers cannot be found with certainty. Modules that run more than once are given hooks."""
    if not hasattr(model, "main_input_name"):
        raise unsupported(model, "it is a part that transformers does not run as a model of its own")
    if model.main_input_name != "input_ids":
        raise unsupported(model, f"what it reads is not a text's tokens but {model.main_input_name!r}")
    config = model.config.get_text_config()
    vocabulary, positions = _vocabulary(model), _positions(model, config)
    texts = trial_texts(vocabulary, positions)
    trial = Trial(model, texts)
    stacks, stated = _stacks(model, trial), getattr(config, "num_hidden_layers", None)
    blocks, layout = _blocks(model, stacks, texts, stated)
    tokenwise = tokenwise_modules(model, [block.module for block in blocks])  # before anything leaves hooks on it
    ends, entries = _layers(model, blocks, stacks, texts, stated)
    *tokens, width = layout.arranged(blocks[0].input).shape
    heads, why_no_heads = _heads(blocks, tuple(tokens), config)
    projections = {layer: call for layer, (call, _) in heads.items()}
    flattened = [(math.prod(tokens),)] * (tokens[1] == len(texts[-1]))  # as in OPT
    downs = [call for block in blocks if (call := down_projection(block, [tuple(tokens), *flattened]))]
    mlp_width = _one_width([call.input for call in downs], len(blocks))
    causal, batching = _dependence(model, ends, projections, layout, trial, texts)
    if batching == "padded" and "longrope" in str(getattr(config, "rope_parameters", "")):
        batching = "unpadded"  # the longest text of a batch picks the frequencies, which no short trial shows
    hookable = Turns(trial, blocks)
    return ModelSpec(
        blocks=list(map(hookable, ends)),
        projections={layer: hookable(call) for layer, call in projections.items()},
        width=width,
        head_shapes={layer: shape for layer, (_, shape) in heads.items()},
        causal=causal,
        positions=positions and positions - layout.prefix,
        vocabulary=vocabulary,
        entries={layer: hookable(call) for layer, call in entries.items()},
        down_projections=list(map(hookable, downs)) if mlp_width else [],
        stages=[[] if hookable.ended else [block.module] for block in blocks],  # turns are counted as they run
        tokenwise=tokenwise if causal and batching == "padded" and not (hookable.ended or layout.prefix) else [],
        batching=batching,
        layout=layout,
        start_token=getattr(config, "bos_token_id", None),
        why_no_heads=why_no_heads,
        attention_width=_one_width([call.output for call in projections.values()], len(blocks)),
        mlp_width=mlp_width,
    )


def tokenwise_modules(model: Any, blocks: list[nn.Module]) -> list[nn.Module]:
    """None unless the family is known to look only back, and no hook or subclass can treat positions differently."""
    is_known = model.config.model_type in _TOKENWISE_FAMILIES
    if not (is_known and model.device.type == "cpu") or is_spread(model) or is_customised(model):
        return []
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        return []
    feeding: list[Any] = [block.mlp for block in blocks]
    within = {module for mlp in feeding for module in mlp.modules()}
    return feeding + [m for block in blocks for m in block.modules() if type(m) is FastLinear and m not in within]


def _vocabulary(model: Any) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (NotImplementedError, AttributeError) as error:
        raise unsupported(model, "it has no single table of token embeddings") from error


def _stacks(model: Any, trial: Trial) -> list[list[Call]]:
    """For each list of modules, the calls of its members, and of any that are of their classes in other lists."""
    lists = [set(own.children()) for own in model.modules() if isinstance(own, nn.ModuleList | nn.ModuleDict)]
    listed, ran = set[nn.Module]().union(*lists), [own for own in lists if any(map(trial.counts.get, own))]
    kinds = dict.fromkeys(frozenset(map(type, own)) for own in ran)
    alike = [{module for module in listed if type(module) in kind} for kind in kinds]
    # A list inside each block is part of a stack, and not one.
    own_lists = [own for own in ran if own not in alike and len(own) > 1]
    return [list(trial.root.outermost(members.__contains__)) for members in alike + own_lists]


def _blocks(
    model: Any, stacks: list[list[Call]], texts: list[list[int]], stated: int | None
) -> tuple[list[Call], Layout]:
    def rank(stack: list[Call]) -> tuple[bool, int, bool, int]:
        parts = [part for module in {call.module for call in stack} for part in module.modules()]
        weights = sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))
        return any(map(is_attention, parts)), weights, len(stack) == stated, len(parts)

    if not stacks:
        raise unsupported(model, "it does not call a list of blocks in turn")
    blocks = max(stacks, key=rank)
    shape, *others = {shape_of(part) for call in blocks for part in (call.input, call.output)}
    for batch, token in () if others or len(shape) < 3 else ((0, 1), (1, 0), (1, 2)):
        if token < len(shape) - 1 and shape[batch] == len(texts) and shape[token] >= len(texts[-1]):
            layout = Layout(batch, token)
            if shape[token] == len(texts[-1]):
                return blocks, layout
            # The text starts where two texts first differ. Any other positions come after it.
            first, second, _ = layout.arranged(blocks[0].input)
            return blocks, layout._replace(prefix=int((first != second).any(1).int().argmax()))
    raise unsupported(model, "its blocks do not each take and give a residual stream with one state for each token")


def _layers(
    model: Any, blocks: list[Call], stacks: list[list[Call]], texts: list[list[int]], stated: int | None
) -> tuple[list[Call], dict[int, Call]]:
    """The calls whose outputs are the layers, and by layer those whose inputs are, which then count instead.

    They are the blocks, unless a block's parts lie in several lists, or the stream is changed between two blocks.
    """
    if len(blocks) == stated != 1 and all(earlier.output is later.input for earlier, later in pairwise(blocks)):
        return blocks, {0: blocks[0]}
    again = Trial(model, texts, output_hidden_states=True)
    layers = [own for own in (getattr(again.result, "hidden_states", None) or ()) if isinstance(own, Tensor)]

    def is_layer(states: Any, number: int) -> bool:
        own = layers[number - 1] if number <= len(layers) else None
        return own is not None and shape_of(states) == own.shape and torch.equal(states.to(own), own)

    def missed(stack: list[Call]) -> list[int]:
        """The last hidden state may be normalised, and so tells nothing."""
        return [number for number, call in enumerate(stack[:-1], 1) if not is_layer(again.same(call).output, number)]

    # Most give layer 0 first. Recurrent models leave it out, and end with the last layer once more, normalised.
    starts_late = any(is_layer(again.same(call).input, 1) for call in blocks[1:2])
    layers = layers[:-1] if starts_late else layers[1:]
    ends = min((stack for stack in [blocks, *stacks] if len(stack) == len(blocks)), key=lambda own: len(missed(own)))
    entries = {number: blocks[number] for number in missed(ends)}
    if len(layers) == len(blocks) and all(is_layer(again.same(call).input, at) for at, call in entries.items()):
        return ends, {0: blocks[0]} | entries
    raise unsupported(model, "what leaves its blocks is not what it gives as its hidden states")


def _heads(
    blocks: list[Call], tokens: tuple[int, ...], config: Any
) -> tuple[dict[int, tuple[Call, HeadShape]], str | None]:
    """By layer, the output projection and the heads that it takes; and a sentence on the layers that are left out."""
    found, reasons = {}, dict[str, list[int]]()
    for layer, attentions in enumerate(map(attention_calls, blocks), 1):
        if len(attentions) != 1:
            reasons.setdefault("two attentions to a block" if attentions else "no attention", []).append(layer)
        elif own := output_projection(attentions[0], tokens, config):
            found[layer] = own
        else:
            reasons.setdefault("no linear projection of equal heads", []).append(layer)
    places = (reason + _in_layers(layers, len(blocks)) for reason, layers in reasons.items())
    return found, f"the model has {' and '.join(places)}" if reasons else None


def _in_layers(layers: list[int], count: int) -> str:
    return "" if len(layers) == count else f" in layer{'s' * (len(layers) > 1)} {str(layers)[1:-1]}"


def _one_width(states: list[Tensor], count: int) -> int:
    """0 unless there are `count` of them, and all are as wide."""
    return states[0].shape[-1] if len(states) == count and len({own.shape[-1] for own in states}) == 1 else 0


def _dependence(
    model: Any, ends: list[Call], projections: dict[int, Call], layout: Layout, together: Trial, texts: list[list[int]]
) -> tuple[bool, Batching]:
    """Whether a token's states ignore later tokens, and which batches leave them as they are."""
    text, rounding = texts[0], rounding_of(model)
    ends = ends if rounding < _MIN_CHANGE else ends[:_EARLY_LAYERS]

    def states(trial: Trial) -> list[Tensor]:
        """Each layer, and each layer's heads: [texts, tokens, width]."""
        found = [layout.arranged(trial.same(call).output) for call in ends]
        found += [trial.same(call).input for layer, call in projections.items() if layer <= len(ends)]
        return [own[:, layout.prefix :][:, : len(text)].to(model.device).float() for own in found]

    def first_text(batch: list[list[int]], pad: int = 0) -> list[Tensor]:
        return [own[0] for own in states(Trial(model, batch, ends[-1], pad))]

    def differ(some: Sequence[Tensor], others: Sequence[Tensor], roundings: float = 4) -> Tensor:
        least = max(_MIN_CHANGE, roundings * rounding)
        gaps = [(one - other).norm(dim=-1) > least * one.norm(dim=-1) for one, other in zip(some, others, strict=True)]
        return torch.stack(gaps).any(1)

    alone, (padded, continued, otherwise) = first_text([text]), zip(*states(together), strict=True)
    # In batches of one shape, equal inputs round alike. So those decide where a text alone differs only deep down.
    gaps = differ(continued, otherwise, 0.5), differ(alone, padded)
    signs = torch.cat([*gaps, *(call.input.any().to(model.device)[None] for call in projections.values())]).tolist()
    looks_ahead, changed, attends = signs[: len(alone)], signs[len(alone) : 2 * len(alone)], signs[2 * len(alone) :]
    if attends and not any(attends):  # checked here, so that the host waits for a GPU only once
        raise unsupported(model, f"its attention gives only zeros on {model.device.type}, where it lacks its kernel")
    if not any(changed):
        return not any(looks_ahead), "padded"
    if differ(padded, first_text([text, *(own[::-1] for own in texts[1:])])).any():
        return not (any(looks_ahead) and differ(first_text(texts[1:2]), first_text(texts[2:])).any()), "single"
    early = (
        own for own, at in zip(changed, [*range(1, len(ends) + 1), *projections], strict=False) if at <= _EARLY_LAYERS
    )
    reads_padding = any(early) or differ(padded, first_text(texts, pad=texts[1][-1])).any()
    if not reads_padding:
        return not any(looks_ahead), "padded"
    # A model may look only back while it has padding to mask, and both ways when it has none.
    continued, otherwise = zip(*states(Trial(model, texts[1:], ends[-1])), strict=True)
    return not differ(continued, otherwise, 0.5).any(), "unpadded"


def _positions(model: Any, config: Any) -> int | None:
    names = "max_position_embeddings", "max_encoder_position_embeddings", "max_target_positions", "max_seq_len"
    stated = (getattr(config, name, None) for name in names)
    positions = next((own for own in stated if isinstance(own, int) and own > 0), None)
    for table in model.modules():
        if getattr(table, "padding_idx", None) is None or table is model.get_input_embeddings():
            continue
        if shape_of(getattr(table, "weight", None))[:1] == (positions,):
            # RoBERTa and its kin count positions from just past the padding index.
            return int(len(table.weight) - table.padding_idx - 1)
    return positions
