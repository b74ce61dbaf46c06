"""`Evaluator`: how far steered samples follow their attribute, and what that costs in fluency.

The models that judge them had no part in the steering.
"""

import copy
import math
import os
import re
from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import PurePath
from statistics import fmean
from typing import Any

import pandas
import torch

from lingprobe import defaults
from lingprobe.decoding.model import CausalModel, open_causal_model, shared_length
from lingprobe.models.loading import ModelSource, device_for, load_classifier, load_tokenizer
from lingprobe.models.tokenization import decode, left_unchanged
from lingprobe.models.working_copy import working_copy
from lingprobe.steering.bags import BagSource, entry_pattern, merged, read_bags
from lingprobe.steering.samples import Sample, opening
from lingprobe.utils.devices import placing_weights, resolve_dtype
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision

_OWN_SHARE = 0.25  # of the samples: a few may have tokens that a copy added, or match by chance

_TEXTS_AT_ONCE = 32


class Evaluator:
    """`judge` gives the perplexity; by default it is of another family than the model that wrote the samples.

    `classifier` is a transformers sequence classifier. Each is a name, a folder, or a (model, tokenizer) pair.
    """

    __module__ = "lingprobe"

    def __init__(
        self,
        judge: ModelSource | None = None,
        classifier: ModelSource | None = None,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> None:
        opener = partial(open_causal_model, device=device, dtype=dtype, backend="torch")
        self._judge, self._default_judge = None if judge is None else opener(judge), cache(opener)
        self._tokenizer_of = cache(load_tokenizer)
        self._classifier = None if classifier is None else Classifier(classifier, device, dtype)

    def evaluate(
        self,
        samples: Sequence[Sample],
        bag_of_words: BagSource | None = None,
        *,
        avoid: BagSource | None = None,
        held_out: BagSource | None = None,
        label: str | int | None = None,
    ) -> pandas.DataFrame:
        """A row for the plain samples and one for the steered. A rate is the share of samples with such a word.

        `attrs["judge"]` names the model that gave the perplexity.
        """
        if not samples:
            raise InputError("there are no samples to evaluate")
        patterns, wanted = self.check(bag_of_words, avoid, held_out, label)
        judge, rows = self.judge_for(samples), {}
        for name, steered in ("plain", False), ("steered", True):
            if group := [sample for sample in samples if sample.steered == steered]:
                row = {rate: fmean(bool(found.search(s.text)) for s in group) for rate, found in patterns.items()}
                if self._classifier:
                    row["attribute_accuracy"] = fmean(index == wanted for index in self._classifier.predict(group))
                scores = log_likelihoods(judge, group)
                row["perplexity"] = math.exp(-fmean(scores)) if scores else math.nan
                rows[name] = {"samples": len(group)} | row | _diversity(group)
        table = pandas.DataFrame.from_dict(rows, orient="index").rename_axis("condition")
        table.attrs["judge"] = judge.decoder.name
        return table

    def judge_for(self, samples: Sequence[Sample]) -> CausalModel:
        """A model finds its own text likely, and so does a renamed or tuned copy. Their tokens give them away."""
        if self._judge is not None:
            return self._judge
        first, second = defaults.JUDGES
        if written := [sample for sample in samples if sample.token_ids and sample.text.strip()]:
            is_related = fmean(_spells(self._tokenizer_of(first), sample) for sample in written) >= _OWN_SHARE
        else:
            is_related = PurePath(first).name.lower() in samples[0].model.lower()
        return self._default_judge(second if is_related else first)

    def check(
        self,
        bag_of_words: BagSource | None,
        avoid: BagSource | None,
        held_out: BagSource | None,
        label: str | int | None,
    ) -> tuple[dict[str, re.Pattern[str]], int | None]:
        """What can fail before there are samples: the words to find, and the class."""
        if label is not None and self._classifier is None:
            raise InputError("a label needs a classifier")
        wanted = self._classifier.class_index(label) if self._classifier else None
        bag, avoided, related = (merged(read_bags(source)) for source in (bag_of_words, avoid, held_out))
        in_bag = {entry.lower() for entry in bag}
        unseen = [entry for entry in related if entry.lower() not in in_bag]
        if related and not unseen:
            raise InputError("every held-out word is in the bag")
        lists: dict[str, Collection[str]] = {"bag_word": bag, "avoided_word": avoided, "held_out_word": unseen}
        patterns = {f"{name}_rate": entry_pattern(entries) for name, entries in lists.items() if entries}
        return patterns, wanted


def _spells(tokenizer: Any, sample: Sample) -> bool:
    known = range(len(tokenizer))
    return decode(tokenizer, [token for token in sample.token_ids if token in known]).strip() == sample.text.strip()


def _diversity(samples: Sequence[Sample]) -> dict[str, float]:
    within = {f"dist_{n}": fmean(sample.distinct(n) for sample in samples) for n in (1, 2, 3)}
    pooled = {n: [gram for sample in samples for gram in sample.ngrams(n)] for n in (1, 2, 3)}
    return within | {f"pooled_dist_{n}": len(set(grams)) / max(len(grams), 1) for n, grams in pooled.items()}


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
