"""One rule that finds the blocks and the heads of any transformers model.

The blocks are the largest list of `num_hidden_layers` modules that each hold an attention module.
A block's output projection is the last linear map that its attention module runs.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lingprobe.errors import InputError
from lingprobe.models.distinct_tokens import tokenwise_modules

# Which texts can share a batch and still get the states that they get alone: any, those of one length, or none.
Batching = Literal["padded", "unpadded", "single"]


@dataclass(frozen=True)
class Anatomy:
    blocks: list[nn.Module]
    projections: list[nn.Module]
    width: int
    heads: int
    head_width: int
    causal: bool
    positions: int | None  # the longest input that the weights allow
    vocabulary: int
    stages: list[list[nn.Module]]  # for each layer, the modules that do its work
    heads_are_slices: bool = False  # of their layer, as in a slot stack
    tokenwise: list[nn.Module] = field(default_factory=list)  # may skip the tokens that texts share
    batching: Batching = "padded"
    entry: nn.Module | None = None  # what layer 0 goes into, where that is not the first of `blocks`
    start_token: int | None = None  # the one that the config names


def find_anatomy(model: Any) -> Anatomy:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise _unsupported(model, "it is an encoder-decoder")
    blocks = _find_blocks(model, getattr(config, "num_hidden_layers", None))
    heads = getattr(config, "num_attention_heads", None)
    if model.main_input_name != "input_ids" or not blocks or not isinstance(heads, int):
        raise _unsupported(model, "it is not a stack of blocks that each attend over text")
    attentions = [_attention_modules(block)[0] for block in blocks]
    projections, joined_width = _trace_projections(model, attentions, config.hidden_size)
    if joined_width % heads:
        raise _unsupported(model, f"its output projections do not take {heads} equal heads")
    causal = _is_causal(config, attentions[0])
    return Anatomy(
        blocks=blocks,
        projections=projections,
        width=config.hidden_size,
        heads=heads,
        head_width=joined_width // heads,
        causal=causal,
        positions=_positions(model, config),
        vocabulary=len(model.get_input_embeddings().weight),
        stages=[[block] for block in blocks],
        tokenwise=tokenwise_modules(model, blocks) if causal else [],
        start_token=getattr(config, "bos_token_id", None),
    )


def _unsupported(model: Any, reason: str) -> InputError:
    return InputError(f"unsupported architecture {type(model).__name__}: {reason}")


def _attention_modules(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if "Attention" in type(module).__name__]


def _find_blocks(model: nn.Module, count: int | None) -> list[nn.Module]:
    stacks = [
        list(stack)
        for stack in model.modules()
        if isinstance(stack, nn.ModuleList) and len(stack) == count and all(map(_attention_modules, stack))
    ]
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack[0].parameters()), default=[])


def _trace_projections(model: Any, attentions: list[nn.Module], width: int) -> tuple[list[nn.Module], int]:
    """Run a few tokens and watch. Returns the projections and the width of their input."""
    batch, length = 2, 3
    calls: list[tuple[nn.Module, torch.Size, torch.Size]] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((module, inputs[0].shape, output.shape))

    linears = [
        {module for module in attention.modules() if getattr(getattr(module, "weight", None), "ndim", 0) == 2}
        for attention in attentions
    ]
    with ExitStack() as hooks, torch.no_grad():
        for module in set().union(*linears):
            hooks.enter_context(module.register_forward_hook(record))
        tokens = torch.zeros(batch, length, dtype=torch.long, device=model.device)
        try:
            model(input_ids=tokens, attention_mask=torch.ones_like(tokens))
        except (TypeError, ValueError, AttributeError) as error:
            raise _unsupported(model, f"it does not run on tokens alone ({error})") from error
    traces = [[call for call in calls if call[0] in own] for own in linears]
    if any(len(trace) < 2 for trace in traces):
        raise _unsupported(model, "its attention has no linear output projection")
    projections, inputs, outputs = zip(*(trace[-1] for trace in traces), strict=True)
    joined_width = inputs[0][-1]
    if set(inputs) != {(batch, length, joined_width)} or set(outputs) != {(batch, length, width)}:
        raise _unsupported(model, "its output projections do not all map [batch, token, heads] to the layer")
    return list(projections), joined_width


def _is_causal(config: Any, attention: nn.Module) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if flags := [module.is_causal for module in attention.modules() if hasattr(module, "is_causal")]:
        return any(flags)
    return getattr(config, "is_decoder", False) or config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _positions(model: Any, config: Any) -> int | None:
    positions: int | None = getattr(config, "max_position_embeddings", None)
    for table in model.modules():
        is_position_table = isinstance(table, nn.Embedding) and table is not model.get_input_embeddings()
        if is_position_table and table.num_embeddings == positions and table.padding_idx is not None:
            # RoBERTa and its kin count positions from just past the padding index.
            return int(table.num_embeddings - table.padding_idx - 1)
    return positions
