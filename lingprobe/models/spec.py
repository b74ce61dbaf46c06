"""Where a transformers model's blocks, heads and MLPs are.

One rule finds them in any family, and is checked by running the model on a few tokens. The blocks are the largest list
of `num_hidden_layers` modules with attention modules in them. A block's output projection is the last linear map that
its attention module runs, and its down projection the last of those outside that module.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lingprobe.models.working_copy import FastLinear, body_of, is_customised, is_spread
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision

_TRIAL_LENGTH = 4
_MIN_CHANGE = 1e-4  # relative to a token's state
# Deeper down, rounding can grow until it looks like a real change: in 16 bits, and in Pythia even in 32.
_EARLY_LAYERS = 2

# Which texts can share a batch and still get the states that they get alone: any, those of one length, or none.
Batching = Literal["padded", "unpadded", "single"]

# These tell their attention function everything that shapes it. Others may hide biases or masks that would be
# lost without a trace, so a family is listed only once it is tested against its own attention.
_STEERABLE_FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")


@dataclass(frozen=True)
class ModelSpec:
    """Where a model's layers and heads are, how large they are, and how its texts may be batched."""

    blocks: list[nn.Module]  # their outputs are the layers
    projections: list[nn.Module]  # their inputs are the heads; empty if those cannot be found, or cannot be edited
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
    why_no_heads: str | None = None  # for a model of which only the layers can be probed
    down_projections: list[nn.Module] = field(default_factory=list)  # of the MLPs; empty if those cannot be found
    mlp_width: int = 0


