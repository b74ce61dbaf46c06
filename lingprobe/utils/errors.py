"""The error that a user can put right, and the check that raises it most often."""

from collections.abc import Collection


class InputError(ValueError):
    """Bad data or settings. The message names the cause; the command line prints it with no traceback."""

    __module__ = "lingprobe"


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
