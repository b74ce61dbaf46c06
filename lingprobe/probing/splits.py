"""The training and the test sentences. Copies of a text always stay on one side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lingprobe.corpus.sentence import Sentence, first_copies
from lingprobe.models.encoding import RowSource
from lingprobe.solvers.holdout import hold_out
from lingprobe_kernels import HOST

_TEST_SHARE = 0.25
_SHARE_SLACK = 0.05
_ENOUGH_DOCUMENTS = 12


def split(sentences: list[Sentence], seed: int) -> tuple[list[Sentence], list[Sentence]]:
    """75/25 by words. Documents stay whole where there are enough to come near that, and sentences always do."""
    columns = [len(own.words) for own in sentences], [own.document for own in sentences]
    lengths, documents = (torch.tensor(column, device=HOST) for column in columns)
    texts = torch.tensor(first_copies(sentence.text for sentence in sentences), device=HOST)

    def held_by(groups: Tensor) -> Tensor:
        of_word = groups.repeat_interleave(lengths)
        held = torch.isin(groups, of_word[hold_out(of_word, _TEST_SHARE, seed)[1]])
        return held & ~torch.isin(texts, texts[~held])

    # Where stock phrases link most documents, those are kept whole but for the phrases, which then train.
    choices = (held_by(own) for own in (_linked(documents, texts), documents) if len(own.unique()) >= _ENOUGH_DOCUMENTS)
    near = (held for held in choices if abs(lengths[held].sum() / lengths.sum() - _TEST_SHARE) <= _SHARE_SLACK)
    marked = list(zip(sentences, next(near, held_by(texts)).tolist(), strict=True))
    return [sentence for sentence, held in marked if not held], [sentence for sentence, held in marked if held]


def _linked(documents: Tensor, texts: Tensor) -> Tensor:
    """For each sentence, the lowest document that its own is joined to by a chain of equal sentences."""
    lowest = documents
    while True:
        before = lowest
        for groups in texts, documents:
            least = lowest.new_zeros(int(groups.max()) + 1)
            lowest = least.scatter_reduce_(0, groups, lowest, "amin", include_self=False)[groups]
        if torch.equal(lowest, before):
            return lowest


def text_numbers(sources: Sequence[RowSource]) -> Tensor:
    """For each row, the number of its sentence among the distinct ones: what is held out and resampled as a whole."""
    numbers: dict[int, int] = {}
    return torch.tensor([numbers.setdefault(own.text_number, len(numbers)) for own in sources], device=HOST)


def training_rows_of(row_counts: list[int]) -> int:
    """For token sequences in order: all up to the one in which three quarters of the rows are reached, but the last."""
    ends = torch.tensor(row_counts, device=HOST).cumsum(0)
    last = torch.searchsorted(ends, ((ends[-1] - 1) * (1 - _TEST_SHARE)).long(), right=True)
    return int(ends[last.clamp_max(len(ends) - 2)])
