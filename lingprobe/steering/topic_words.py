"""A bag for a topic in free text: the words that the model finds likelier once it is told the topic."""

import re

from torch import Tensor

from lingprobe.decoding.model import CausalModel
from lingprobe.steering.attributes import BagEncoder
from lingprobe.steering.bags import Bag
from lingprobe.steering.prompts import Hint
from lingprobe.utils.errors import InputError

_NO_TOPIC = "things"
_TEXT = " It has to do with the way that people use their"  # of no topic, with many places for a word of one
_WORDS, _CANDIDATES = 40, 400
_MAX_TOPIC_TOKENS = 200
_LIKELY_COUNTS = 0.15  # rare words rise the most, but the model would seldom say them


class TopicWords:
    def __init__(self, model: CausalModel, bag_encoder: BagEncoder) -> None:
        self._model, self._bag_encoder = model, bag_encoder
        self._baseline = self._log_probabilities(_NO_TOPIC)
        self._found: dict[str, Bag] = {}

    def bag(self, topic: str) -> Bag:
        """Whole words of one token. If the vocabulary has none to offer, the topic's own words."""
        if topic not in self._found:
            if len(self._model.tokenize([topic])[0]) > _MAX_TOPIC_TOKENS:
                raise InputError(f"the topic {topic[:40]!r}... is over {_MAX_TOPIC_TOKENS} tokens; give a few words")
            told = self._log_probabilities(topic)
            scores = told - self._baseline + _LIKELY_COUNTS * told
            pieces = map(self._bag_encoder.piece, scores.topk(min(_CANDIDATES, len(scores))).indices.tolist())
            words = [piece[1:] for piece in pieces if re.fullmatch(r" [^\W\d_]{3,}", piece)]
            self._found[topic] = dict.fromkeys(words[:_WORDS] or topic.split(), 1.0)
        return self._found[topic]

    def _log_probabilities(self, topic: str) -> Tensor:
        """[vocabulary]: the mean over the places in a text that follows the topic's hint."""
        model = self._model
        hint, text = model.tokenize([Hint([topic]).wording(chat=False), _TEXT])
        tokens = (model.start + hint + text)[-model.decoder.context :]
        return model.decoder.text_log_probabilities(tokens, first=max(len(tokens) - len(text), 1)).mean(0)
