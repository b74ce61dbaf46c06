"""The training and the test sentences."""

import torch

from lingprobe.corpus.sentence import Sentence
from lingprobe.solvers.holdout import hold_out

_TEST_SHARE = 0.25
_SHARE_SLACK = 0.05
_ENOUGH_DOCUMENTS = 12


def split(sentences: list[Sentence], seed: int) -> tuple[list[Sentence], list[Sentence]]:
    """75/25 by words. Documents stay whole where there are enough to come near that, and sentences always do."""
    lengths = torch.tensor([len(sentence.words) for sentence in sentences])
    sentence_of_word = torch.arange(len(sentences)).repeat_interleave(lengths)
    document_of_word = torch.tensor([sentence.document for sentence in sentences])[sentence_of_word]
    _, held = hold_out(sentence_of_word, _TEST_SHARE, seed)
    if len(document_of_word.unique()) >= _ENOUGH_DOCUMENTS:
        _, by_document = hold_out(document_of_word, _TEST_SHARE, seed)
        if abs(len(by_document) / len(sentence_of_word) - _TEST_SHARE) <= _SHARE_SLACK:
            held = by_document
    tested = set(sentence_of_word[held].tolist())
    train = [sentence for number, sentence in enumerate(sentences) if number not in tested]
    return train, [sentences[number] for number in sorted(tested)]


def training_rows_of(row_counts: list[int]) -> int:
    """For token sequences in order: all up to the one in which three quarters of the rows are reached, but the last."""
    ends = torch.tensor(row_counts).cumsum(0)
    last = torch.searchsorted(ends, ((ends[-1] - 1) * (1 - _TEST_SHARE)).long(), right=True)
    return int(ends[last.clamp_max(len(ends) - 2)])
