"""`Evaluator`: how far steered samples follow their attribute, and what that costs in fluency.

The models that judge them had no part in the steering.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, cached_property, partial
from pathlib import PurePath
from statistics import fmean
from typing import Any, NamedTuple

import pandas
import torch

from lingprobe import defaults
from lingprobe.decoding.model import CausalModel, open_causal_model
from lingprobe.models.chats import shared_length
from lingprobe.models.loading import ModelSource, load_tokenizer
from lingprobe.models.tokenization import decode
from lingprobe.steering.bags import BagSource, entry_pattern, merged, read_bags, read_topics
from lingprobe.steering.intervals import Estimate, as_columns, ratio, summarise
from lingprobe.steering.methods import BASELINES
from lingprobe.steering.samples import Sample, opening
from lingprobe.steering.text_models import Classifier, Embedder
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision

_OWN_SHARE = 0.25  # of the samples: a few may have tokens that a copy added, or match by chance
_SIZES = 1, 2, 3  # of n-grams


class Targets(NamedTuple):
    """What the samples are held against."""

    patterns: dict[str, re.Pattern[str]]  # by the name of each rate
    class_index: int | None
    topics: list[str]


class Evaluator:
    """`judge` gives the perplexity; by default it is of another family than the model that wrote the samples.

    `classifier` is a transformers sequence classifier, and `embedder` the sentence encoder that measures a topic.
    Each is a name, a folder, or a (model, tokenizer) pair.
    """

    __module__ = "lingprobe"

    def __init__(
        self,
        judge: ModelSource | None = None,
        classifier: ModelSource | None = None,
        *,
        embedder: ModelSource | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
    ) -> None:
        opener = partial(open_causal_model, device=device, dtype=dtype, backend="torch")
        self._judge, self._default_judge = None if judge is None else opener(judge), cache(opener)
        self._tokenizer_of = cache(load_tokenizer)
        self._classifier = None if classifier is None else Classifier(classifier, device, dtype)
        self._own_embedder, self._machine = embedder, (device, dtype)

    def evaluate(
        self,
        samples: Sequence[Sample],
        bag_of_words: BagSource | None = None,
        *,
        topic: str | Sequence[str] | None = None,
        avoid: BagSource | None = None,
        held_out: BagSource | None = None,
        label: str | int | None = None,
    ) -> pandas.DataFrame:
        """A row for each condition that the samples hold: plain, prompted, logit-bias and steered.

        Where a condition has several strengths, each has its row, such as "steered 0.5". A rate is the share of samples
        with such a word. NAME_low and NAME_high bound a measure's 95% interval. `attrs["judge"]` names the model that
        gave the perplexity.
        """
        if not samples:
            raise InputError("there are no samples to evaluate")
        targets, judge, rows = self.check(bag_of_words, avoid, held_out, label, topic), self.judge_for(samples), {}
        for name, group in by_condition(samples).items():
            estimates = summarise(self.score(group, targets, judge)) | _pooled_diversity(group)
            rows[name] = {"samples": len(group)} | as_columns(estimates)
        table = pandas.DataFrame.from_dict(rows, orient="index").rename_axis("condition")
        table.attrs["judge"] = judge.decoder.name
        return table

    def score(self, samples: Sequence[Sample], targets: Targets, judge: CausalModel) -> pandas.DataFrame:
        """A row for each sample, with its part in each measure."""
        texts, columns = [sample.text for sample in samples], dict[str, Any]()
        if targets.topics:
            # A bag's word is what steering optimises, and is no proof that the text around it is on the topic.
            bag = targets.patterns.get("bag_word_rate", entry_pattern(()))
            columns["topic_similarity"] = self._embedder.similarities(targets.topics, [bag.sub("", t) for t in texts])
        columns |= {rate: [bool(found.search(text)) for text in texts] for rate, found in targets.patterns.items()}
        if self._classifier:
            columns["attribute_accuracy"] = [
                index == targets.class_index for index in self._classifier.predict(samples)
            ]
        scores = log_likelihoods(judge, samples)
        columns |= {"log_likelihood": list(map(sum, scores)), "tokens": list(map(len, scores))}
        return pandas.DataFrame(columns | {f"dist_{n}": [sample.distinct(n) for sample in samples] for n in _SIZES})

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._own_embedder or defaults.EMBEDDER, *self._machine)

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
        bag_of_words: BagSource | None = None,
        avoid: BagSource | None = None,
        held_out: BagSource | None = None,
        label: str | int | None = None,
        topic: str | Sequence[str] | None = None,
    ) -> Targets:
        """What can fail before there are samples: the words to find, the class, and the topic with its embedder."""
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
        if not (topics := read_topics(topic)) and self._own_embedder is not None:
            topics = [", ".join(own) for own in read_bags(bag_of_words)]
        if topics:
            self._embedder.similarities(topics, [])
        return Targets(patterns, wanted, topics)


def by_condition(samples: Sequence[Sample]) -> dict[str, list[Sample]]:
    """The samples of each row of the table, in its order."""
    kinds = [own.method if own.method in BASELINES else "steered" if own.steered else "plain" for own in samples]
    groups = {}
    for kind in "plain", *BASELINES, "steered":
        found = [sample for sample, own in zip(samples, kinds, strict=True) if own == kind]
        strengths = sorted({sample.strength for sample in found}, key=lambda own: (own is not None, own))
        for strength in strengths:
            name = kind if len(strengths) == 1 or strength is None else f"{kind} {strength:g}"
            groups[name] = [sample for sample in found if sample.strength == strength]
    return groups


def _spells(tokenizer: Any, sample: Sample) -> bool:
    known = range(len(tokenizer))
    return decode(tokenizer, [token for token in sample.token_ids if token in known]).strip() == sample.text.strip()


def _pooled_diversity(samples: Sequence[Sample]) -> dict[str, Estimate]:
    found = {}
    for n in _SIZES:
        grams = [sample.ngrams(n) for sample in samples]
        holders = Counter(gram for own in grams for gram in set(own))
        only_here = [sum(holders[gram] == 1 for gram in set(own)) for own in grams]
        estimate = ratio(only_here, list(map(len, grams)), len(holders))
        found[f"pooled_dist_{n}"] = estimate if holders else estimate._replace(value=0.0)
    return found


def log_likelihoods(judge: CausalModel, samples: Sequence[Sample]) -> list[list[float]]:
    """Of each token of each sample's text, given its prompt. Long texts are read in half-overlapping windows."""
    openings = [opening(sample.prompt, sample.chat) for sample in samples]
    wholes = judge.contexts([start + sample.text for start, sample in zip(openings, samples, strict=True)])
    half, windows, given, owners = judge.decoder.context // 2, [], [], []
    for index, (prompt, whole) in enumerate(zip(judge.contexts(openings), wholes, strict=True)):
        for first in range(max(shared_length(prompt, whole), 1), len(whole), half):
            windows.append(whole[max(first - half, 0) : first + half])
            given.append(min(first, half))
            owners.append(index)
    scores: list[list[float]] = [[] for _ in samples]
    with full_precision(judge.decoder.device):
        for index, window in zip(owners, judge.decoder.log_probabilities(windows, given), strict=True):
            scores[index] += window
    return scores
