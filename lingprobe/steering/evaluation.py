"""`Evaluator`: how far steered samples follow their attribute, and what that costs in fluency."""

import math
import re
from collections.abc import Collection, Sequence
from functools import cache, partial
from pathlib import PurePath
from statistics import fmean
from typing import Any

import pandas
import torch

from lingprobe import defaults
from lingprobe.errors import InputError
from lingprobe.models.causal_model import CausalModel, open_causal_model
from lingprobe.models.language_model import ModelSource
from lingprobe.models.loading import load_tokenizer
from lingprobe.models.tokenization import decode
from lingprobe.steering.bags import BagSource, entry_pattern, merged, read_bags
from lingprobe.steering.judges import Classifier, log_likelihoods
from lingprobe.steering.samples import Sample

_OWN_SHARE = 0.25  # of the samples: a few may have tokens that a copy added, or match by chance


class Evaluator:
    """`judge` gives the perplexity; by default it is of another family than the model that wrote the samples.

    `classifier` is a transformers sequence classifier. Each is a name, a folder, or a (model, tokenizer) pair.
    """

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
