"""The encoders that read samples for an `Evaluator`: a classifier, and a model of sentence embeddings."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lingprobe.models.loading import ModelSource, device_for, load_classifier, load_pretrained
from lingprobe.models.tokenization import left_unchanged
from lingprobe.models.working_copy import working_copy
from lingprobe.steering.samples import Sample
from lingprobe.utils.devices import placing_weights, resolve_dtype
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision

_TEXTS_AT_ONCE = 32


class _TextModel:
    _load: Callable[[str, torch.dtype | None], tuple[Any, Any]]

    def __init__(self, source: ModelSource, device: str | torch.device | None, dtype: str | torch.dtype | None) -> None:
        self._device = device_for(source, device)
        if isinstance(source, str | os.PathLike):
            source = self._load(os.fspath(source), resolve_dtype(dtype, self._device))
        model, self._tokenizer = source[0], copy.copy(source[1])
        self._tokenizer.truncation_side = "left"  # or a long prompt would crowd out the text that is to be judged
        with placing_weights(self._device):
            self._model: Any = working_copy(model, self._device, resolve_dtype(dtype, self._device, model.dtype))
        # A causal classifier finds a text's last token by the pad token that its own config names.
        pad_token = self._tokenizer.pad_token_id
        self._can_pad = pad_token is not None and pad_token == getattr(model.config, "pad_token_id", None)
        # Two short, since RoBERTa counts positions from 2.
        self._longest = min(self._tokenizer.model_max_length, model.config.max_position_embeddings - 2)

    def _outputs(self, texts: Sequence[str]) -> Iterator[tuple[Any, Tensor]]:
        """Batch by batch, the model's output and the mask of the real tokens."""
        step = _TEXTS_AT_ONCE if self._can_pad else 1
        options = {"truncation": True, "max_length": self._longest, "return_attention_mask": True}
        options |= {"padding": step > 1, "padding_side": "right"}  # an encoder reads its answer at position 0
        for first in range(0, len(texts), step):
            with left_unchanged(self._tokenizer):
                batch = self._tokenizer(texts[first : first + step], return_tensors="pt", **options).to(self._device)
            with torch.no_grad(), full_precision(self._device):
                output = self._model(**batch)
            yield output, batch["attention_mask"]


class Classifier(_TextModel):
    """A transformers model for sequence classification."""

    _load = staticmethod(load_classifier)

    def class_index(self, label: str | int | None) -> int:
        labels = {str(name).lower(): int(index) for index, name in self._model.config.id2label.items()}
        name = str(label).lower()
        if name in labels or (name.isdecimal() and int(name) in labels.values()):
            return labels[name] if name in labels else int(name)
        problem = "give the classifier's label" if label is None else f"the classifier has no label {label!r}"
        raise InputError(f"{problem}; choose from {', '.join(labels)}")

    def predict(self, samples: Sequence[Sample]) -> list[int]:
        """Each sample's class, from its prompt and text together, or from as much of their end as fits."""
        texts = [sample.text if sample.chat else sample.prompt + sample.text for sample in samples]
        return [index for output, _ in self._outputs(texts) for index in output.logits.argmax(1).tolist()]


class Embedder(_TextModel):
    """A text's embedding is the mean of its final hidden states, as sentence-transformers' usual models take it."""

    _load = staticmethod(partial(load_pretrained, with_head=False))

    def similarities(self, topics: Sequence[str], texts: Sequence[str]) -> list[float]:
        """Each text's cosine with the topics, as a mean over them. An empty text has none, and counts as 0."""
        written = [text for text in texts if text.strip()]
        sums = [(out[0].float() * mask[..., None]).sum(1) for out, mask in self._outputs([*topics, *written])]
        vectors = torch.nn.functional.normalize(torch.cat(sums))
        cosines = iter((vectors[len(topics) :] * vectors[: len(topics)].mean(0)).sum(1).tolist())
        return [next(cosines) if text.strip() else 0.0 for text in texts]
