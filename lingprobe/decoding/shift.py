"""Fixed vectors that are added to a model's activations, with a scale for each row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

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


@contextmanager
def shifting(shift: Shift, positions: Tensor, locate: Callable[[str, int], tuple[nn.Module, str]]) -> Iterator[None]:
    """Meanwhile the vectors are added in this thread's passes, which are at `positions`, [rows or 1, tokens]."""
    weights = shift.weights(positions)
    with ExitStack() as hooks:
        for place, vector in shift.vectors.items():
            module, side = locate(*place)
            if side == "output":
                hooks.enter_context(module.register_forward_hook(partial(_after, weights, vector)))
            else:
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(_before, weights, vector), with_kwargs=True)
                )
        hooks.callback(_current.reset, _current.set(weights))
        yield


def shifted(x: Tensor, weights: Tensor, vector: Tensor) -> Tensor:
    """Some modules see the rows and tokens as one axis."""
    added = (weights * vector).to(x)
    return x + (added.flatten(0, 1) if x.ndim == 2 else added)


def _after(weights: Tensor, vector: Tensor, module: nn.Module, arguments: Any, output: Any) -> Any:
    if _current.get() is not weights:
        return output
    if isinstance(output, Tensor):
        return shifted(output, weights, vector)
    return shifted(output[0], weights, vector), *output[1:]


def _before(weights: Tensor, vector: Tensor, module: nn.Module, arguments: Any, options: Any) -> Any:
    if arguments:
        return _after(weights, vector, module, None, arguments), options
    return arguments, options | {"hidden_states": _after(weights, vector, module, None, options["hidden_states"])}
