"""Users' text stays text in a terminal."""

import unicodedata


def printable(text: str) -> str:
    """Control characters are spelled out, so that none can move the cursor or start an escape sequence."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character for character in text
    )
