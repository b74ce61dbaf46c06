"""Fixed vectors that are added to a model's activations, with a scale for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from lingprobe.models.spec import Layout

Vectors = Mapping[tuple[str, int], Tensor]  # by site and layer, as in a probe; each as wide as its site

_current: ContextVar[Tensor | None] = ContextVar("weights", default=None)


class Shift(NamedTuple):
    """Position 0 is left alone: models park their attention there, and its numbers are like no other's."""

    vectors: Vectors
    scales: Tensor  # [rows], fp32; may be changed in place between tokens

    def rows(self, which: slice | list[int] | Tensor) -> Shift:
        return Shift(self.vectors, self.scales[which])

    def weights(self, positions: Tensor) -> Tensor:
        """[rows, tokens, 1]"""
        return (self.scales[:, None] * (positions > 0))[..., None]


class Place(NamedTuple):
    module: nn.Module
    side: str  # "input" or "output"
    layout: Layout


@contextmanager
def shifting(shift: Shift, positions: Tensor, locate: Callable[[str, int], Place]) -> Iterator[None]:
    """Meanwhile the vectors are added in this thread's passes, which are at `positions`, [rows or 1, tokens]."""
    weights = shift.weights(positions)
    with ExitStack() as hooks:
        for place, vector in shift.vectors.items():
            module, side, layout = locate(*place)
            add = partial(_add, weights, vector, layout)
            if side == "output":
                hooks.enter_context(module.register_forward_hook(partial(_after, add)))
            else:
                hooks.enter_context(module.register_forward_pre_hook(partial(_before, add), with_kwargs=True))
        hooks.callback(_current.reset, _current.set(weights))
        yield


def shifted(x: Tensor, weights: Tensor, vector: Tensor, axes: tuple[int, int] = (0, 1)) -> Tensor:
    """`axes` are those of the rows and the tokens, unless they are one.

    Parallel streams lie side by side in `vector`, and a layer with fewer heads than others takes its start.
    """
    added = (weights * vector[: x.numel() // weights.numel()]).to(x)
    if x.ndim == 2:
        return x + added.flatten(0, 1)
    return x + added.view(x.movedim(axes, (0, 1)).shape).movedim((0, 1), axes)


def _add(weights: Tensor, vector: Tensor, layout: Layout, value: Any) -> Any:
    """To a tensor, or to the first of several."""
    if _current.get() is not weights:
        return value
    if isinstance(value, Tensor):
        return shifted(value, weights, vector, (layout.batch_axis, layout.token_axis))
    return _add(weights, vector, layout, value[0]), *value[1:]


def _after(add: Callable[[Any], Any], module: nn.Module, arguments: Any, output: Any) -> Any:
    return add(output)


def _before(add: Callable[[Any], Any], module: nn.Module, arguments: Any, options: Any) -> Any:
    return (add(arguments), options) if arguments else ((), options | {"hidden_states": add(options["hidden_states"])})
