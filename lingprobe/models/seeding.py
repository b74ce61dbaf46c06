"""New weights that a seed decides, while the caller's random numbers go on as if nothing had been drawn."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lingprobe_kernels import HOST

# A fork waits for it, or it would stay locked in the new process. Its holder may fork too, in a user's file.
_BORROWING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_BORROWING.acquire, after_in_parent=_BORROWING.release, after_in_child=_BORROWING.release
    )


class OwnGenerator(TorchDispatchMode):
    """This thread's draws on the host come from a generator that no other thread can reach."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator(HOST).manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (seedable := _with_generator(func)) and kwargs.get("generator") is None:
            place = kwargs.get("device") or next((own.device for own in args if isinstance(own, torch.Tensor)), HOST)
            if place == HOST:
                return seedable(*args, **kwargs | {"generator": self._generator})
        return func(*args, **kwargs)


@cache
def _with_generator(operation: Any) -> Any:
    """The overload that takes the same arguments and a generator, if the operation draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return None

    def arguments(overload: Any) -> dict[str, str]:
        return {own.name: str(own.type) for own in overload._schema.arguments if own.name != "generator"}

    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads())
    seedable = (own for own in overloads if any(a.name == "generator" and a.kwarg_only for a in own._schema.arguments))
    return next((own for own in seedable if arguments(own) == arguments(operation)), None)


@contextmanager
def borrowed_generator(seed: int) -> Iterator[None]:
    """torch's default one, for a user's code, which may call `torch.manual_seed` and count on it."""
    with _BORROWING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
