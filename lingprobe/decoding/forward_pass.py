"""A forward pass of a model's copy, in which every attention module hands its queries, keys and values to us."""

from contextvars import ContextVar
from typing import Any

from torch import Tensor

from lingprobe.decoding.base import Network, Output
from lingprobe.decoding.kv_cache import Attention
from lingprobe_kernels import Scoring

_IMPLEMENTATION = "lingprobe"
# Not an argument of the pass, since a user's `forward` may hand on only the arguments that it knows.
_attention: ContextVar[Attention] = ContextVar("attention")


class ForwardPass:
    """It takes over `network`. Unless the `whole` model is to run, the head runs only on the positions wanted."""

    def __init__(self, network: Network, whole: bool) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_IMPLEMENTATION, _attend)
        self.network, self.whole = network, whole
        # A module's own `layer_idx` goes stale when blocks are deleted or reordered.
        for layer, block in enumerate(network.blocks):
            for module in block.modules():
                vars(module)["_cache_layer"] = layer
        config = network.body.config
        config._attn_implementation = _IMPLEMENTATION
        # A family that has no such setting ignores it in a config.
        self._softcap = config.final_logit_softcapping if hasattr(type(config), "final_logit_softcapping") else None

    def __call__(self, inputs: Tensor, positions: Tensor, attention: Attention, with_logits: bool = False) -> Output:
        """`inputs` are tokens, [rows, tokens], or embeddings."""
        options = {"position_ids": positions, "use_cache": False}
        # A hook may edit the result in place, which autograd forbids for a view that a custom function returns.
        previous = _attention.set(
            (lambda *parts: attention(*parts).clone()) if self.network.is_customised else attention
        )
        try:
            if self.whole:
                return self.network(inputs, with_logits, **options)
            return Output(self.network.body(inputs_embeds=self.embedded(inputs), return_dict=True, **options)[0], None)
        finally:
            _attention.reset(previous)

    def embedded(self, inputs: Tensor) -> Tensor:
        return inputs if inputs.is_floating_point() else self.network.model.get_input_embeddings()(inputs)

    def logits(self, output: Output, *index: Tensor) -> Tensor:
        """In fp32, at these rows and positions, or at all."""
        if self.whole:
            return output.own_logits(*index)
        logits = self.network.model.get_output_embeddings()(output.hidden[index] if index else output.hidden).float()
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls. It builds no mask for an attention that it does not know: lengths do that job."""
    others = [name for name, option in options.items() if isinstance(option, Tensor) and name != "position_ids"]
    if attention_mask is not None or others:
        raise NotImplementedError("a mask, a bias or a sink shapes this attention")
    # transformers' masks take their window from the config, whatever the module noted when it was made.
    window = options.get("sliding_window") and (
        getattr(module.config, "sliding_window", 0) or options["sliding_window"]
    )
    scale = options.get("scaling")
    scoring = Scoring(
        query.shape[3] ** -0.5 if scale is None else float(scale), window or 0, float(options.get("softcap") or 0)
    )
    return _attention.get()(module._cache_layer, query, key, value, scoring).to(query.dtype), None