def find_model_spec(model: Any) -> ModelSpec:
    """Refuses a model whose layers cannot be found with certainty."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise _unsupported(model, "it is an encoder-decoder")
    stacks = _stacks(model, getattr(config, "num_hidden_layers", None))
    attending = [
        stack for stack in stacks if any(map(_is_attention, (part for own in stack for part in own.modules())))
    ]
    heads = getattr(config, "num_attention_heads", None)
    if model.main_input_name != "input_ids" or not attending or not isinstance(heads, int):
        raise _unsupported(model, "it is not a stack of blocks that each attend over text")
    vocabulary, positions = _vocabulary(model), _positions(model, config)
    texts = _trial_texts(vocabulary, positions)
    linears = {block: _attention_maps(block, heads) for block in chain(*attending)}
    others = {block: _maps_outside_attention(block) for block in linears}
    together = _run_trial(model, texts, list(chain(*stacks, *linears.values(), *others.values())))
    # A vision tower may be as deep and larger, but it does not run.
    blocks = max(attending, key=lambda own: (own[0] in together.calls, sum(p.numel() for p in own[0].parameters())))
    tokenwise = tokenwise_modules(model, blocks)  # now, since asking for hidden states leaves hooks on the model
    shape = len(texts), len(texts[-1]), config.hidden_size
    ends = _layer_ends(model, blocks, stacks, together, texts, shape)
    projections, obstacle = _projections([linears[block] for block in blocks], together, shape, heads)
    joined_width = together.calls[projections[0]].input.shape[-1] if projections else config.hidden_size
    down_projections, mlp_width = _down_projections([others[block] for block in blocks], together, shape)
    causal, batching = _dependence(model, ends, projections, together, texts)
    if batching == "padded" and "longrope" in str(getattr(config, "rope_parameters", "")):
        batching = "unpadded"  # the longest text of a batch picks the frequencies, which no short trial shows
    return ModelSpec(
        blocks=ends,
        projections=projections,
        width=config.hidden_size,
        heads=heads,
        head_width=joined_width // heads,
        causal=causal,
        positions=positions,
        vocabulary=vocabulary,
        stages=[[block] for block in blocks],
        tokenwise=tokenwise if causal and batching == "padded" else [],
        batching=batching,
        entry=None if ends is blocks else blocks[0],
        start_token=getattr(config, "bos_token_id", None),
        why_no_heads=obstacle and str(_unsupported(model, obstacle)),
        down_projections=down_projections,
        mlp_width=mlp_width,
    )


def is_known_causal(config: Any) -> bool:
    return config.model_type in _STEERABLE_FAMILIES and not _attends_both_ways(config)


def require_steerable(config: Any) -> None:
    if _attends_both_ways(config):
        raise InputError("the model is configured for bidirectional attention, but steering takes a causal one")
    if not is_known_causal(config):
        raise InputError(
            f"unsupported architecture {config.model_type}: steering takes causal {', '.join(_STEERABLE_FAMILIES)}"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise InputError(f"unsupported architecture: {kind} rotary positions depend on the rest of the batch")


def _attends_both_ways(config: Any) -> bool:
    return getattr(config, "is_causal", None) is False or bool(getattr(config, "use_bidirectional_attention", False))


def tokenwise_modules(model: Any, blocks: list[nn.Module]) -> list[nn.Module]:
    """None unless the family is known to look only back, and no hook or subclass can treat positions differently."""
    if not (is_known_causal(model.config) and model.device.type == "cpu") or is_spread(model) or is_customised(model):
        return []
    if not all(getattr(module, "is_causal", True) for module in model.modules()):
        return []
    feeding: list[Any] = [block.mlp for block in blocks]
    within = {module for mlp in feeding for module in mlp.modules()}
    return feeding + [m for block in blocks for m in block.modules() if type(m) is FastLinear and m not in within]


class _Call(NamedTuple):
    input: Any
    output: Any


_NOT_CALLED = _Call(None, None)


class _Trial(NamedTuple):
    calls: dict[nn.Module, _Call]  # each module's last, in the order in which those ended
    repeated: set[nn.Module]  # those that ran more than once
    result: Any


class _Enough(Exception):
    """Ends a trial early."""


def _unsupported(model: Any, reason: str) -> InputError:
    return InputError(f"unsupported architecture {type(body_of(model)).__name__}: {reason}")


def _stacks(model: nn.Module, count: int | None) -> list[list[nn.Module]]:
    return [list(own) for own in model.modules() if isinstance(own, nn.ModuleList) and count and len(own) == count]


def _is_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__


def _attention_maps(block: nn.Module, heads: int) -> list[nn.Module]:
    """The linear maps of a block's attention. A block may be named after its attention and still hold an MLP."""
    attention = next(filter(_is_attention, list(block.modules())[1:]), None)
    if getattr(attention, "num_heads", heads) != heads:  # some kinds of block have a count of their own
        return []
    parts = attention.modules() if attention is not None else block.children() if _is_attention(block) else ()
    return list(filter(_is_linear, parts))


def _maps_outside_attention(block: nn.Module) -> list[nn.Module]:
    """The outermost, so that an adapter counts with the map that it wraps. None if experts or a convolution join in."""
    inside = {part for own in list(block.modules())[1:] if _is_attention(own) for part in own.modules()}
    parts = [part for part in block.modules() if part not in inside]
    if not inside or any(weight.ndim > 2 for part in parts for weight in part.parameters(recurse=False)):
        return []
    maps = list(filter(_is_linear, parts))
    wrapped = {part for own in maps for part in own.modules() if part is not own}
    return [own for own in maps if own not in wrapped]


