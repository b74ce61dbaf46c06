"""Output that no one reads any more, as after `| head`, costs no results."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO, cast


def lenient(stream: TextIO | None) -> TextIO:
    """The stream, except that it discards what it is given once its reader has gone. None is a closed one."""
    return cast(TextIO, _Lenient(stream or io.StringIO()))


def discard_rest(stream: TextIO) -> None:
    """Or Python would meet the broken pipe again when it flushes at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _Lenient:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except BrokenPipeError:
            with suppress(io.UnsupportedOperation):  # a stream with no file behind it
                discard_rest(self._stream)
