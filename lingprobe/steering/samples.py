"""What a generation returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    prompt: str
    text: str  # the new text only
    token_ids: list[int]  # the new tokens, without an end token that stopped them
    loss: list[list[float]]  # [steered token][iteration]
    steered: bool
