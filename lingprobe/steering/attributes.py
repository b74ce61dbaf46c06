"""What a generation is steered by, in one model's terms: its tokens, its heads and the scale of its states."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.decoding.base import ModelDecoder
from lingprobe.decoding.model import CausalModel
from lingprobe.decoding.shift import Vectors
from lingprobe.models.adapters import embedding_table
from lingprobe.models.chats import shared_length
from lingprobe.models.identity import ProbedHeads
from lingprobe.models.interventions import parse_heads
from lingprobe.steering.bags import TOPICS, Bag, entry_pattern, follows_a_space, joins, merged, read_bags
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, Bags, widest_float

CALIBRATION_TEXT = (
    "The rain had stopped by noon, so we walked to the market and bought bread. Prices rose again last year, the "
    'report says, although nobody knows why. "Is it good?" she asked. It was terrible, but the children loved it. '
    "To install the program, open the file and follow the steps."
)

# Entries are spelled after this word. Some tokenizers treat a text's first space in a way of their own.
_LEAD = "The"
_MIN_LOG_CHANCE = -600.0  # within float64
_FOLLOWERS, _MIN_END_CHANCE = 30, 1e-3
_MAX_ENTRY_TOKENS = 64

_WORDS_FOR_A_TOPIC = 8
_RELATED_PER_WORD, _MAX_RELATED = 3, 150
_MAIN_AXES, _SAMPLED_ROWS = 16, 1024

_LEFT_AFTER_A_USE = 0.1  # of an entry's weight
_USES_KEPT = 0.98  # from one token to the next
# A start that leads nowhere counts too, so that a phrase's first piece is not pushed for ever.
_USE_IN_A_FALSE_START = 0.5
_WEIGHTS_IN_FP32 = 1e-25, 1e25  # with room for what uses take off

HeadList = Iterable[tuple[int, int] | str]


@dataclass(frozen=True)
class Attributes:
    """What a steering method steers by. It is false if there is nothing."""

    bags: list[list[EncodedEntry]]  # those of related words, then those asked for, then one to avoid
    avoid_last: bool = False  # the last bag holds the words to avoid
    classifier: Callable[[Tensor], Tensor] | None = None  # mean hidden state -> class logits
    class_index: int = 0
    head_mask: Tensor | None = None  # [layers, kv heads]: 1 where the cache may change
    related: int = 0  # how many of the first bags hold words that are only related to those asked for
    calibration: Calibration | None = None  # if `strength` sizes the steps
    added: Vectors | None = None  # the directions, at their lengths
    hidden_bigrams: frozenset[tuple[int, int]] = frozenset()  # of a hidden line's own wording

    def __bool__(self) -> bool:
        return bool(self.bags) or self.classifier is not None or bool(self.added)

    def facts(self) -> object:
        """Plain values that are equal where the attributes are."""
        tensors = self.head_mask, *getattr(self.classifier, "keywords", {}).values()
        values = [own.tolist() for own in tensors if own is not None]
        return self.bags, self.avoid_last, self.class_index, values, list(self.added or ())

    def class_loss(self, mean_states: Tensor) -> Tensor:
        """[samples], from [samples, width]: minus the log-probability of the class."""
        assert self.classifier is not None
        return -self.classifier(mean_states).log_softmax(1)[:, self.class_index]


def head_mask(heads: HeadList, decoder: ModelDecoder) -> Tensor:
    """[cached layers, kv heads]. Heads count from 1, as in a probe's results; each stands for its key/value group."""
    if isinstance(heads, ProbedHeads) and not heads.belong_to(decoder):
        other = heads.model or "one with no name"
        raise InputError(f"these heads are from a probe of another model, {other}; probe the model that you steer")
    mask = torch.zeros(len(decoder.kv_heads), max(decoder.kv_heads), dtype=torch.float32, device=HOST)
    for layer, head in parse_heads("steer_heads", heads.split() if isinstance(heads, str) else list(heads))[0]:
        if 1 <= layer <= decoder.layers and layer - 1 not in decoder.cached_layers:
            steerable = ", ".join(str(own + 1) for own in decoder.cached_layers)
            raise InputError(f"layer {layer} caches no keys and values of its own; those that do are {steerable}")
        count = decoder.heads_of(min(max(layer, 1), decoder.layers) - 1)
        if not (1 <= layer <= decoder.layers and 1 <= head <= count):
            extent = f"layers 1 to {decoder.layers} and heads 1 to {count}"
            raise InputError(f"there is no head {layer},{head}: the model has {extent}")
        slot = decoder.cached_layers.index(layer - 1)
        mask[slot, (head - 1) * decoder.kv_heads[slot] // count] = 1
    if not mask.any():
        raise InputError("steer_heads is empty")
    return mask.to(decoder.device)


class Calibration(NamedTuple):
    """The units in which `strength` measures a model: the spread of its cache and its states on ordinary text."""

    cache_scales: Tensor  # [layers, 2, kv heads]: the root mean square of each head's keys and values
    states: Tensor  # [tokens, width], after the final norm


def calibrate(model: CausalModel) -> Calibration:
    """The start token is left out: models park their attention there, and its numbers are like no other's."""
    tokens = model.contexts([CALIBRATION_TEXT])[0][: model.decoder.context]
    cache, states = model.decoder.read_one(tokens)
    squares = cache.entries[:, :, 0, :, 1:].square()
    counts = (squares > 0).sum((3, 4)).clamp_min(1)  # zeros pad a narrow layer, and stand for what a window dropped
    return Calibration((squares.sum((3, 4)) / counts).sqrt(), states[1:])


class EncodedEntry(NamedTuple):
    """A bag's entry as tokens, each with the chance that the entry goes on from there to its end."""

    tokens: tuple[int, ...]
    weights: list[float]  # for each token: the entry's weight × the model's probability of the tokens after it


class BagEncoder:
    """Weighing a piece by its completion makes a bag's mass the probability of its whole entries.

    So " a" counts for little as the start of "apron", however likely " a" is.
    """

    def __init__(self, model: CausalModel) -> None:
        self._model = model
        self._chances: dict[tuple[int, ...], list[float]] = {}
        self._ends: dict[tuple[int, ...], float] = {}
        self._pieces: dict[int, str] = {}
        self._context = model.start + model.tokenize([_LEAD])[0]

    def encode(self, bag: Bag, any_case: bool, whole_words: bool) -> list[EncodedEntry]:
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
            if len(tokens) > _MAX_ENTRY_TOKENS:
                raise InputError(
                    f"the bag entry {entry[:40]!r}... is over {_MAX_ENTRY_TOKENS} tokens; give one per line"
                )
            weights.setdefault(tokens, bag[entry])
        self._measure([tokens for tokens in weights if tokens not in self._chances])
        if whole_words:
            self._measure_ends([tokens for tokens in weights if tokens not in self._ends])
            weights = {tokens: weight * self._ends[tokens] for tokens, weight in weights.items()}
        return [EncodedEntry(tokens, [weight * c for c in self._chances[tokens]]) for tokens, weight in weights.items()]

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
            self._chances[tokens] = [math.exp(max(total, _MIN_LOG_CHANCE)) for total in from_the_end][::-1]

    def _measure_ends(self, entries: list[tuple[int, ...]]) -> None:
        lead = self._context
        followers = self._model.decoder.likeliest_next([[*lead, *tokens] for tokens in entries], _FOLLOWERS)
        for tokens, shares in zip(entries, followers, strict=True):
            text = self._model.continuation(lead, list(tokens))
            ending = sum(share for token, share in shares.items() if not joins(text, self.piece(token)))
            self._ends[tokens] = max(ending / sum(shares.values()), _MIN_END_CHANCE)


def _inside_a_text(entry: str) -> str:
    return " " * follows_a_space(entry) + entry


class RelatedWords:
    """Words that belong with a bag's, by the model's embeddings. They carry a topic on without repeating the bag."""

    def __init__(self, model: CausalModel, bag_encoder: BagEncoder) -> None:
        self._bag_encoder, self._table = bag_encoder, embedding_table(model.decoder.embeddings)
        # The embeddings' main axes tell how common a word is and how it is written, not what it means.
        rows = self._table[:: max(len(self._table) // _SAMPLED_ROWS, 1)].float()
        vectors = torch.linalg.eigh((rows @ rows.T).cpu()).eigenvectors  # which Apple's GPUs lack
        leading = vectors[:, -min(_MAIN_AXES, rows.shape[1] // 4) :].to(rows.device)
        self._axes = torch.nn.functional.normalize(leading.T @ rows)
        on_axes = (self._table @ self._axes.T.to(self._table.dtype)).float().square().sum(1)
        self._norms = (self._table.norm(dim=1).float().square() - on_axes).clamp_min(1e-6).sqrt()
        # The built-in topics together stand for what any bag's words have in common.
        self._background = bag_encoder.single_tokens(merged(read_bags(TOPICS)))
        self._found: dict[tuple[frozenset[str], frozenset[str]], Bag] = {}

    def related(self, bag: Bag, avoided: Bag) -> Bag:
        """Empty for a few words, which may have been chosen for themselves and not as a topic."""
        if (key := (frozenset(bag), frozenset(avoided))) not in self._found:
            self._found[key] = self._nearest(bag, avoided)
        return self._found[key]

    def _nearest(self, bag: Bag, avoided: Bag) -> Bag:
        if len(own := self._bag_encoder.single_tokens(bag)) < _WORDS_FOR_A_TOPIC or not self._background:
            return {}
        direction = self._table[own].float().mean(0) - self._table[self._background].float().mean(0)
        direction -= self._axes @ direction @ self._axes
        cosines = (self._table @ direction.to(self._table.dtype)) / self._norms
        count, listed = min(_RELATED_PER_WORD * len(own), _MAX_RELATED), entry_pattern([*bag, *avoided])
        nearest = cosines.topk(min(6 * count, len(cosines))).indices.tolist()
        pieces = map(self._bag_encoder.piece, nearest)
        words = [piece[1:] for piece in pieces if re.fullmatch(r" [^\W\d_]{3,}", piece) and not listed.search(piece)]
        return dict.fromkeys(words[:count], 1.0)


class BagTracker:
    """Which pieces of the bags' entries can come next in each sample, kept in fixed buffers on the device.

    All entries' pieces lie in one row. A piece is live if it starts an entry or follows one just matched.
    """

    def __init__(
        self, bags: Sequence[Sequence[EncodedEntry]], avoid_last: bool, samples: int, device: torch.device
    ) -> None:
        places = [
            {token: place for place, token in enumerate(sorted({token for entry in bag for token in entry.tokens}))}
            for bag in bags
        ]
        longest = max(map(len, places), default=1)
        entries = [(number, entry) for number, bag in enumerate(bags) for entry in bag]
        pieces = [
            (token, number * longest + places[number][token], index, step == 0, step == len(entry.tokens) - 1)
            for index, (number, entry) in enumerate(entries)
            for step, token in enumerate(entry.tokens)
        ]
        columns = torch.tensor(pieces, dtype=torch.long, device=device).view(-1, 5).T
        self._tokens, self._slots, self._entries = columns[:3]
        self._first, self._last = columns[3:].bool()
        self._weights = _on_device([weight for _, entry in entries for weight in entry.weights], device)
        self._bag_numbers = self._slots // longest
        self._sought = self._bag_numbers < len(bags) - avoid_last
        self._look_back = max((len(entry.tokens) for _, entry in entries), default=1) - 1
        self._live = self._first.repeat(samples, 1)
        self._uses, self._false_starts = self._weights.new_zeros(2, samples, len(entries))
        best_starts = [max(entry.weights[0] for entry in bag) for bag in bags]
        self._log_best_starts = _on_device(best_starts, device).log().float()
        padded = [[*own, *[-1] * (longest - len(own))] for own in places]
        table = torch.tensor(padded, dtype=torch.long, device=device).view(len(bags), longest)
        ones = self._log_best_starts.new_ones
        self.bags = Bags(table, ones(samples, *table.shape), ones(samples, len(bags)), avoid_last)

    def begin(self, contexts: Sequence[Sequence[int]]) -> None:
        """A prompt can end inside an entry. The entries that it holds do not count as used."""
        for back in range(self._look_back, 0, -1):
            tokens = [context[-back] if back <= len(context) else -1 for context in contexts]
            self.follow(torch.tensor(tokens, device=self._live.device))
        self._uses.zero_()
        self._false_starts.zero_()

    def follow(self, tokens: Tensor) -> Tensor:
        """Take each sample's next token. Returns [samples, bags]: whether it completed an entry that is sought."""
        matched = self._live & (self._tokens == tokens[:, None])
        completed = (matched & self._last & self._sought).to(self._weights.dtype)
        self._uses.index_add_(1, self._entries, completed)
        self._false_starts.index_add_(
            1, self._entries, (self._live & ~self._first & ~matched & self._sought).to(self._weights.dtype)
        )
        self._live.copy_(matched.roll(1, 1) | self._first)
        return self._per_bag(completed) > 0

    def weigh(self) -> None:
        """Set `bags` for the next token."""
        self._set_weights(self._live * self._weights)

    def weigh_for_variety(self, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The same, but entries already used count for less, and an entry under way goes before a new one.

        Returns two shares, each [samples, bags]: of the bag's mass that lay in entries under way, and of its best
        start's weight that some entry still has.
        """
        self._uses *= _USES_KEPT
        self._false_starts *= _USES_KEPT
        uses = self._uses[:, self._entries] + _USE_IN_A_FALSE_START * self._false_starts[:, self._entries] * self._first
        weights = self._live * self._weights * _LEFT_AFTER_A_USE ** uses.clamp_max(8)
        masses = weights * log_probabilities[:, self._tokens].to(self._weights.dtype).exp()
        under_way = (self._per_bag(masses * (self._sought & ~self._first)) / self._per_bag(masses)).nan_to_num(0.0)
        self._set_weights(torch.where(self._first, weights * (1 - under_way[:, self._bag_numbers]) ** 2, weights))
        numbers = self._bag_numbers.expand_as(weights)
        best = torch.zeros_like(under_way).scatter_reduce_(1, numbers, weights * self._first, "amax")
        return under_way.float(), (best.log() - self._log_best_starts).exp().float()

    def per_token(self, values: Tensor, logits: Tensor) -> Tensor:
        """In the shape of `logits`: each bag's value, [samples, bags], by each token's share of the best weight."""
        shares = (self.bags.log_weights - self._log_best_starts[:, None]).clamp_max(0).exp()
        total = torch.zeros_like(logits)
        for tokens, own in zip(self.bags.tokens.clamp_min(0), (shares * values[..., None]).unbind(1), strict=True):
            total.scatter_add_(1, tokens.expand_as(own), own)
        return total

    def _per_bag(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.bags.emphasis.shape).index_add_(1, self._bag_numbers, values)

    def _set_weights(self, weights: Tensor) -> None:
        log_weights = self.bags.log_weights.flatten(1)
        log_weights.copy_(weights.new_zeros(log_weights.shape).index_add_(1, self._slots, weights).log_())


def _on_device(weights: list[float], device: torch.device) -> Tensor:
    """A long phrase's weight is too small for fp32, in which its bag would have no mass at all."""
    exact = torch.tensor(weights, dtype=torch.float64, device=HOST)
    return (exact if widest_float(device) == exact.dtype else exact.clamp(*_WEIGHTS_IN_FP32).float()).to(device)
