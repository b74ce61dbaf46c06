"""`Steerer`: a model, prepared once, that generates steered text."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from lingprobe import defaults
from lingprobe.backend import operations_for
from lingprobe.errors import InputError
from lingprobe.models.decoder import Decoder
from lingprobe.models.encoding import require_known_tokens, special_tokens
from lingprobe.models.language_model import ModelSource, device_for
from lingprobe.models.loading import load_pretrained, resolve_dtype
from lingprobe.steering.bags import BagSource, bag_tokens, read_bags
from lingprobe.steering.batch import Request
from lingprobe.steering.generation import plan_batches, run_batch
from lingprobe.steering.heads import AttributeHead, open_head
from lingprobe.steering.perturbation import Attributes
from lingprobe.steering.samples import Sample
from lingprobe.steering.settings import Settings
from lingprobe_kernels.matmul import full_precision


class Steerer:
    """`Steerer(name or folder)`, or `Steerer(model, tokenizer)`, which leaves the model as it is."""

    def __init__(
        self,
        model: Any = defaults.STEERED_MODEL,
        tokenizer: Any = None,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        source: ModelSource = model if tokenizer is None else (model, tokenizer)
        place = device_for(source, device)
        precision, operations = resolve_dtype(dtype, place), operations_for(backend, place)
        with torch.inference_mode(False):
            is_name = isinstance(source, str | os.PathLike)
            network, self.tokenizer = (
                load_pretrained(os.fspath(model), precision, with_head=True) if is_name else source
            )
            self._decoder = Decoder(network, place, precision, operations)
        self._start = special_tokens(self.tokenizer, causal=True)[0]
        ends = network.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {None}

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        bag_of_words: BagSource | None = None,
        discrim: "str | os.PathLike[str] | AttributeHead | None" = None,
        class_label: str | int | None = None,
        *,
        discrim_weights: str | os.PathLike[str] | None = None,
        discrim_meta: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        on_text: Callable[[str], None] | None = None,
        on_progress: Callable[[int], None] | None = None,
        **options: Any,
    ) -> list[Sample]:
        """`num_samples` continuations of each prompt, prompt by prompt. With no bag and no head they are plain.

        `options` are run_pplm.py's, such as `length` and `stepsize`: see `lingprobe.steering.settings.Settings`.
        `on_text` gets the first sample's text piece by piece, and `on_progress` the count of tokens just done.
        """
        settings, prompts = Settings(**options), [prompt] if isinstance(prompt, str) else list(prompt)
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {batch_size}")
        attributes = self._attributes(bag_of_words, open_head(discrim, discrim_weights, discrim_meta), class_label)
        requests = self._requests(prompts, settings, attributes.classifier is not None)
        end_tokens = self._end_tokens if settings.stop_at_eos else set()
        samples: dict[int, Sample] = {}
        streamed = ""

        def stream(text: str) -> None:
            nonlocal streamed
            if on_text and text.startswith(streamed) and text != streamed:
                on_text(text[len(streamed) :])
                streamed = text

        def watch(indices: list[int], steps: int, texts: list[list[int]]) -> None:
            if on_progress:
                on_progress(steps * len(texts))
            if on_text and 0 in indices:
                # A token can end in the middle of a character.
                stream(self._decode(requests[0].context, texts[indices.index(0)]).rstrip("\ufffd"))

        for indices in plan_batches(self._decoder, requests, settings, batch_size):
            batch = [requests[index] for index in indices]
            with torch.inference_mode(False), torch.no_grad(), full_precision(self._decoder.device):
                results = run_batch(self._decoder, batch, attributes, settings, end_tokens, partial(watch, indices))
            for index, (token_ids, loss) in zip(indices, results, strict=True):
                text = self._decode(requests[index].context, token_ids)
                samples[index] = Sample(prompts[index // settings.num_samples], text, token_ids, loss, bool(attributes))
        stream(samples[0].text)
        return [samples[index] for index in range(len(requests))]

    def _attributes(self, source: BagSource | None, head: AttributeHead | None, label: str | int | None) -> Attributes:
        bags = [self._known(bag_tokens(bag, self.tokenizer)) for bag in read_bags(source)]
        if head is None:
            if label is not None:
                raise InputError("class_label needs an attribute head: give discrim")
            return Attributes(bags)
        if head.weight.shape[1] != self._decoder.width:
            raise InputError(f"the head has width {head.weight.shape[1]}, but the model's is {self._decoder.width}")
        with torch.inference_mode(False):
            weight, bias = (part.to(self._decoder.device, copy=True) for part in (head.weight, head.bias))
        return Attributes(bags, partial(functional.linear, weight=weight, bias=bias), head.class_index(label))

    def _requests(self, prompts: list[str], settings: Settings, looks_ahead: bool) -> list[Request]:
        if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
            raise InputError("give a prompt, or a list of one or more prompts, as text")
        encoded = self.tokenizer(prompts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        needed = settings.length + looks_ahead * (settings.horizon_length - 1)
        requests, counts = [], Counter[tuple[int, ...]]()
        for number, token_ids in enumerate(encoded["input_ids"], start=1):
            context = self._known(self._start + token_ids)
            if len(context) + needed > self._decoder.context:
                raise InputError(
                    f"prompt {number} has {len(context)} tokens with the start token, and length needs {needed} more, "
                    f"but the model's context holds {self._decoder.context}"
                )
            # A repeated prompt goes on counting, so that it gets new samples.
            first = counts[tuple(context)]
            counts[tuple(context)] += settings.num_samples
            requests += [Request(context, first + sample) for sample in range(settings.num_samples)]
        return requests

    def _known(self, token_ids: list[int]) -> list[int]:
        require_known_tokens(token_ids, self._decoder.vocabulary)
        return token_ids

    def _decode(self, context: list[int], token_ids: list[int]) -> str:
        """Decoded after their context, since some tokenizers drop a text's first space."""
        before, whole = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False) for ids in (context, context + token_ids)
        )
        return whole[len(os.path.commonprefix([before, whole])) :]
