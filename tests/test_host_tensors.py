"""A program that calls `torch.set_default_device("cuda")` must not move the tensors that we mean for the host."""

import ast
from pathlib import Path

from torch.utils._device import _device_constructors

ROOT = Path(__file__).parents[1]


def test_every_new_tensor_names_its_device():
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    assert {"torch.tensor", "torch.arange", "torch.randperm"} <= factories
    careless = [
        f"{path.relative_to(ROOT)}:{call.lineno}"
        for package in ("lingprobe", "kernels/lingprobe_kernels")
        for path in (ROOT / package).rglob("*.py")
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(call, ast.Call) and ast.unparse(call.func) in factories
        if not any(keyword.arg == "device" for keyword in call.keywords)
    ]
    assert not careless
