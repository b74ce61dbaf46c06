"""What a CUDA graph is to a GPU: a step's arithmetic, recorded once, without the Python and autograd around it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}
_recording: ContextVar["OpGraph | None"] = ContextVar("op_graph", default=None)


class OpGraph(TorchDispatchMode):
    """Every intermediate tensor stays where it is, up to `max_bytes` of them. Past that, the graph is not `usable`.

    Nor is it if the step reads a tensor's values in Python, which might lead it elsewhere next time.
    """

    def __init__(self, max_bytes: int) -> None:
        super().__init__()
        self.usable, self._room = True, max_bytes
        self._calls: list[Callable[[], object]] = []
        self._kept: list[Tensor] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        previous = _recording.set(self)
        try:
            with self, _ListReads(self):
                yield
        finally:
            _recording.reset(previous)

    def play(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.usable:
            self._note(func, args, kwargs or {}, result)
        if not self.usable:
            self._calls, self._kept = [], []
        return result

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if func is torch.ops.aten.lift_fresh.default:  # a constant from Python, which the step may go on to change
            func, args = torch.ops.aten.clone.default, (result.clone(),)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return
        inputs: set[int] = set()
        args, kwargs = _pinned(args, inputs), {name: _pinned(value, inputs) for name, value in kwargs.items()}
        outputs = _pinned(result if isinstance(result, tuple | list) else [result], set())
        new = [own for own in outputs if isinstance(own, Tensor) and own.untyped_storage().data_ptr() not in inputs]
        self._kept += new
        self._room -= sum(own.nbytes for own in new)
        self.usable = self._room >= 0 and _is_repeatable(func, args)
        if func._schema.is_mutable:
            self._calls.append(partial(func._op, *args, **kwargs))
        elif new and "empty" not in func.__name__:
            self._calls.append(_refill(func, args, kwargs, outputs))


class _ListReads(TorchFunctionMode):
    """`tolist` reads a tensor's values without any operation that a graph would see."""

    def __init__(self, graph: OpGraph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._graph.usable &= func is not Tensor.tolist
        return func(*args, **(kwargs or {}))


def note_launch(launch: Callable[..., object], *arguments: object) -> None:
    """For compiled code, whose work torch does not see."""
    if (graph := _recording.get()) is not None and graph.usable:
        graph._calls.append(partial(launch, *arguments))


def _pinned(value: Any, storages: set[int]) -> Any:
    """With its tensors detached, so that no later change to their shapes reaches it. Their storages are noted."""
    if isinstance(value, Tensor):
        storages.add(value.untyped_storage().data_ptr())
        return value.detach()
    return [_pinned(item, storages) for item in value] if isinstance(value, tuple | list) else value


def _is_repeatable(func: Any, args: Any) -> bool:
    if func is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
        return all(index is None or index.dtype != torch.bool for index in args[1])
    # Attention is marked as random for the sake of dropout, which inference has none of.
    return "scaled_dot_product" in func.__name__ or _UNREPEATABLE.isdisjoint(func.tags)


def _refill(func: Any, args: Any, kwargs: dict[str, Any], outputs: Sequence[Tensor | None]) -> Callable[[], object]:
    if len(outputs) == 1 and (in_place := _out_variant(func)) is not None:
        return partial(in_place._op, *args, **kwargs, out=outputs[0])

    def compute_and_copy() -> None:
        values = func._op(*args, **kwargs)
        for output, value in zip(outputs, (values,) if isinstance(values, Tensor) else values, strict=True):
            if output is not None:
                output.copy_(value)

    return compute_and_copy


@cache
def _out_variant(func: Any) -> Any:
    def parameters(overload: Any) -> list[tuple[str, str]]:
        return [(own.name, str(own.type)) for own in overload._schema.arguments]

    family = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((own for own in family if parameters(own) == [*parameters(func), ("out", "Tensor")]), None)
