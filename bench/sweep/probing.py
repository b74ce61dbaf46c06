"""What probing reads of a model, against what the model says of itself, one text at a time.

Nothing here uses lingprobe's rule for finding things. The layers are the model's `hidden_states`. The heads are the
inputs of the maps that transformers names as output projections, and as many as its `attentions` have.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from lingprobe import InputError
from lingprobe.data.sentence import whole_text
from lingprobe.models.capture import HookPoint, capture
from lingprobe.models.interventions import Head, replacing, run_variants
from lingprobe.models.loading import LanguageModel, open_model
from lingprobe.models.tokenization import EncodedText, Window, encode

# Of different lengths, with a shared start, and one longer than a sliding window.
_TEXTS = "The river was high that year , and the road to the town was closed .", "The river was low .", "It is"
_PROJECTION = re.compile(
    r"(?i)(att|mixer|temporal_block|layer\.0)[^ ]*\."
    r"(o|o_proj|out_proj|c_proj|dense|out_lin|wo|out|attention_out|proj|output)(\.linear)?$"
)
_TOLERANCE = 2e-3  # as a share of a token's state


def check(model: Any, tokenizer: Any, dtype: str | None = None) -> str:
    """Returns what was probed. Raises `InputError` for a refusal, and `AssertionError` for a wrong value."""
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    opened = open_model((model, tokenizer), "cpu", dtype, with_loss=True)
    spec, layers = opened.spec, range(len(opened.spec.blocks) + 1)
    text = encode(list(map(whole_text, _TEXTS)), tokenizer, spec, "every")
    found = capture(opened.network, spec, text, layers)
    if loaded := _saved_and_opened(model, tokenizer, dtype):
        _require_close(capture(loaded.network, loaded.spec, text, layers).layers, found.layers, "a loaded layer")
    assert all(torch.equal(own, before[name]) for name, own in model.state_dict().items()), "the model was changed"
    for window in text.windows:
        own, tokens = _own_run(model, window), partial(_at_tokens, window, spec.layout.prefix)
        _check_layers(found.layers[window.rows], [tokens(states) for states in own.layers], list(map(tokens, own.last)))
        places = _places(found.heads[window.rows], opened, list(map(tokens, own.projected)))
    _check_causality(model, text.windows[0], opened)
    if places:
        _check_ablation(model, opened, text, places[-1])
    counts = _head_counts(model, text.windows[0])
    ours = [shape.heads for shape in spec.head_shapes.values()]
    if ours and counts and ours != counts:
        remaining = iter(counts)
        assert len(ours) < len(counts), f"heads {ours}, but it has {counts}"
        assert all(count in remaining for count in ours), f"heads {ours}, but it has {counts}"
    return "layers and heads" if ours else f"layers only: {spec.why_no_heads}"


def runs_on_tokens(model: Any) -> bool:
    try:
        _forward(model, list(range(100, 111)))
    except Exception:
        return False
    return True


def _saved_and_opened(model: Any, tokenizer: Any, dtype: str | None) -> LanguageModel | None:
    """None where transformers itself cannot load what it saved."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        try:
            return open_model(folder, "cpu", dtype)
        except InputError as refusal:
            with suppress(RuntimeError):
                if not type(model).from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]:
                    raise refusal
    return None


class _Run(NamedTuple):
    layers: list[Tensor]  # all but the last
    last: list[Tensor]  # what that may be, since some models give it only after their final norm
    projected: list[Tensor]  # the inputs of the projections, in order
    result: Any


@torch.no_grad()
def _forward(model: Any, token_ids: list[int], **options: Any) -> Any:
    tokens = torch.tensor([token_ids])
    if model.config.is_encoder_decoder or model.config.model_type == "diffusion_gemma":
        model = model.get_encoder()
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options | _no_cache(model))


def _no_cache(model: Any) -> dict[str, bool]:
    return {"use_cache": False} if hasattr(model, "can_generate") and model.can_generate() else {}


def _own_run(model: Any, window: Window, zeroed: tuple[int, int] | None = None) -> _Run:
    """`zeroed` is the number of a projection's call, and how many of its last inputs are set to zero."""
    projected, normed, blocks = list[Tensor](), list[Tensor](), list[tuple[Tensor, Tensor]]()

    def project(module: Any, args: tuple[Tensor, ...]) -> Any:
        projected.append(joined := args[0].clone())
        if zeroed and zeroed[0] == len(projected) - 1:
            joined[..., -zeroed[1] :] = 0
        return joined, *args[1:]

    def after_block(module: Any, args: Any, kwargs: Any, output: Any) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        blocks.append((given, (output if isinstance(output, Tensor) else output[0]).clone()))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if _PROJECTION.search(name) and hasattr(module, "weight"):
                hooks.enter_context(module.register_forward_pre_hook(project))
            if isinstance(module, GradientCheckpointingLayer):
                hooks.enter_context(module.register_forward_hook(after_block, with_kwargs=True))
            elif "Norm" in type(module).__name__:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: normed.extend(args[:1])))
        result = _forward(model, window.token_ids, output_hidden_states=True)
    layers = [own if isinstance(own, Tensor) else own[0] for own in getattr(result, "hidden_states", None) or ()]
    if blocks and (not layers or (layers[0].shape == blocks[0][1].shape and torch.equal(layers[0], blocks[0][1]))):
        layers = [blocks[0][0], *(layers[:-1] or (output for _, output in blocks))]  # it leaves out layer 0, or all
    assert layers, "it gives no hidden states to compare with"
    return _Run(layers[:-1], [layers[-1], *normed[-3:], *(output for _, output in blocks[-1:])], projected, result)


