"""Running a model on a few tokens, to see which modules it calls and what they take and give."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe.models.working_copy import body_of
from lingprobe.utils.errors import InputError
from lingprobe_kernels import full_precision

_TRIAL_LENGTH = 4


@dataclass(eq=False)
class Call:
    """One call of a module, with the calls that it made in turn."""

    module: nn.Module
    turn: int  # how often the module had run before
    input: Any  # the first, as is the output
    output: Any = None
    inner: list[Call] = field(default_factory=list)

    def walk(self) -> Iterator[Call]:
        """This call and all within it, in the order in which they began."""
        yield self
        for call in self.inner:
            yield from call.walk()

    def outermost(self, wanted: Callable[[nn.Module], bool]) -> Iterator[Call]:
        for call in self.inner:
            yield from [call] if wanted(call.module) else call.outermost(wanted)


class Trial:
    """A forward pass over texts that are padded as a batch of windows is. It ends where the call `last` did."""

    def __init__(
        self, model: Any, texts: list[list[int]], last: Call | None = None, pad: int = 0, **options: Any
    ) -> None:
        self.root, self.counts, self.result = Call(model, 0, None), Counter[nn.Module](), None
        self._open, self._last = [self.root], last
        self._calls: dict[tuple[nn.Module, int], Call] = {}
        options |= without_cache(model)
        longest = max(map(len, texts))
        rows = [[[*own, *[pad] * (longest - len(own))], [int(at < len(own)) for at in range(longest)]] for own in texts]
        tokens, mask = torch.tensor(rows, device=model.device).transpose(0, 1).contiguous()
        with ExitStack() as hooks, torch.no_grad(), full_precision(model.device), suppress(_Enough):
            for module in (own for own in model.modules() if not isinstance(own, torch.jit.ScriptModule)):
                hooks.enter_context(module.register_forward_pre_hook(self._begin, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._end))
            try:
                self.result = model(input_ids=tokens, attention_mask=mask, **options)
            except (torch.OutOfMemoryError, InputError, _Enough):
                raise
            except Exception as error:  # a model that wants more than tokens may fail in any way
                cause = str(error).strip().partition("\n")[0]
                how = "in fp64, so try fp32" if model.dtype == torch.float64 else "on tokens alone"
                raise unsupported(model, f"it does not run {how} ({cause})") from error

    def same(self, call: Call) -> Call:
        """The one here that stands where `call` stood in another trial."""
        if (own := self._calls.get((call.module, call.turn))) is None:
            raise unsupported(self.root.module, "which of its blocks run depends on the text")
        return own

    def _begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = Call(module, self.counts[module], first_input(args, kwargs))
        self._calls[module, call.turn] = call
        self.counts[module] += 1
        self._open[-1].inner.append(call)
        self._open.append(call)

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        while (call := self._open.pop()).module is not module:  # the model caught an error in that one
            pass
        call.output = first_output(output)
        if self._last is not None and (module, call.turn) == (self._last.module, self._last.turn):
            raise _Enough


class _Enough(Exception):
    """Ends a trial early."""


def trial_texts(vocabulary: int, positions: int | None) -> list[list[int]]:
    """A short text, and two longer ones that start alike for as long as it is.

    Their length is odd, which shows a model that pads its input to a multiple of its window. The tokens are from
    the middle of the vocabulary, since special ones lie at its ends.
    """
    length = max(min(_TRIAL_LENGTH, (positions or 2 * _TRIAL_LENGTH) // 2), 2)
    tokens = [(vocabulary // 3 + place) % vocabulary for place in range(4 * length)]
    short, start, first, second = (tokens[part * length :][:length] for part in range(4))
    return [short, start + first[1:], start + second[1:]]


def without_cache(model: Any) -> dict[str, bool]:
    """The option that says so, if it takes one."""
    return {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}


def first_input(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = (value for value in kwargs.values() if isinstance(value, Tensor))
    return args[0] if args else kwargs.get("hidden_states", next(tensors, None))


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def unsupported(model: Any, reason: str) -> InputError:
    return InputError(f"unsupported architecture {type(body_of(model)).__name__}: {reason}")


class Turns:
    """Gives each call of a trial something to hook: its module or, if that ran more than once, that turn of it."""

    def __init__(self, trial: Trial, blocks: list[Call]) -> None:
        self._trial, self.ended = trial, Counter[nn.Module]()
        around = (call for call in trial.root.walk() if trial.counts[call.module] == 1 and call not in blocks)
        self._around = (call.module for call in around if set(blocks) <= set(call.walk()))

    def __call__(self, call: Call) -> nn.Module:
        if self._trial.counts[call.module] == 1:
            return call.module
        ended = self.ended
        for module in self._around:  # whichever of them a forward pass enters by
            module.register_forward_pre_hook(lambda *_: ended.subtract(dict(ended)))
        if call.module not in ended:
            ended[call.module] = 0
            call.module.register_forward_hook(lambda module, *_: ended.update([module]))
        return _Turn(call.module, lambda: ended[call.module] - call.turn)


class _Turn(nn.Module):
    """A hook on it runs at only one of a module's calls in each forward pass."""

    def __init__(self, module: nn.Module, calls_past: Callable[[], int]) -> None:
        super().__init__()
        self.module, self._calls_past = module, calls_past  # 0 as that call begins, and 1 once it has ended

    def register_forward_pre_hook(self, hook: Any, **options: Any) -> Any:
        return self.module.register_forward_pre_hook(
            lambda *a: hook(*a) if self._calls_past() == 0 else None, **options
        )

    def register_forward_hook(self, hook: Any, **options: Any) -> Any:
        return self.module.register_forward_hook(lambda *a: hook(*a) if self._calls_past() == 1 else None, **options)
