"""A conversation through its model's own template: its text, and where each message's content lies in it."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from lingprobe.data.sentence import Chat
from lingprobe.utils.errors import InputError

_PLACEHOLDER = "\U0010fffd"  # for private use, so no text starts or ends with it


def require_template(tokenizer: Any, chat: Chat) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"{chat.place}: these are messages, but the model has no chat template; give a chat model as --model, or "
            "a column of strings as --text-column"
        )


def render(tokenizer: Any, chat: Chat, blank: int | None = None) -> str:
    """With a placeholder for the content of message `blank`."""
    messages = [own | {"content": _PLACEHOLDER} if number == blank else own for number, own in enumerate(chat.messages)]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise InputError(f"{chat.place}: the model's chat template refuses these messages: {error}") from error


def content_span(tokenizer: Any, chat: Chat, rendered: str, number: int) -> range:
    """The characters that change with a message's content.

    A search for the content could find a marker or an earlier message, and would miss one that the template trims.
    """
    other = render(tokenizer, chat, number)
    start = shared_length(rendered, other)
    return range(start, len(rendered) - shared_length(rendered[start:][::-1], other[start:][::-1]))


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that two sequences have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
