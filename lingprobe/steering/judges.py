"""Models that had no part in the steering, and score its text."""

import copy
import os
from collections.abc import Sequence

import torch

from lingprobe.errors import InputError
from lingprobe.models.causal_model import CausalModel, shared_length
from lingprobe.models.language_model import ModelSource, device_for
from lingprobe.models.loading import load_classifier, placing_weights, resolve_dtype
from lingprobe.models.tokenization import left_unchanged
from lingprobe.models.working_copy import working_copy
from lingprobe.steering.samples import Sample, opening
from lingprobe_kernels import full_precision

_TEXTS_AT_ONCE = 32


def log_likelihoods(judge: CausalModel, samples: Sequence[Sample]) -> list[float]:
    """Of every token of the samples' texts, given their prompts. Long texts are read in half-overlapping windows."""
    openings = [opening(sample.prompt, sample.chat) for sample in samples]
    wholes = judge.contexts([start + sample.text for start, sample in zip(openings, samples, strict=True)], chat=False)
    half, windows, given = judge.decoder.context // 2, [], []
    for prompt, whole in zip(judge.contexts(openings, chat=False), wholes, strict=True):
        for first in range(max(shared_length(prompt, whole), 1), len(whole), half):
            windows.append(whole[max(first - half, 0) : first + half])
            given.append(min(first, half))
    with full_precision(judge.decoder.device):
        return [score for window in judge.decoder.log_probabilities(windows, given) for score in window]


class Classifier:
    """A transformers model for sequence classification."""

    def __init__(self, source: ModelSource, device: str | torch.device | None, dtype: str | torch.dtype | None) -> None:
        self._device = device_for(source, device)
        if isinstance(source, str | os.PathLike):
            source = load_classifier(os.fspath(source), resolve_dtype(dtype, self._device))
        model, self._tokenizer = source[0], copy.copy(source[1])
        self._tokenizer.truncation_side = "left"  # or a long prompt would crowd out the text that is to be judged
        with placing_weights(self._device):
            self._model = working_copy(model, self._device, resolve_dtype(dtype, self._device, model.dtype))
        self._labels = {str(name).lower(): int(index) for index, name in model.config.id2label.items()}
        # A causal classifier finds a text's last token by the pad token that its own config names.
        pad_token = self._tokenizer.pad_token_id
        self._can_pad = pad_token is not None and pad_token == getattr(model.config, "pad_token_id", None)
        # Two short, since RoBERTa counts positions from 2.
        self._longest = min(self._tokenizer.model_max_length, model.config.max_position_embeddings - 2)

    def class_index(self, label: str | int | None) -> int:
        name = str(label).lower()
        if name in self._labels or (name.isdecimal() and int(name) in self._labels.values()):
            return self._labels[name] if name in self._labels else int(name)
        problem = "give the classifier's label" if label is None else f"the classifier has no label {label!r}"
        raise InputError(f"{problem}; choose from {', '.join(self._labels)}")

    @torch.no_grad()
    def predict(self, samples: Sequence[Sample]) -> list[int]:
        """Each sample's class, from its prompt and text together, or from as much of their end as fits."""
        texts = [sample.text if sample.chat else sample.prompt + sample.text for sample in samples]
        step = _TEXTS_AT_ONCE if self._can_pad else 1
        options = {"truncation": True, "max_length": self._longest}
        options |= {"padding": step > 1, "padding_side": "right"}  # an encoder reads its answer at position 0
        classes = []
        for first in range(0, len(texts), step):
            with left_unchanged(self._tokenizer):
                batch = self._tokenizer(texts[first : first + step], return_tensors="pt", **options)
            with full_precision(self._device):
                classes += self._model(**batch.to(self._device)).logits.argmax(1).tolist()
        return classes
