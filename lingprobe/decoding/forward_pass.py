"""A forward pass of a model's copy, in which every attention module hands its queries, keys and values to us.

`require_own_output` checks that this way of running the model gives the model's own output.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lingprobe.decoding.kv_cache import Attention, attend_to_texts
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, Scoring, attend, full_precision

_IMPLEMENTATION = "lingprobe"
# Hooks ban tokens with -inf, of which a divergence would make NaN.
_MIN_LOGIT = -1e4
# Not an argument of the pass, since a user's `forward` may hand on only the arguments that it knows.
_attention: ContextVar[Attention] = ContextVar("attention")

TOLERANCE = 2e-3  # of `distance`, for the rounding of fp32
_TRIAL_WINDOW = 3
_MIN_LOG_PROBABILITY = -50.0  # lest a banned token outweigh all the others
_COLUMNS_AT_ONCE = 8192
_NARROW = torch.float16, torch.bfloat16


class Output(NamedTuple):
    hidden: Tensor  # [rows, tokens, width], after the final norm, in the model's dtype
    logits: Tensor | None  # those of a customised model, if they were asked for


class _HaveStates(Exception):
    """Ends a pass before the language-model head."""


class ForwardPass:
    """A customised model is called as its user calls it. Of any other, the head runs only on the positions wanted."""

    def __init__(self, model: Any, is_customised: bool) -> None:
        from transformers import AttentionInterface, PreTrainedModel

        AttentionInterface.register(_IMPLEMENTATION, _attend)
        self.model, self.is_customised = model, is_customised
        self.body: Any = next(m for m in model.modules() if isinstance(m, PreTrainedModel) and m.base_model is m)
        if not (lists := [part for part in self.body.children() if isinstance(part, torch.nn.ModuleList)]):
            raise InputError("unsupported architecture: the model's blocks are not in an nn.ModuleList")
        self.blocks = lists[0]
        # A module's own `layer_idx` goes stale when blocks are deleted or reordered.
        for layer, block in enumerate(self.blocks):
            for module in block.modules():
                vars(module)["_cache_layer"] = layer
        self._own_implementation, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
        self._hook_lock = threading.RLock()  # a hook on the body would see other threads' passes too
        # A family that has no such setting ignores it in a config.
        has_cap = hasattr(type(model.config), "final_logit_softcapping")
        self._softcap = model.config.final_logit_softcapping if has_cap else None

    def __call__(self, inputs: Tensor, positions: Tensor, attention: Attention, with_logits: bool = False) -> Output:
        """`inputs` are tokens, [rows, tokens], or embeddings."""
        options = {"position_ids": positions, "use_cache": False, "return_dict": True}
        # A hook may edit the result in place, which autograd forbids for a view that a custom function returns.
        previous = _attention.set((lambda *parts: attention(*parts).clone()) if self.is_customised else attention)
        try:
            if self.is_customised:
                return self._call_whole_model(inputs, options, with_logits)
            return Output(self.body(inputs_embeds=self.embedded(inputs), **options).last_hidden_state, None)
        finally:
            _attention.reset(previous)

    def embedded(self, inputs: Tensor) -> Tensor:
        return inputs if inputs.is_floating_point() else self.model.get_input_embeddings()(inputs)

    def logits(self, output: Output, *index: Tensor) -> Tensor:
        """In fp32, at these rows and positions, or at all."""
        if output.logits is not None:
            return output.logits[index].float().clamp_min(_MIN_LOGIT)
        logits = self.model.get_output_embeddings()(output.hidden[index] if index else output.hidden).float()
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    @contextmanager
    def own_attention(self) -> Iterator[None]:
        """Meanwhile `model` attends as it did for its user, in a form that takes fp32 and applies any soft cap."""
        config, own = self.model.config, self._own_implementation
        own = "sdpa" if "flash" in str(own) or own == "flex_attention" else own
        is_capped = getattr(config, "attn_logit_softcapping", None)
        config._attn_implementation = "eager" if own == "sdpa" and is_capped else own
        try:
            yield
        finally:
            config._attn_implementation = _IMPLEMENTATION

    def _call_whole_model(self, inputs: Tensor, options: dict[str, Any], with_logits: bool) -> Output:
        states: list[Tensor] = []

        def keep(module: Any, arguments: Any, output: Any) -> None:
            states.append(output[0])
            if not with_logits:
                raise _HaveStates

        given = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        given["attention_mask"] = inputs.new_ones(inputs.shape[:2], dtype=torch.long)
        logits = None
        with self._hook_lock, self.body.register_forward_hook(keep), suppress(_HaveStates):
            logits = self.model(**given, **options).logits
        return Output(states[-1], logits)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls. It builds no mask for an attention that it does not know: lengths do that job."""
    if attention_mask is not None:
        raise InputError("unsupported architecture: a hook or a subclass gives the attention a mask of its own")
    # transformers' masks take their window from the config, whatever the module noted when it was made.
    window = options.get("sliding_window") and (
        getattr(module.config, "sliding_window", 0) or options["sliding_window"]
    )
    scoring = Scoring(float(options["scaling"]), window or 0, float(options.get("softcap") or 0))
    return _attention.get()(module._cache_layer, query, key, value, scoring).to(query.dtype), None


