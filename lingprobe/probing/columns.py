"""`ColumnTask`: a user's own column of classes or numbers, with AUROC, the TF-IDF baseline and transfer sets."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lingprobe.data.labelled import in_class_order
from lingprobe.linear.grid import ProbeGrid
from lingprobe.probing.dataset import ColumnLabels, TokenizedDataset
from lingprobe.probing.registry import Draws, Rows, UnfitTask
from lingprobe.probing.statistics import Bootstrap
from lingprobe.probing.tasks import TEXT_BASELINES, WORD_BASELINES, Examples, RowTask, examples_of, rows_task
from lingprobe_kernels import HOST

_WORD = r"\w+"
_MAX_TF_IDF_WEIGHTS = 2**20  # L-BFGS keeps about 25 copies of them


def build_column_task(name: str, own: ColumnLabels, dataset: TokenizedDataset) -> ColumnTask:
    def labels(rows: Rows, part: range) -> dict[int, Any]:
        chosen = ((row, source) for row, source in enumerate(rows) if source.sentence in part)
        return {row: own.labels[source.sentence][source.position] for row, source in chosen}

    train, test, per_word = dataset.train, dataset.test, bool(dataset.table and dataset.table.per_word)
    description = f"Each {'word' if per_word else 'text'}'s value in the column {own.column}."
    task = rows_task(name, train, labels(train, own.train), test, labels(test, own.test), in_class_order)
    if len(task.classes) == 2:
        description += f" The positive class is {task.classes[1]}."
    transfer = {other: examples_of(test, labels(test, part), task.classes) for other, part in own.transfer.items()}
    for other in (other for other, examples in transfer.items() if not len(examples.rows)):
        raise UnfitTask(f"the tokenizer turns every text of {other} into no tokens")
    # No text recurs as a word's type does, so only words have a control task.
    return ColumnTask(name, task.classes, task.train, task.test, description, per_word, own.set, per_word, transfer)


@dataclass(frozen=True)
class ColumnTask(RowTask):
    """With two classes, a prediction is a score, which is above 0 for the positive one."""

    set: str
    per_word: bool
    transfer: dict[str, Examples]  # rows of the test text

    def on(self, other: str) -> ColumnTask:
        """Tested on a transfer set."""
        return replace(self, test=self.transfer[other])

    def predict(self, probes: ProbeGrid, values: Tensor, backend: str = "auto") -> Tensor:
        if len(self.classes) != 2:
            return super().predict(probes, values, backend)
        return probes.outputs(self.test.features(values), backend).diff(dim=2)[..., 0]

    def measure(self, predicted: Tensor, bootstrap: Bootstrap) -> Draws:
        if len(self.classes) != 2:
            return super().measure(predicted, bootstrap)
        auroc, recall = bootstrap.roc(predicted, self.test.targets, self.test.sentences)
        return super().measure((predicted > 0).long(), bootstrap) | {"auroc": auroc, "recall_at_1pct_fpr": recall}

    def baselines(self, bootstrap: Bootstrap) -> dict[str, Draws]:
        keys, answers = WORD_BASELINES if self.per_word else TEXT_BASELINES, {}
        for name, key in keys.items():
            answers[name] = self._answers(self.by_key(key))
        if self.classes and not self.per_word and any(re.search(_WORD, own.type) for own in self.train.sources):
            answers["tf-idf"] = self._answers(self._tf_idf_shares())
        return {name: self.measure(own[:, None], bootstrap) for name, own in answers.items()}

    def _answers(self, shares: Tensor) -> Tensor:
        return shares.diff(dim=1)[:, 0] if len(self.classes) == 2 else super()._answers(shares)

    def _tf_idf_shares(self) -> Tensor:
        """Of each class, [test rows, classes], by logistic regression on word unigrams and bigrams."""
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import threadpool_limits

        train, test = ([source.word.form for source in own.sources] for own in (self.train, self.test))
        most = _MAX_TF_IDF_WEIGHTS // len(self.classes)
        counter = TfidfVectorizer(token_pattern=_WORD, ngram_range=(1, 2), max_features=most)
        with threadpool_limits(1, "blas"):  # more only slow its short vectors down
            fitted = LogisticRegression(max_iter=1000).fit(counter.fit_transform(train), self.train.targets.numpy())
        return torch.as_tensor(fitted.predict_proba(counter.transform(test)), device=HOST)
