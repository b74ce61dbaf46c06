"""What torchrun tells each process. Reading it needs no torch."""

import os


def is_one_of_several() -> bool:
    return all(name in os.environ for name in ("RANK", "MASTER_ADDR")) and os.environ.get("WORLD_SIZE", "1") != "1"


def is_follower() -> bool:
    """One of the ranks that work, but neither print nor write."""
    return is_one_of_several() and os.environ["RANK"] != "0"