def _is_linear(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2


def _vocabulary(model: Any) -> int:
    try:
        return len(model.get_input_embeddings().weight)
    except (NotImplementedError, AttributeError) as error:
        raise _unsupported(model, "it has no single table of token embeddings") from error


def _trial_texts(vocabulary: int, positions: int | None) -> list[list[int]]:
    """A short text, and two longer ones that start alike for as long as it is.

    Their length is odd, which shows a model that pads its input to a multiple of its window. The tokens are from
    the middle of the vocabulary, since special ones lie at its ends.
    """
    length = max(min(_TRIAL_LENGTH, (positions or 2 * _TRIAL_LENGTH) // 2), 2)
    tokens = [(vocabulary // 3 + place) % vocabulary for place in range(4 * length)]
    short, start, first, second = (tokens[part * length :][:length] for part in range(4))
    return [short, start + first[1:], start + second[1:]]


def _run_trial(
    model: Any,
    texts: list[list[int]],
    watched: Sequence[nn.Module],
    last: nn.Module | None = None,
    pad: int = 0,
    **options: Any,
) -> _Trial:
    """Padded as a batch of windows is, and only as far as the module `last`."""
    calls: dict[nn.Module, _Call] = {}
    repeated: set[nn.Module] = set()

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if calls.pop(module, None):
            repeated.add(module)
        first_output = output[0] if isinstance(output, tuple | list) else output
        calls[module] = _Call(args[0] if args else kwargs.get("hidden_states"), first_output)
        if module is last:
            raise _Enough

    options |= {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    longest = max(map(len, texts))
    rows = [
        [[*own, *[pad] * (longest - len(own))], [int(place < len(own)) for place in range(longest)]] for own in texts
    ]
    tokens, mask = torch.tensor(rows, device=model.device).transpose(0, 1).contiguous()
    with ExitStack() as hooks, torch.no_grad(), full_precision(model.device):
        for module in dict.fromkeys(watched):
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        try:
            return _Trial(calls, repeated, model(input_ids=tokens, attention_mask=mask, **options))
        except _Enough:
            return _Trial(calls, repeated, None)
        except (torch.OutOfMemoryError, InputError):
            raise
        except Exception as error:  # a model that wants more than tokens may fail in any way
            cause = str(error).strip().partition("\n")[0]
            raise _unsupported(model, f"it does not run on tokens alone ({cause})") from error


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(getattr(value, "shape", ()))


def _projections(
    linears: list[list[nn.Module]], trial: _Trial, shape: tuple[int, ...], heads: int
) -> tuple[list[nn.Module], str | None]:
    """Each block's output projection; or none, and the reason."""
    traces = [[module for module in trial.calls if module in own] for own in map(set, linears)]
    if any(len(trace) < 2 for trace in traces):
        return [], f"not every block has {heads} attention heads that end in a linear projection"
    projections = [trace[-1] for trace in traces]
    (inputs, outputs), *others = {tuple(map(_shape, trial.calls[projection])) for projection in projections}
    if others or inputs[:-1] != shape[:-1] or inputs[-1] % heads or outputs != shape:
        return [], f"its output projections do not all map {heads} equal heads to the layer"
    return projections, None


def _down_projections(
    linears: list[list[nn.Module]], trial: _Trial, shape: tuple[int, ...]
) -> tuple[list[nn.Module], int]:
    """Each block's, and the width that they take; or none, unless every block's maps form one dense MLP.

    In that, one or two maps turn the same input into the hidden units and any gates, and the last turns those back.
    """
    found, widths = [], set[int]()
    tokens = shape[:-1], (shape[0] * shape[1],)  # OPT flattens them
    for maps in linears:
        trace = [module for module in trial.calls if module in maps]
        if len(trace) != len(maps) or len(trace) not in (2, 3) or trial.repeated.intersection(trace):
            return [], 0
        *ups, down = (trial.calls[module] for module in trace)
        rows, hidden = _shape(down.input)[:-1], _shape(down.input)[-1:]
        if rows not in tokens or not _shape(ups[0].input) == _shape(down.output) == (*rows, shape[-1]):
            return [], 0
        widened = (*rows, *hidden), (*rows, 2 * hidden[0])  # one map may give both the units and their gates
        if any(up.input is not ups[0].input or _shape(up.output) not in widened for up in ups):
            return [], 0
        found.append(trace[-1])
        widths.update(hidden)
    return (found, widths.pop()) if len(widths) == 1 else ([], 0)


def _layer_ends(
    model: Any,
    blocks: list[nn.Module],
    stacks: list[list[nn.Module]],
    trial: _Trial,
    texts: list[list[int]],
    shape: tuple[int, ...],
) -> list[nn.Module]:
    """The modules whose outputs are the layers. They are the blocks, unless a block's parts lie in several lists."""
    calls = [trial.calls.get(block, _NOT_CALLED) for block in blocks]
    if trial.repeated.intersection(blocks):
        raise _unsupported(model, "it runs some blocks more than once, so a layer has no single output")
    if any(_shape(part) != shape for call in calls for part in call):
        raise _unsupported(model, "its blocks do not each take and give one [batch, token, width] residual stream")
    if len(blocks) > 1 and all(earlier.output is later.input for earlier, later in pairwise(calls)):
        return blocks
    # Something happens between the blocks, so the model has to say what its layers are.
    again = _run_trial(model, texts, list(chain(*stacks)), output_hidden_states=True)
    layers = (getattr(again.result, "hidden_states", None) or ())[1:]

    def matches(stack: list[nn.Module]) -> int:
        pairs = zip((again.calls.get(module, _NOT_CALLED).output for module in stack), layers, strict=False)
        return sum(_shape(own) == _shape(layer) and torch.equal(own.to(layer), layer) for own, layer in pairs)

    ends = max([blocks, *stacks], key=matches)
    # The last hidden state may be normalised, and so tells nothing.
    if matches(ends) < len(blocks) - 1:
        raise _unsupported(model, "what leaves its blocks is not what it gives as its hidden states")
    return ends


def _dependence(
    model: Any, ends: list[nn.Module], projections: list[nn.Module], together: _Trial, texts: list[list[int]]
) -> tuple[bool, Batching]:
    """Whether a token's states ignore later tokens, and which batches leave them as they are."""
    depth = len(ends) if model.dtype.itemsize > 2 else min(len(ends), _EARLY_LAYERS)
    text, ends, projections = texts[0], ends[:depth], projections[:depth]

    def states(trial: _Trial) -> list[Tensor]:
        """The layers and the heads, each [texts, layers, tokens, width]."""
        kinds = [trial.calls[own].output for own in ends], [trial.calls[own].input for own in projections]
        stacked = (torch.stack([own.to(model.device) for own in kind], 1) for kind in kinds if kind)
        return [kind[:, :, : len(text)].float() for kind in stacked]

    def first_text(batch: list[list[int]], pad: int = 0) -> list[Tensor]:
        return [kind[0] for kind in states(_run_trial(model, batch, ends + projections, ends[-1], pad))]

    def differ(some: Sequence[Tensor], others: Sequence[Tensor], roundings: float = 4) -> Tensor:
        """For each layer."""
        least = max(_MIN_CHANGE, roundings * torch.finfo(model.dtype).eps)
        gaps = [(one - other).norm(dim=-1) > least * one.norm(dim=-1) for one, other in zip(some, others, strict=True)]
        return torch.stack(gaps).any((0, 2))

    alone, (padded, continued, otherwise) = first_text([text]), zip(*states(together), strict=True)
    # In batches of one shape, equal inputs round alike. So those decide where a text alone differs only deep down.
    looks_ahead, changed = torch.stack([differ(continued, otherwise, 0.5), differ(alone, padded)]).tolist()
    if not any(changed):
        return not any(looks_ahead), "padded"
    if differ(padded, first_text([text, *(own[::-1] for own in texts[1:])])).any():
        return not differ(first_text(texts[1:2]), first_text(texts[2:])).any(), "single"
    reads_padding = any(changed[:_EARLY_LAYERS]) or differ(padded, first_text(texts, pad=texts[1][-1])).any()
    return not any(looks_ahead), "unpadded" if reads_padding else "padded"


def _positions(model: Any, config: Any) -> int | None:
    positions: int | None = getattr(config, "max_position_embeddings", None)
    for table in model.modules():
        is_position_table = isinstance(table, nn.Embedding) and table is not model.get_input_embeddings()
        if is_position_table and table.num_embeddings == positions and table.padding_idx is not None:
            # RoBERTa and its kin count positions from just past the padding index.
            return int(table.num_embeddings - table.padding_idx - 1)
    return positions
