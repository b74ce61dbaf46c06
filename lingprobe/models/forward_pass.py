"""A forward pass of a model's copy, in which every attention module hands its queries, keys and values to us."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.kv_cache import Attention
from lingprobe_kernels import Scoring

_IMPLEMENTATION = "lingprobe"
# Hooks ban tokens with -inf, of which a divergence would make NaN.
_LOWEST_LOGIT = -1e4
# Not an argument of the pass, since a user's `forward` may hand on only the arguments that it knows.
_attention: ContextVar[Attention] = ContextVar("attention")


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
        self._own_implementation, model.config._attn_implementation = model.config._attn_implementation, _IMPLEMENTATION
        self._watching = threading.RLock()  # a hook on the body would see other threads' passes too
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
                return self._whole(inputs, options, with_logits)
            return Output(self.body(inputs_embeds=self.embedded(inputs), **options).last_hidden_state, None)
        finally:
            _attention.reset(previous)

    def embedded(self, inputs: Tensor) -> Tensor:
        return inputs if inputs.is_floating_point() else self.model.get_input_embeddings()(inputs)

    def logits(self, output: Output, *index: Tensor) -> Tensor:
        """In fp32, at these rows and positions, or at all."""
        if output.logits is not None:
            return output.logits[index].float().clamp_min(_LOWEST_LOGIT)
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

    def _whole(self, inputs: Tensor, options: dict[str, Any], with_logits: bool) -> Output:
        states: list[Tensor] = []

        def keep(module: Any, arguments: Any, output: Any) -> None:
            states.append(output[0])
            if not with_logits:
                raise _HaveStates

        given = {"inputs_embeds" if inputs.is_floating_point() else "input_ids": inputs}
        given["attention_mask"] = inputs.new_ones(inputs.shape[:2], dtype=torch.long)
        logits = None
        with self._watching, self.body.register_forward_hook(keep), suppress(_HaveStates):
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
    return _attention.get()(module.layer_idx, query, key, value, scoring).to(query.dtype), None
