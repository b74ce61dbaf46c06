"""A bag's entries as tokens, each with the chance that the entry goes on from there to its end."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from lingprobe.errors import InputError
from lingprobe.models.causal_model import CausalModel, shared_length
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
        self._pieces: dict[int, str] = {}
        self._context = model.start + model.tokenize([_LEAD])[0]

    def spell(self, bag: Bag, any_case: bool, whole_words: bool) -> list[Spelling]:
        """`any_case` adds each entry in lower case, and as it would open a sentence or a line.

        With `whole_words`, an entry also counts by the chance that the word ends there: "imp" mostly goes on.
        """
        forms = [(entry, _LEAD, _inside_a_text(entry)) for entry in bag]
        for entry, _, form in list(forms) if any_case else ():
            opening = entry[0].upper() + entry[1:]
            others = (_LEAD, form.lower()), (_LEAD, form.removesuffix(entry) + opening), (f"{_LEAD}\n", opening)
            forms += [(entry, *other) for other in others]
        if whole_words and all(entry.istitle() for entry in bag):  # a list may be capitalised for its looks alone
            forms += [(entry, before, form.lower()) for entry, before, form in forms]
        encoded = self._tokens_after([(before, form) for _, before, form in forms])
        weights: dict[tuple[int, ...], float] = {}
        for (entry, _, _), tokens in zip(forms, encoded, strict=True):
            if not tokens:
                raise InputError(f"the model's tokenizer cannot spell the bag entry {entry!r}")
            if len(tokens) > _LONGEST_ENTRY:
                raise InputError(f"the bag entry {entry[:40]!r}... is over {_LONGEST_ENTRY} tokens; give one per line")
            weights.setdefault(tokens, bag[entry])
        self._measure([tokens for tokens in weights if tokens not in self._chances])
        if whole_words:
            self._measure_ends([tokens for tokens in weights if tokens not in self._ends])
            weights = {tokens: weight * self._ends[tokens] for tokens, weight in weights.items()}
        return [Spelling(tokens, [weight * c for c in self._chances[tokens]]) for tokens, weight in weights.items()]

    def single_tokens(self, entries: Iterable[str]) -> list[int]:
        """Of those entries that take just one."""
        encoded = self._tokens_after([(_LEAD, _inside_a_text(entry)) for entry in entries])
        return [tokens[0] for tokens in encoded if len(tokens) == 1]

    def piece(self, token: int) -> str:
        """What the token spells inside a text."""
        if token not in self._pieces:
            self._pieces[token] = self._model.continuation(self._context, [token])
        return self._pieces[token]

    def pieces(self, context: list[int], token_ids: list[int], text: str) -> list[str]:
        """Each token's part of `text`, which they spell after `context`. A split character goes to its last token."""
        ends = [0]
        for count, token in enumerate(token_ids, start=1):
            piece = self.piece(token)
            if count < len(token_ids) and "\ufffd" not in piece and text.startswith(piece, ends[-1]):
                ends.append(ends[-1] + len(piece))
            else:
                ends.append(max(shared_length(text, self._model.continuation(context, token_ids[:count])), ends[-1]))
        return [text[start:end] for start, end in pairwise(ends)]

    def _tokens_after(self, texts: Sequence[tuple[str, str]]) -> Iterator[tuple[int, ...]]:
        """For each lead and form, the form's own tokens; none if the tokenizer cannot spell it there."""
        leads = dict(zip((_LEAD, f"{_LEAD}\n"), self._model.tokenize([_LEAD, f"{_LEAD}\n"]), strict=True))
        for (before, _), token_ids in zip(texts, self._model.tokenize(list(map("".join, texts))), strict=True):
            lead = leads[before]
            tokens = tuple(token_ids[len(lead) :])
            yield tokens if token_ids[: len(lead)] == lead and self._model.tokenizer.unk_token_id not in tokens else ()

    def _measure(self, entries: list[tuple[int, ...]]) -> None:
        lead, phrases = self._context, [tokens for tokens in entries if len(tokens) > 1]
        self._chances |= {tokens: [1.0] for tokens in entries}
        scored = self._model.decoder.log_probabilities([[*lead, *tokens] for tokens in phrases], len(lead) + 1)
        for tokens, later in zip(phrases, scored, strict=True):
            from_the_end = accumulate(reversed(later), initial=0.0)
            self._chances[tokens] = [math.exp(max(total, _LOWEST_LOG_CHANCE)) for total in from_the_end][::-1]

    def _measure_ends(self, entries: list[tuple[int, ...]]) -> None:
        lead = self._context
        followers = self._model.decoder.likeliest_next([[*lead, *tokens] for tokens in entries], _FOLLOWERS)
        for tokens, shares in zip(entries, followers, strict=True):
            text = self._model.continuation(lead, list(tokens))
            ending = sum(share for token, share in shares.items() if not joins(text, self.piece(token)))
            self._ends[tokens] = max(ending / sum(shares.values()), _LOWEST_END_CHANCE)


def _inside_a_text(entry: str) -> str:
    return " " * follows_a_space(entry) + entry
