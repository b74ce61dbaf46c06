"""lingprobe's steering and the published procedure, on one model, prompt and attribute."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from bench.peers.batched_pplm import batched_samples
from bench.peers.published_pplm import Head, published_sample
from bench.rows import OURS, Row
from bench.timing import shares, timed
from lingprobe import AttributeHead, Steerer
from lingprobe.steering.settings import Settings

PUBLISHED: dict[str, Any] = {"stepsize": 0.02, "num_iterations": 3, "window_length": 5}
STRENGTH: dict[str, Any] = {"strength": 1, "method": "strength"}
PROCEDURE, BATCHED = "the published procedure", "batched autograd"
_CLASS = 2


@dataclass(frozen=True, eq=False)
class Steering:
    model: Any
    tokenizer: Any
    prompt: str
    attribute: list[str] | AttributeHead
    length: int = 50
    timed_length: int | None = None  # where the published procedure would take too long, and each token alike

    def generate(self, dtype: str, samples: int, **options: Any) -> list[Any]:
        attribute = ([self.attribute],) if isinstance(self.attribute, list) else (None, self.attribute, _CLASS)
        options = {"length": self.length, "num_samples": samples, "stop_at_eos": False} | options
        return _steerer(self.model, self.tokenizer, dtype).generate(self.prompt, *attribute, **options)

    def ours(self, case: str, dtype: str, samples: int, rule: dict[str, Any], method: str = "") -> Row:
        """Under the published rule, the error is the largest in the first token's losses."""
        first = self.generate(dtype, 1, length=3, **rule)[0]  # also warms up
        seconds, megabytes, _ = timed(partial(self.generate, dtype, samples, **rule), self.model.device)
        method = method or f"{OURS}, {dtype}" + ", strength 1" * (rule == STRENGTH)
        if rule != PUBLISHED:
            return Row(case, method, seconds, megabytes=megabytes)
        error = float((torch.tensor(first.loss[0]) - self._first_losses).abs().max())
        # Each iteration reads the weights forward and backward, and one more pass makes the token.
        head = self.model.get_output_embeddings()
        counts = self.model.base_model.num_parameters(exclude_embeddings=True), head.weight.numel()
        weights = sum(counts) * self.length * (2 * rule["num_iterations"] + 1)
        peaks = shares(self.model.device, seconds, 2 * weights * samples, weights * (4 if dtype == "fp32" else 2))
        return Row(case, method, seconds, megabytes=megabytes, error=error, arithmetic=peaks[0], bandwidth=peaks[1])

    def published(self, case: str, samples: int) -> Row:
        """It shares nothing between samples, so one is timed."""
        parts = ["1 sample"] * (samples > 1) + [f"{self.timed_length} tokens"] * bool(self.timed_length)
        return Row(case, PROCEDURE, samples * self._published_seconds, ", ".join(parts))

    def batched(self, case: str, samples: int) -> Row:
        """The strongest peer for a bag: the same steps, in plain transformers. Its error is as for `ours`."""
        run = partial(batched_samples, self.model, self._context, self._bag)
        first = run(Settings(length=2, num_samples=samples, **PUBLISHED))[1][0, 0].cpu()  # also warms up
        timing = timed(partial(run, Settings(length=self.length, num_samples=samples, **PUBLISHED)), self.model.device)
        error = float((first - self._first_losses).abs().max())
        return Row(case, BATCHED, timing.seconds, megabytes=timing.megabytes, error=error)

    def unsteered(self, case: str, samples: int) -> Row:
        inputs = torch.tensor([self._context] * samples, device=self.model.device)
        options = {"min_new_tokens": self.length, "max_new_tokens": self.length, "do_sample": True, "top_k": 10}
        generate = partial(self.model.generate, inputs, attention_mask=inputs >= 0, pad_token_id=0, **options)
        return Row(case, "transformers, no steering", timed(generate, inputs.device).seconds)

    @cached_property
    def _context(self) -> list[int]:
        return [self.tokenizer.eos_token_id, *self.tokenizer.encode(self.prompt)]

    @cached_property
    def _bag(self) -> list[int]:
        assert isinstance(self.attribute, list)
        return [self.tokenizer.encode(f" {word}")[0] for word in self.attribute]

    @cached_property
    def _first_losses(self) -> torch.Tensor:
        return torch.tensor(self._published(1)[0])

    @cached_property
    def _published_seconds(self) -> float:
        def seconds(length: int) -> float:
            return timed(partial(self._published, length), self.model.device).seconds

        if self.timed_length is None:
            return seconds(self.length)
        first = seconds(1)
        return first + (seconds(self.timed_length) - first) * (self.length - 1) / (self.timed_length - 1)

    def _published(self, length: int) -> list[list[float]]:
        settings, device = Settings(length=length, **PUBLISHED), self.model.device
        if isinstance(self.attribute, list):
            return published_sample(self.model, self._context, [self._bag], None, settings)[1]
        head = Head(self.attribute.weight.to(device), self.attribute.bias.to(device), _CLASS)
        return published_sample(self.model, self._context, [], head, settings)[1]


@lru_cache(maxsize=2)
def _steerer(model: Any, tokenizer: Any, dtype: str) -> Steerer:
    return Steerer(model, tokenizer, dtype=dtype)
