"""A causal model that decodes over our cache. Its own modules run; only attention and linear maps are ours."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.batches import like_lengths
from lingprobe.models.frozen_linear import FrozenLinear, apply_linear
from lingprobe.models.kv_cache import KVCache, OneToken, Prompts, SeveralTokens, WindowGradient, attend_to_texts
from lingprobe.models.sloped_gelu import SlopedGelu
from lingprobe.models.steerable import require_steerable
from lingprobe.models.working_copy import FastGelu, is_hooked, working_copy
from lingprobe_kernels import Operations
from lingprobe_kernels.cache_attention.reference import Scoring
from lingprobe_kernels.memory import allocate

Attention = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
_TOKENS_AT_ONCE = 1024
_LOGIT_ROWS = 128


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
        if any(weight.is_meta for weight in model.parameters()):
            raise InputError("steering needs the whole model on one device, but some weights are offloaded")
        self.is_hooked = any(map(is_hooked, model.modules()))
        AttentionInterface.register("lingprobe", _attention)
        self.operations, self.device, self._weight_dtype = operations, device, dtype or model.dtype
        self.name: str = model.name_or_path or type(model).__name__
        self._tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        gelu = partial(SlopedGelu, operations) if operations.name == "numba" else FastGelu
        self._model = cast(Any, working_copy(model, device, dtype, partial(FrozenLinear, operations), gelu))
        if operations.name == "numba" and self._weight_dtype == torch.bfloat16:
            self._model.float()  # only its products gain from bf16, and they round their own inputs
        config, self.embeddings = self._model.config, self._model.get_input_embeddings()
        config._attn_implementation = "lingprobe"
        self.vocabulary, self.width = self.embeddings.weight.shape
        self.context: int = config.max_position_embeddings
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
        self._head_width = getattr(config, "head_dim", None) or self.width // self.heads

    def fingerprint(self) -> Tensor:
        """A few of the model's embeddings, which tell it from other models."""
        return self.embeddings.weight[:: max(self.vocabulary // 16, 1), :32][:16].detach().float().cpu().contiguous()

    def cache_bytes(self, entries: int) -> int:
        return 4 * self.layers * 2 * self.kv_heads * entries * self._head_width

    def new_cache(self, lengths: list[int], capacity: int) -> KVCache:
        shape = self.layers, 2, len(lengths), self.kv_heads, capacity, self._head_width
        return KVCache(allocate(shape, torch.float32, self.device).zero_(), torch.tensor(lengths, device=self.device))

    @torch.no_grad()
    def prefill(self, cache: KVCache, contexts: list[list[int]]) -> Tensor:
        """Fill each row from its tokens, running equal contexts once. Returns each row's summed hidden states."""
        sums = torch.zeros(len(contexts), self.width, dtype=torch.float32, device=self.device)
        distinct = sorted(set(map(tuple, contexts)) - {()})
        for batch in like_lengths(distinct, _TOKENS_AT_ONCE):
            places = {distinct[index]: place for place, index in enumerate(batch)}
            pairs = [(row, places[key]) for row, key in enumerate(map(tuple, contexts)) if key in places]
            rows, sources = torch.tensor(pairs, device=self.device).T
            sums[rows] = self._read(list(places), Prompts(cache, rows, sources)).sum(1)[sources]
        return sums

    @torch.no_grad()
    def read_one(self, tokens: list[int]) -> tuple[KVCache, Tensor]:
        """A text's cache, and its final hidden states."""
        cache, only = self.new_cache([len(tokens)], len(tokens)), torch.zeros(1, dtype=torch.long, device=self.device)
        return cache, self._read([tokens], Prompts(cache, only, only))[0]

    @torch.no_grad()
    def mean_states(self, texts: Sequence[Sequence[int]], advance: Callable[[int], None] = lambda _: None) -> Tensor:
        """[texts, width]: what an attribute head reads. `advance` is told the count of tokens just read."""
        means = torch.zeros(len(texts), self.width, dtype=torch.float32, device=self.device)
        for batch in like_lengths(texts, _TOKENS_AT_ONCE):
            lengths = [len(texts[index]) for index in batch]
            sums = self._read([texts[index] for index in batch], attend_to_texts).sum(1)
            means[batch] = sums / sums.new_tensor(lengths)[:, None]
            advance(sum(lengths))
        return means

    @torch.no_grad()
    def log_probabilities(self, texts: Sequence[Sequence[int]], given: int | Sequence[int]) -> list[list[float]]:
        """Of each text's tokens, but for the first `given`: one number for all texts, or one for each."""
        firsts = [given] * len(texts) if isinstance(given, int) else given
        results: list[list[float]] = [[] for _ in texts]
        for batch in like_lengths(texts, _TOKENS_AT_ONCE):
            hidden = self._read([texts[index][:-1] for index in batch], attend_to_texts)
            wanted = [
                (row, at - 1, texts[i][at]) for row, i in enumerate(batch) for at in range(firsts[i], len(texts[i]))
            ]
            for part in torch.tensor(wanted, dtype=torch.long, device=self.device).view(-1, 3).split(_LOGIT_ROWS):
                rows, positions, tokens = part.T
                scores = self._logits(hidden[rows, positions]).log_softmax(1).gather(1, tokens[:, None])[:, 0]
                for row, score in zip(rows.tolist(), scores.tolist(), strict=True):
                    results[batch[row]].append(score)
        return results

    @torch.no_grad()
    def likeliest_next(self, texts: Sequence[Sequence[int]], count: int) -> list[dict[int, float]]:
        """For each text, the `count` likeliest next tokens with their probabilities."""
        results: list[dict[int, float]] = [{} for _ in texts]
        for batch in like_lengths(texts, _TOKENS_AT_ONCE):
            hidden = self._read([texts[index] for index in batch], attend_to_texts)
            last = hidden[range(len(batch)), [len(texts[index]) - 1 for index in batch]]
            best = self._logits(last).softmax(1).topk(min(count, self.vocabulary))
            for index, tokens, shares in zip(batch, best.indices.tolist(), best.values.tolist(), strict=True):
                results[index] = dict(zip(tokens, shares, strict=True))
        return results

    def step(self, tokens: Tensor, cache: KVCache, window: WindowGradient | None = None) -> Step:
        """Run each row's next token. With a `window`, a backward pass from the result fills it."""
        with torch.set_grad_enabled(window is not None):
            attention = OneToken(self.operations, cache, window)
            hidden = self._body(self.embeddings(tokens[:, None]), cache.lengths[:, None], attention).squeeze(1)
            return Step(self._logits(hidden), hidden)

    def look_ahead(self, probabilities: Tensor, cache: KVCache, steps: int) -> Tensor:
        """The summed hidden states of `steps` further tokens, each the expected embedding. Differentiable."""
        expected = apply_linear(probabilities.to(self.embeddings.weight.dtype), *self._embedding_products)
        inputs = (expected * getattr(self.embeddings, "embed_scale", 1))[:, None].expand(-1, steps, -1)
        nowhere = WindowGradient(cache.entries[:, :, :0], recent=False)
        attention = OneToken(self.operations, cache, nowhere) if steps == 1 else SeveralTokens(cache)
        return self._body(inputs, cache.lengths[:, None] + torch.arange(steps, device=self.device), attention).sum(1)

    @cached_property
    def _embedding_products(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """From the vocabulary to an embedding, and back. A tied head has both laid out already."""
        head = self._model.get_output_embeddings()
        if not (self._tied and isinstance(head, FrozenLinear)):
            head = FrozenLinear(self.operations, self.embeddings.weight.to(self._weight_dtype), None)
        return head.transposed, head.product

    def _read(self, texts: Sequence[Sequence[int]], attention: Attention) -> Tensor:
        """[texts, longest, width]: the final hidden states, and zeros past each text's end."""
        lengths = [len(tokens) for tokens in texts]
        padded = torch.tensor([[*tokens, *[0] * (max(lengths) - len(tokens))] for tokens in texts], device=self.device)
        positions = torch.arange(max(lengths), device=self.device)[None]
        hidden = self._body(self.embeddings(padded), positions, attention)
        return hidden.masked_fill_((positions >= padded.new_tensor(lengths)[:, None])[..., None], 0)

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self._model.get_output_embeddings()(hidden.to(self.embeddings.weight.dtype)).float()
        softcap = getattr(self._model.config, "final_logit_softcapping", None)
        return (logits / softcap).tanh() * softcap if softcap else logits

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
