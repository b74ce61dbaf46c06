"""Probing reads a model's body. What a user has put around the body may change what goes into it."""

import inspect
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from lingprobe.models.customised import is_custom, is_from_peft


def body_of(model: Any) -> Any:
    """Without its head, and without wrappers such as peft's."""
    while (inner := getattr(model, "base_model", model)) is not model:
        model = inner
    return model


def shapes_its_body(model: Any) -> bool:
    """Whether code other than transformers' own stands between the tokens and the body."""
    body = body_of(model)
    path = next((name for name, module in model.named_modules() if module is body), "").split(".")
    around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    has_code = any(is_custom(own) or is_from_peft(own) for own in around if own is not body)
    # A model that wants more than tokens has no run on tokens but its body's.
    return has_code and (_takes(model, "input_ids") or _takes(model, "input_ids", "attention_mask"))


class _HaveOutput(Exception):
    """Ends a pass before the head."""


class EnteredFromOutside(nn.Module):
    """Stands for a model's body, which it reaches by calling the whole model."""

    def __init__(self, whole: Any) -> None:
        super().__init__()
        self.whole, self._takes_mask = whole, _takes(whole, "input_ids", "attention_mask")

    def __getattr__(self, name: str) -> Any:
        whole = super().__getattr__("whole")
        return whole if name == "whole" else getattr(body_of(whole), name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        body, outputs = body_of(self.whole), []

        def keep(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _HaveOutput

        with body.register_forward_hook(keep), suppress(_HaveOutput):
            self.with_head(input_ids, attention_mask, **options)
        if not outputs:
            raise RuntimeError(f"its forward never calls its {type(body).__name__}")
        return outputs[0]

    def with_head(self, input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        """`options` go straight to the body, since a user's `forward` need not know them."""
        body, given = body_of(self.whole), {"input_ids": input_ids}
        (given if self._takes_mask else options)["attention_mask"] = attention_mask
        with body.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | options), with_kwargs=True):
            return self.whole(**given)


def _takes(model: Any, *names: str) -> bool:
    try:
        inspect.signature(model.forward).bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True