def _at_tokens(window: Window, prefix: int, states: Tensor) -> Tensor:
    """[rows, width], from the states of one text, however its model orders their axes."""
    count = len(window.token_ids)
    places = [(axis, skipped) for skipped in (0, prefix) for axis in range(states.ndim - 1)]
    exact = [(axis, skipped) for axis, skipped in places if states.shape[axis] == count + skipped]
    if not exact and (states.ndim < 3 or states.shape[1] < count):
        return states.new_zeros(0)
    axis, skipped = exact[-1] if exact else (1, 0)  # padded to fill a window
    return states.movedim(axis, 0).flatten(1)[[skipped + span[0] for span in window.spans]]


def _is_close(found: Tensor, own: Tensor) -> bool:
    return found.shape == own.shape and bool(((found - own).norm(dim=-1) <= _TOLERANCE * own.norm(dim=-1)).all())


def _require_close(found: Tensor, own: Tensor, what: str) -> None:
    assert _is_close(found, own), f"{what} differs from the model's own"


def _check_layers(found: Tensor, layers: list[Tensor], last: list[Tensor]) -> None:
    assert found.shape[1] == len(layers) + 1, f"{found.shape[1]} layers, but it has {len(layers) + 1}"
    for number, own in enumerate(layers):
        _require_close(found[:, number], own, f"layer {number}")
    assert any(_is_close(found[:, -1], own) for own in last), "the last layer differs from the model's own"


def _places(found: Tensor, opened: LanguageModel, projected: list[Tensor]) -> list[int]:
    """For each layer's heads, the call of a projection that took them. Each comes after the last."""
    places, remaining = [], iter(enumerate(projected))
    for heads, (layer, (count, width)) in zip(found.unbind(1), opened.spec.head_shapes.items(), strict=True):
        joined = heads[:, :count, :width].flatten(1)
        place = next((number for number, own in remaining if _is_close(joined, own)), None)
        assert place is not None, f"the heads of layer {layer} differ from the model's own"
        places.append(place)
    return places


def _check_causality(model: Any, window: Window, opened: LanguageModel) -> None:
    other = window._replace(token_ids=[*window.token_ids[:-1], window.token_ids[-1] + 1])
    first, second = (_at_tokens(window, opened.spec.layout.prefix, _own_run(model, w).last[0]) for w in (window, other))
    is_causal = torch.allclose(first[:-1], second[:-1], atol=1e-5)
    assert opened.spec.causal == is_causal, f"it is {'not ' * (not is_causal)}causal, and was taken for the opposite"


def _check_ablation(model: Any, opened: LanguageModel, text: EncodedText, place: int) -> None:
    """The last head of all is cut in the second of two variants, which reuses what the first made of lower layers."""
    spec = opened.spec
    layer, shape = max(spec.head_shapes.items())
    edits = [lambda _, h=h: replacing(spec, Head(layer, h), torch.zeros(())) for h in (1, shape.heads)]
    points = [HookPoint(len(spec.blocks))]
    found = run_variants(opened, text, edits, layer, points, opened.loss, lambda rows: None, uniform=True)
    for window in text.windows:
        own = _own_run(model, window, (place, shape.width))
        lasts: Iterator[Tensor] = (_at_tokens(window, spec.layout.prefix, states) for states in own.last)
        assert any(_is_close(found.layers[window.rows, 1, 0], last) for last in lasts), "an ablated layer differs"
        if opened.loss is not None:
            logits = own.result.logits[0, -len(window.token_ids) : -1].double()
            loss = functional.cross_entropy(logits, torch.tensor(window.token_ids[1:]), reduction="sum")
            _require_close(found.losses[window.rows[0], 1:], loss[None], "the loss without a head")


def _head_counts(model: Any, window: Window) -> list[int]:
    """Of each attention that gives its weights."""
    model.set_attn_implementation("eager")
    attentions = getattr(_forward(model, window.token_ids, output_attentions=True), "attentions", None) or ()
    is_square = (own for own in attentions if isinstance(own, Tensor) and own.ndim == 4)
    return [own.shape[1] for own in is_square if own.shape[2] >= len(window.token_ids)]
