"""The processes that share a job, on torch.distributed. A lone process is a group of one."""

from __future__ import annotations

import atexit
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from lingprobe.utils.errors import InputError
from lingprobe.utils.terminal import is_one_of_several

Item = TypeVar("Item")
Result = TypeVar("Result")

# A rank may wait this long for a slower one. A dead one closes its sockets, which ends the wait at once.
_TIMEOUT = timedelta(hours=6)


def process_group(distributed: bool) -> ProcessGroup:
    """Every rank of a torchrun job, if `distributed` and there is one; else this process alone."""
    joined = distributed and dist.is_available() and (dist.is_initialized() or is_one_of_several())
    return _everyone() if joined else ProcessGroup()


class ProcessGroup:
    """Every rank must call the same methods in the same order."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        return items[self.rank :: self.size]

    def gather(self, value: Item) -> list[Item]:
        """Every rank's value, for every rank. Tensors in it must be on the host."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _in_contact():
            dist.all_gather_object(values, value, self._group)
        return values

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        shares = self.gather([work(item) for item in self.share(items)])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def unless_any_runs_out(self, work: Callable[[], Result]) -> Result:
        """`work`'s result. If any rank's GPU runs out of memory in it, every rank gets that error, to stay in step."""
        try:
            result = work()
        except torch.OutOfMemoryError:
            self.gather(False)
            raise
        if not all(self.gather(True)):
            raise torch.OutOfMemoryError("another rank's GPU is out of memory")
        return result

    def exchange(self, outgoing: Tensor, sent: list[int], incoming: Tensor, received: list[int]) -> None:
        """`outgoing` is flat: `sent[r]` numbers for each rank r in turn. So is `incoming`, with `received[r]`."""
        received, sent = ([count * outgoing.itemsize for count in counts] for counts in (received, sent))
        with _in_contact():
            if outgoing.is_cuda:
                dist.barrier(self._group)  # NCCL would not notice a dead rank before its own timeout
            group = self._gpu_group if outgoing.is_cuda else self._group
            dist.all_to_all_single(incoming.view(torch.uint8), outgoing.view(torch.uint8), received, sent, group)

    def require_same(self, **facts: object) -> None:
        """Each rank reads its own copy of the files, and the copies may differ."""
        first, *others = self.gather(facts)
        for rank, own in enumerate(others, start=1):
            if different := [name for name in first if own[name] != first[name]]:
                raise InputError(f"ranks 0 and {rank} differ in their {different[0]}; give every rank the same")

    def sum_on_host(self, amount: int, resource: object = None) -> int:
        """What the ranks that share this machine, and this resource of it, ask for together."""
        own = socket.gethostname(), resource
        return sum(asked for place, asked in self.gather((own, amount)) if place == own)

    def own_device(self, device: str | torch.device | None) -> str | torch.device | None:
        """Each rank takes its own GPU, unless one is named."""
        if self.size == 1 or str(device) not in ("None", "auto", "cuda") or not torch.cuda.is_available():
            return device
        if (index := int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))) >= torch.cuda.device_count():
            raise InputError(f"this machine has {torch.cuda.device_count()} GPUs; start no more ranks on it than that")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)

    @cached_property
    def _gpu_group(self) -> Any:
        return dist.new_group(backend="nccl")


@cache
def _everyone() -> ProcessGroup:
    with _in_contact():
        if not dist.is_initialized():
            dist.init_process_group("gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        return ProcessGroup(dist.new_group(backend="gloo", timeout=_TIMEOUT))


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"lost contact with another rank, whose own output may say why: {cause}") from error