def require_own_output(plain: ForwardPass, length: int) -> None:
    """Decoding the last of `length` tokens over a cache, in a batch, must give what the model gives for the text."""
    model = plain.model
    tokens = trial_tokens(model, length)[None]
    try:
        with in_fp32(model), nullcontext() if plain.is_customised else _short_window(model.config):
            found, expected = _decoded_log_probabilities(plain, tokens), _own_log_probabilities(plain, tokens)
            error = distance(found, expected)
            # A hook that adds noise does not agree with itself either.
            is_wrong = error > TOLERANCE and error > 3 * distance(_own_log_probabilities(plain, tokens), expected)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # a user's code can raise anything
        raise InputError(
            f"unsupported architecture: the model's forward, with its hooks, fails on {length} trial tokens, whole or "
            f"one at a time ({type(failure).__name__}: {failure})"
        ) from failure
    if is_wrong:
        raise InputError(
            f"unsupported architecture: on {length} tokens, decoding over a causal cache misses the model's own logits "
            f"by {error:.1%}. A hook, a wrapped forward, a subclass or a setting changes its attention, or mixes "
            "positions or samples"
        )


def trial_tokens(model: Any, count: int) -> Tensor:
    table, generator = model.get_input_embeddings().weight, torch.Generator(HOST).manual_seed(0)
    return torch.randint(len(table), (count,), generator=generator, device=HOST).to(table.device)


def distance(found: Tensor, expected: Tensor) -> float:
    """The root mean square of the difference, over the standard deviation of what is expected."""
    return float((found - expected).square().mean().sqrt() / expected.std())


@contextmanager
def in_fp32(model: Any) -> Iterator[None]:
    """Rounding to 16 bits moves logits as far as a lost window does, so weights are widened as they are used."""
    is_narrow = any(weight.dtype in _NARROW for weight in model.parameters())
    with torch.no_grad(), full_precision(model.device), _Widening() if is_narrow else nullcontext():
        yield


def _own_log_probabilities(plain: ForwardPass, tokens: Tensor) -> Tensor:
    last = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(plain.model.forward).parameters else {}
    mask = torch.ones_like(tokens)
    with plain.own_attention():
        output = plain.model(input_ids=tokens, attention_mask=mask, use_cache=False, return_dict=True, **last)
    return _log_probabilities(output.logits)


def _decoded_log_probabilities(plain: ForwardPass, tokens: Tensor) -> Tensor:
    earlier: dict[int, Tensor] = {}
    positions = torch.arange(tokens.shape[1], device=tokens.device)

    def store(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if layer >= (stated := plain.model.config.num_hidden_layers):
            raise InputError(f"the model runs more blocks than the {stated} of its config; set num_hidden_layers")
        earlier[layer] = torch.stack([key, value])[:, :, :, :-1]
        return attend_to_texts(layer, query, key, value, scoring)

    def recall(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        keys, values = torch.cat([earlier[layer].expand(-1, 2, -1, -1, -1), torch.stack([key, value])], 3)
        return attend(query, keys, values, positions.flip(0)[None], scoring).transpose(1, 2)

    plain(tokens, positions[None], store)
    output = plain(tokens[:, -1:].repeat(2, 1), positions[-1:].repeat(2, 1), recall, with_logits=True)
    return _log_probabilities(plain.logits(output))


def _log_probabilities(logits: Tensor) -> Tensor:
    return logits[:, -1].float().log_softmax(1).clamp_min(_MIN_LOG_PROBABILITY)


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """transformers' own code treats every size of window alike, so a few tokens show which layers have one."""
    if not (window := getattr(config, "sliding_window", None)):
        yield
        return
    config.sliding_window = _TRIAL_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window


class _Widening(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs or {})
        # The two tables of the vocabulary are too large to widen whole.
        if func is torch.ops.aten.embedding.default:
            return _widened(func(*args, **kwargs or {}))
        if func is torch.ops.aten.mm.default:
            return torch.cat([func(*_widened([args[0], part])) for part in args[1].split(_COLUMNS_AT_ONCE, 1)], 1)
        return func(*_widened(args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _NARROW else value
    if isinstance(value, list | tuple):
        return [_widened(item) for item in value]
    return torch.float32 if value in _NARROW else value
