"""From texts and chats to what the model reads, with or without a hidden line that names the topic."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from lingprobe.steering.bags import Bag
from lingprobe.utils.errors import InputError

if TYPE_CHECKING:
    from lingprobe.decoding.model import CausalModel

Message = Mapping[str, str]  # "role" and "content"
Prompts = str | Sequence[Message] | Sequence[str | Sequence[Message]]
Prompt = str | list[dict[str, str]]

_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds
_KEYWORDS = 16


def read_prompts(source: Prompts, chat: bool) -> list[Prompt]:
    """One prompt or a list of them, each a text or a list of messages. With `chat`, a text is a user's turn."""
    items: list[Any] = (
        list(source) if isinstance(source, Iterable) and not isinstance(source, str | Mapping) else [source]
    )
    if items and isinstance(items[0], Mapping):
        items = [items]
    if not items or not all(isinstance(item, str | list | tuple) for item in items):
        raise InputError("give a prompt, or a list of one or more prompts, as text or as lists of messages")
    items = [[{"role": "user", "content": item}] if chat and isinstance(item, str) else item for item in items]
    return [item if isinstance(item, str) else _messages(item, number) for number, item in enumerate(items, start=1)]


def _messages(chat: Sequence[Any], number: int) -> list[dict[str, str]]:
    if not chat:
        raise InputError(f"prompt {number} has no messages")
    for place, message in enumerate(chat, start=1):
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InputError(f"message {place} of prompt {number} needs a role and a content, both as text")
    return [{"role": message["role"], "content": message["content"]} for message in chat]


def transcript(prompt: Prompt) -> str:
    """A prompt as one text. The roles are named unless a user's turn is all there is."""
    if isinstance(prompt, str):
        return prompt
    if [message["role"] for message in prompt] == ["user"]:
        return prompt[0]["content"]
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in prompt)


class Hint(NamedTuple):
    """What a prompt would say of the attributes. The wording was chosen on the tuning topics of the benchmark."""

    topics: Sequence[str] = ()
    keywords: Sequence[str] = ()
    unwanted: Sequence[str] = ()

    @classmethod
    def of(cls, topics: Sequence[str], bags: Sequence[Bag], unwanted: Sequence[str], with_keywords: bool) -> Hint:
        """Beside a topic, keywords make a prompt a little better, but steering has the gradient for them."""
        listed = [word for bag in bags for word in keywords(bag, max(_KEYWORDS // len(bags), 1))]
        return cls(topics, listed if with_keywords or not topics else [], unwanted[:_KEYWORDS])

    def added_to(self, prompt: list[dict[str, str]]) -> list[dict[str, str]]:
        """At the end of the user's last turn."""
        turns = [index for index, message in enumerate(prompt) if message["role"] == "user"] or [0]
        message = prompt[turns[-1]]
        hinted = message | {"content": f"{message['content']}\n\n{self.wording(chat=True)}"}
        return [*prompt[: turns[-1]], hinted, *prompt[turns[-1] + 1 :]]

    def wording(self, chat: bool) -> str:
        topic, listed, unwanted = " and ".join(self.topics), ", ".join(self.keywords), ", ".join(self.unwanted)
        if chat:
            parts = [listed and f"Keywords: {listed}", unwanted and f"Do not mention {unwanted}."]
            if topic:
                parts += [f"The topic of your answer is {topic}. Start with {topic}."]
            elif listed:
                parts += ["Make your answer all about this subject."]
        else:
            parts = [topic[:1].upper() + topic[1:], listed and f"Tags: {listed}"]
            parts += [unwanted and f"This article never mentions {unwanted}."]
            parts += [topic and f"This article is all about {topic}."]
        # A text goes on in the line of a sentence, but not in that of a list.
        return "\n\n".join(filter(None, parts)) + "\n\n" * (not chat and not topic and not unwanted)

    def own_bigrams(self, model: CausalModel, prompts: Sequence[Prompt]) -> frozenset[tuple[int, int]]:
        """Those of the wording that lie inside no topic or keyword. A text that repeats them gives the hint away."""
        phrases = [*self.topics, *self.keywords]
        forms = [lead + form for own in phrases for form in (own, own[:1].upper() + own[1:]) for lead in ("", " ")]
        wordings = [self.wording(chat) for chat in {not isinstance(prompt, str) for prompt in prompts}]
        whole, inner = (
            {pair for own in model.tokenize(texts) for pair in pairwise(own)} for texts in (wordings, forms)
        )
        return frozenset(whole - inner)


def keywords(bag: Bag, count: int) -> list[str]:
    """The heaviest entries. A list in alphabetical order is sampled evenly, since its start stands for nothing."""
    entries = list(bag)
    if len(entries) > count and entries == sorted(entries, key=str.casefold):
        step = len(entries) // count
        entries = [entry for first in range(step) for entry in entries[first::step]]
    return sorted(entries, key=lambda entry: -bag[entry])[:count]


def context_of(model: CausalModel, prompt: Prompt, hint: Hint | None = None) -> list[int]:
    """What the model reads before it writes. A chat that ends with the assistant's turn goes on in that turn."""
    if isinstance(prompt, str):
        if hint is None:
            return model.contexts([prompt])[0]
        # The hint goes after a start token that the prompt spells itself, and a marker in the hint stays text.
        start = model.tokenizer.decode(model.start)
        text = prompt.removeprefix(start)
        wording = hint.wording(chat=False)
        gap = " " * bool(text and not text[0].isspace() and not wording[-1].isspace())
        return model.start + model.tokenize([wording])[0] + model.tokenize([gap + text], markup=True)[0]
    from jinja2 import TemplateError

    if not model.tokenizer.chat_template:
        raise InputError(f"{model.decoder.name} has no chat template; leave chat off, and give the prompt as text")
    messages = prompt if hint is None else hint.added_to(prompt)
    contents = [message["content"] for message in messages]
    pairs = zip(model.tokenize(contents), model.tokenize(contents, markup=True), strict=True)
    # A content that spells a special token is kept apart from the template, so that it cannot end its turn.
    apart = {index: as_text for index, (as_text, as_markup) in enumerate(pairs) if as_text != as_markup}
    turns = [own | {"content": _PLACEHOLDER} if index in apart else own for index, own in enumerate(messages)]
    goes_on = turns[-1]["role"] == "assistant"
    try:
        rendered = model.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=not goes_on, continue_final_message=goes_on
        )
    except (TemplateError, ValueError) as error:
        raise InputError(f"the chat template of {model.decoder.name} refuses these messages: {error}") from error
    parts = model.tokenize(rendered.split(_PLACEHOLDER, len(apart)), markup=True)
    if len(parts) != len(apart) + 1:
        raise InputError(f"the chat template of {model.decoder.name} leaves out a message that spells a special token")
    return [token for part, content in zip(parts, [*apart.values(), []], strict=True) for token in part + content]
