"""A bag's entries as tokens, each with the chance that the entry goes on from there to its end."""

import math
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from lingprobe.errors import InputError
from lingprobe.models.causal_model import CausalModel
from lingprobe.steering.bags import Bag, follows_a_space, joins

# Entries are spelled after this word. Some tokenizers treat a text's first space in a way of their own.
_LEAD = "The"
_LOWEST_LOG_CHANCE = -600.0  # within float64
_FOLLOWERS, _LOWEST_END_CHANCE = 30, 1e-3
_LONGEST_ENTRY = 64  # tokens


class Spelling(NamedTuple):
    tokens: tuple[int, ...]
    weights: list[float]  # for each token: the entry's weight × the model's probability of the tokens after it


class Speller:
    """Weighing a piece by its completion makes a bag's mass the probability of its whole entries.

    So " a" counts for little as the start of "apron", however likely " a" is.
    """

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._chances: dict[tuple[int, ...], list[float]] = {}
        self._ends: dict[tuple[int, ...], float] = {}

    def spell(self, bag: Bag, any_case: bool, whole_words: bool) -> list[Spelling]:
        """`any_case` adds each entry in lower case, and as it would open a sentence or a line.

        With `whole_words`, an entry also counts by the chance that the word ends there: "imp" mostly goes on.
        """
        forms = [(entry, _LEAD, " " * follows_a_space(entry) + entry) for entry in bag]
        for entry, _, form in list(forms) if any_case else ():
            opening = entry[0].upper() + entry[1:]
            others = (_LEAD, form.lower()), (_LEAD, form.removesuffix(entry) + opening), (f"{_LEAD}\n", opening)
            forms += [(entry, *other) for other in others]
        if whole_words and all(entry.istitle() for entry in bag):  # a list may be capitalised for its looks alone
            forms += [(entry, before, form.lower()) for entry, before, form in forms]
        leads = dict(zip((_LEAD, f"{_LEAD}\n"), self._model.tokenize([_LEAD, f"{_LEAD}\n"]), strict=True))
        encoded = self._model.tokenize([before + form for _, before, form in forms])
        weights: dict[tuple[int, ...], float] = {}
        for (entry, before, _), token_ids in zip(forms, encoded, strict=True):
            lead = leads[before]
            tokens = tuple(token_ids[len(lead) :])
            if not tokens or token_ids[: len(lead)] != lead or self._model.tokenizer.unk_token_id in tokens:
                raise InputError(f"the model's tokenizer cannot spell the bag entry {entry!r}")
            if len(tokens) > _LONGEST_ENTRY:
                raise InputError(f"the bag entry {entry[:40]!r}... is over {_LONGEST_ENTRY} tokens; give one per line")
            weights.setdefault(tokens, bag[entry])
        context = self._model.start + leads[_LEAD]
        self._measure([tokens for tokens in weights if tokens not in self._chances], context)
        if whole_words:
            self._measure_ends([tokens for tokens in weights if tokens not in self._ends], context)
            weights = {tokens: weight * self._ends[tokens] for tokens, weight in weights.items()}
        return [Spelling(tokens, [weight * c for c in self._chances[tokens]]) for tokens, weight in weights.items()]

    def _measure(self, entries: list[tuple[int, ...]], lead: list[int]) -> None:
        phrases = [tokens for tokens in entries if len(tokens) > 1]
        self._chances |= {tokens: [1.0] for tokens in entries}
        scored = self._model.decoder.log_probabilities([[*lead, *tokens] for tokens in phrases], len(lead) + 1)
        for tokens, later in zip(phrases, scored, strict=True):
            from_the_end = accumulate(reversed(later), initial=0.0)
            self._chances[tokens] = [math.exp(max(total, _LOWEST_LOG_CHANCE)) for total in from_the_end][::-1]

    def _measure_ends(self, entries: list[tuple[int, ...]], lead: list[int]) -> None:
        followers = self._model.decoder.likeliest_next([[*lead, *tokens] for tokens in entries], _FOLLOWERS)
        piece = cache(lambda token: self._model.continuation(lead, [token]))
        for tokens, shares in zip(entries, followers, strict=True):
            text = self._model.continuation(lead, list(tokens))
            ending = sum(share for token, share in shares.items() if not joins(text, piece(token)))
            self._ends[tokens] = max(ending / sum(shares.values()), _LOWEST_END_CHANCE)
