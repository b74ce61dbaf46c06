"""Words that belong with a bag's, by the model's own embeddings. They carry a topic on without repeating the bag."""

import re

import torch

from lingprobe.models.causal_model import CausalModel
from lingprobe.steering.bags import TOPICS, Bag, entry_pattern, merged, read_bags
from lingprobe.steering.spelling import Speller

_WORDS_FOR_A_TOPIC = 8
_RELATED_PER_WORD, _MOST_RELATED = 3, 150
_MAIN_AXES, _SAMPLED_ROWS = 16, 1024


class Thesaurus:
    def __init__(self, model: CausalModel, speller: Speller) -> None:
        self._speller, self._table = speller, model.decoder.embeddings.weight.detach()
        # The embeddings' main axes tell how common a word is and how it is written, not what it means.
        rows = self._table[:: max(len(self._table) // _SAMPLED_ROWS, 1)].float()
        vectors = torch.linalg.eigh((rows @ rows.T).cpu()).eigenvectors  # which Apple's GPUs lack
        leading = vectors[:, -min(_MAIN_AXES, rows.shape[1] // 4) :].to(rows.device)
        self._axes = torch.nn.functional.normalize(leading.T @ rows)
        on_axes = (self._table @ self._axes.T.to(self._table.dtype)).float().square().sum(1)
        self._norms = (self._table.norm(dim=1).float().square() - on_axes).clamp_min(1e-6).sqrt()
        # The built-in topics together stand for what any bag's words have in common.
        self._background = speller.single_tokens(merged(read_bags(TOPICS)))
        self._found: dict[tuple[frozenset[str], frozenset[str]], Bag] = {}

    def related(self, bag: Bag, avoided: Bag) -> Bag:
        """None for a few words, which may have been chosen for themselves and not as a topic."""
        if (key := (frozenset(bag), frozenset(avoided))) not in self._found:
            self._found[key] = self._nearest(bag, avoided)
        return self._found[key]

    def _nearest(self, bag: Bag, avoided: Bag) -> Bag:
        if len(own := self._speller.single_tokens(bag)) < _WORDS_FOR_A_TOPIC or not self._background:
            return {}
        direction = self._table[own].float().mean(0) - self._table[self._background].float().mean(0)
        direction -= self._axes @ direction @ self._axes
        cosines = (self._table @ direction.to(self._table.dtype)) / self._norms
        count, listed = min(_RELATED_PER_WORD * len(own), _MOST_RELATED), entry_pattern([*bag, *avoided])
        nearest = cosines.topk(min(6 * count, len(cosines))).indices.tolist()
        pieces = map(self._speller.piece, nearest)
        words = [piece[1:] for piece in pieces if re.fullmatch(r" [^\W\d_]{3,}", piece) and not listed.search(piece)]
        return dict.fromkeys(words[:count], 1.0)
