"""A causal model that decodes over our cache. Its own modules run; only attention and linear maps are ours."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.frozen_linear import FrozenLinear, apply_linear
from lingprobe.models.kv_cache import KVCache, OneToken, Prompts, SeveralTokens, WindowGradient
from lingprobe.models.steerable import require_steerable
from lingprobe.models.working_copy import working_copy
from lingprobe_kernels import Operations
from lingprobe_kernels.cache_attention.reference import Scoring
from lingprobe_kernels.memory import allocate

Attention = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
_PROMPT_TOKENS_AT_ONCE = 2048


class Step(NamedTuple):
    logits: Tensor  # [rows, vocabulary], fp32
    hidden: Tensor  # [rows, width], fp32, after the final norm

    def rows(self, which: slice) -> "Step":
        return Step(self.logits[which], self.hidden[which])


class Decoder:
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype | None, operations: Operations) -> None:
        from transformers import AttentionInterface

        require_steerable(model.config)
        if model.get_output_embeddings() is None:
            raise InputError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
        AttentionInterface.register("lingprobe", _attention)
        self.operations, self.device, self._weight_dtype = operations, device, dtype or model.dtype
        self._tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        self._model: Any = working_copy(model, device, dtype, partial(FrozenLinear, operations))
        if operations.name == "numba" and self._weight_dtype == torch.bfloat16:
            self._model.float()  # its products read bf16 weights but work in fp32, so rounding the rest gains nothing
        config, self._embeddings = self._model.config, self._model.get_input_embeddings()
        config._attn_implementation = "lingprobe"
        self.vocabulary, self.width = self._embeddings.weight.shape
        self.context: int = config.max_position_embeddings
        self._layers, heads = config.num_hidden_layers, config.num_attention_heads
        self._kv_heads = getattr(config, "num_key_value_heads", None) or heads
        self._head_width = getattr(config, "head_dim", None) or self.width // heads

    def cache_bytes(self, entries: int) -> int:
        return 4 * self._layers * 2 * self._kv_heads * entries * self._head_width

    def new_cache(self, lengths: list[int], capacity: int) -> KVCache:
        shape = self._layers, 2, len(lengths), self._kv_heads, capacity, self._head_width
        return KVCache(allocate(shape, torch.float32, self.device).zero_(), torch.tensor(lengths, device=self.device))

    @torch.no_grad()
    def prefill(self, cache: KVCache, contexts: list[list[int]]) -> Tensor:
        """Fill each row from its tokens, running equal contexts once. Returns each row's summed hidden states."""
        sums = torch.zeros(len(contexts), self.width, dtype=torch.float32, device=self.device)
        distinct = sorted(set(map(tuple, contexts)) - {()}, key=lambda tokens: (-len(tokens), tokens))
        while distinct:
            longest = len(distinct[0])
            count = max(_PROMPT_TOKENS_AT_ONCE // longest, 1)
            batch, distinct = {tokens: i for i, tokens in enumerate(distinct[:count])}, distinct[count:]
            pairs = [(row, batch[key]) for row, key in enumerate(map(tuple, contexts)) if key in batch]
            rows, sources = torch.tensor(pairs, device=self.device).T
            padded = torch.tensor([tokens + (0,) * (longest - len(tokens)) for tokens in batch], device=self.device)
            positions = torch.arange(longest, device=self.device)[None]
            hidden = self._body(self._embeddings(padded), positions, Prompts(cache, rows, sources))
            real = positions < torch.tensor([len(tokens) for tokens in batch], device=self.device)[:, None]
            sums[rows] = (hidden * real[..., None]).sum(1)[sources]
        return sums

    def step(self, tokens: Tensor, cache: KVCache, window: WindowGradient | None = None) -> Step:
        """Run each row's next token. With a `window`, a backward pass from the result fills it."""
        with torch.set_grad_enabled(window is not None):
            attention = OneToken(self.operations, cache, window)
            hidden = self._body(self._embeddings(tokens[:, None]), cache.lengths[:, None], attention).squeeze(1)
            logits = self._model.get_output_embeddings()(hidden.to(self._embeddings.weight.dtype)).float()
            if softcap := getattr(self._model.config, "final_logit_softcapping", None):
                logits = (logits / softcap).tanh() * softcap
        return Step(logits, hidden)

    def look_ahead(self, probabilities: Tensor, cache: KVCache, steps: int) -> Tensor:
        """The summed hidden states of `steps` further tokens, each the expected embedding. Differentiable."""
        expected = apply_linear(probabilities.to(self._embeddings.weight.dtype), *self._embedding_products)
        inputs = (expected * getattr(self._embeddings, "embed_scale", 1))[:, None].expand(-1, steps, -1)
        nowhere = WindowGradient(cache.entries[:, :, :0], recent=False)
        attention = OneToken(self.operations, cache, nowhere) if steps == 1 else SeveralTokens(cache)
        return self._body(inputs, cache.lengths[:, None] + torch.arange(steps, device=self.device), attention).sum(1)

    @cached_property
    def _embedding_products(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """From the vocabulary to an embedding, and back. A tied head has both laid out already."""
        head = self._model.get_output_embeddings()
        if not self._tied:
            head = FrozenLinear(self.operations, self._embeddings.weight.to(self._weight_dtype), None)
        return head.transposed, head.product

    def _body(self, embeddings: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        output = self._model.base_model(
            inputs_embeds=embeddings,
            position_ids=positions,
            use_cache=False,
            return_dict=True,
            cache_attention=attention,
        )
        return output.last_hidden_state.float()


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls. It builds no mask for an attention that it does not know: lengths do that job."""
    scoring = Scoring(float(options["scaling"]), options.get("sliding_window") or 0, float(options.get("softcap") or 0))
    out = options["cache_attention"](module.layer_idx, query.float(), key.float(), value.float(), scoring)
    return out.to(query.dtype), None
