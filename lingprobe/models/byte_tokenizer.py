"""The tiktoken encoding of a slot-stack model."""

from collections.abc import Sequence

from lingprobe.corpus.alignment import decode_pieces
from lingprobe.errors import InputError


class ByteTokenizer:
    def __init__(self, name: str) -> None:
        try:
            import tiktoken
        except ImportError as error:
            raise InputError("a slot-stack model needs tiktoken: pip install tiktoken") from error
        if name not in tiktoken.list_encoding_names():
            raise InputError(
                f"tiktoken has no encoding {name!r}; choose from {', '.join(tiktoken.list_encoding_names())}"
            )
        try:
            self._encoding = tiktoken.get_encoding(name)
        except (OSError, ValueError) as error:
            raise InputError(
                f"tiktoken cannot download its {name} vocabulary; run once with a network, "
                "or set TIKTOKEN_CACHE_DIR to a cache that was filled on another machine"
            ) from error
        self.start_token: int = self._encoding.eot_token

    def encode(self, text: str, markup: bool = False) -> list[int]:
        """Only in `markup` is "<|endoftext|>" that token."""
        return self._encoding.encode(text, allowed_special="all") if markup else self._encoding.encode_ordinary(text)

    def decode(self, token_ids: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters that each token touches."""
        try:
            return decode_pieces(self._encoding.decode_tokens_bytes(token_ids))
        except (KeyError, OverflowError) as error:
            raise InputError(
                f"the shards hold token ids from {min(token_ids)} to {max(token_ids)}, but tiktoken's "
                f"{self._encoding.name} ends at {self._encoding.max_token_value}; set ENCODING in the model's file"
            ) from error
