"""Users' text stays text in a terminal."""

import unicodedata


def printable(text: str, keep: str = "") -> str:
    """Control characters are spelled out, so that none can start an escape sequence; all but those in `keep`."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs") and character not in keep
        else character
        for character in text
    )
