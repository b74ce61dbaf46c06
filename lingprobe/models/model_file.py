"""A user's Python file that defines a slot-stack model, and its checkpoint."""

import argparse
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from lingprobe.errors import InputError

_MODULE_NAME = "lingprobe_model_file"
# What torch.compile and DistributedDataParallel put before a weight's name.
_WRAPPERS = ("_orig_mod", "module")
# Inert values that training scripts often save beside the weights.
_PLAIN_TYPES: list[Any] = [
    argparse.Namespace,
    type(Path()),
    numpy.ndarray,
    numpy.dtype,
    numpy.empty(0).__reduce__()[0],
    numpy.float64(0).__reduce__()[0],
    *{type(numpy.dtype(code)) for code in "?bBhHiIlLqQefd"},
]


def is_model_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".py" and not Path(source).is_dir()


def import_model_file(path: Path) -> ModuleType:
    """The file may import its neighbours, and sees a command line with no options."""
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"cannot read the model file {path}")
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    arguments, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        with running(path, "importing it"):
            spec.loader.exec_module(module)
    finally:
        sys.argv = arguments
        sys.path.remove(folder)
    return module


def require_names(path: Path, owner: object, what: str, names: Iterable[str]) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise InputError(
            f"{path}: {what} lacks {', '.join(missing)}, which the slot-stack protocol needs; "
            "add what is missing, as in docs/custom-models.md"
        )


@contextmanager
def running(path: Path, action: str) -> Iterator[None]:
    """A failure in the user's code becomes a message with its last line in that file."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if Path(frame.filename).absolute() == path.absolute()]
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path}{''.join(lines[-1:])}: {action} failed: {type(error).__name__}: {cause}") from error


def load_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> object:
    """Fill the model from `{"model": state_dict, "step": ...}` or a bare state dict. Returns the step, if any."""
    try:
        with torch.serialization.safe_globals(_PLAIN_TYPES):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # the unpickler raises whatever the bytes lead it to
        raise InputError(
            f"{path} is not a checkpoint of plain tensors; save {{'model': model.state_dict()}} with torch.save"
        ) from error
    weights = saved.get("model", saved) if isinstance(saved, Mapping) else None
    if not (isinstance(weights, Mapping) and any(isinstance(value, Tensor) for value in weights.values())):
        raise InputError(f"{path} holds no weights; save the model's state dict under the key 'model'")
    own = model.state_dict()
    own_names = {_unwrapped(name): name for name in own}
    weights = {name if name in own else own_names.get(_unwrapped(name), name): value for name, value in weights.items()}
    if problems := list(_misfits(weights, own)):
        more = f", and {len(problems) - 1} more differences" * (len(problems) > 1)
        raise InputError(
            f"the checkpoint {path} does not fit the model: {problems[0]}{more}; "
            "use the model file, and the sizes, that it was trained with"
        )
    model.load_state_dict(weights)
    return saved.get("step")


def _unwrapped(name: object) -> str:
    return ".".join(part for part in str(name).split(".") if part not in _WRAPPERS)


def _misfits(saved: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[str]:
    for name, value in own.items():
        if name not in saved:
            yield f"it lacks {name}"
        elif (shape := list(getattr(saved[name], "shape", ()))) != (wanted := list(getattr(value, "shape", ()))):
            yield f"its {name} has shape {shape}, but the model's has {wanted}"
    yield from (f"the model has no {name}" for name in saved if name not in own)
