"""A conversation through its model's own template: its tokens, and which of them belong to the pooled messages."""

from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from lingprobe.data.sentence import Chat
from lingprobe.utils.errors import InputError

_PLACEHOLDER = "\U0010fffd"  # for private use, so no text starts or ends with it


def render(tokenizer: Any, chat: Chat, blank: int | None = None) -> str:
    """With a placeholder for the content of message `blank`."""
    if not getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"{chat.place}: these are messages, but the model has no chat template; give a chat model as --model, or "
            "a column of strings as --text-column"
        )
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
    start = len(commonprefix([rendered, other]))
    return range(start, len(rendered) - len(commonprefix([rendered[start:][::-1], other[start:][::-1]])))
