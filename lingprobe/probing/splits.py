"""The training and the test sentences."""

from pathlib import Path

import torch

from lingprobe.corpus.conllu import SAMPLE_CORPUS, read_conllu
from lingprobe.corpus.sentence import Sentence
from lingprobe.errors import InputError
from lingprobe.solvers.holdout import hold_out

_TEST_SHARE = 0.25
_SHARE_SLACK = 0.05
_ENOUGH_DOCUMENTS = 12


def read_splits(data: str | Path | None, test: str | Path | None, seed: int) -> tuple[list[Sentence], list[Sentence]]:
    if data is None and test is not None:
        raise InputError("a test file needs a training file too: give data")
    sentences = read_conllu(SAMPLE_CORPUS if data is None else data)
    if test is not None:
        return sentences, read_conllu(test)
    if len(sentences) < 2:
        raise InputError(f"{data} has one sentence, too few to split; give more, or a test file")
    return split(sentences, seed)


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
