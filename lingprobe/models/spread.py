"""Models that accelerate has spread over several devices, by a `device_map`."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from lingprobe.errors import InputError
from lingprobe.models.seeding import OwnGenerator
from lingprobe_kernels import HOST


def placement_hook(module: nn.Module) -> Any:
    """What moves this module's inputs, and any offloaded weights, to where it runs."""
    return vars(module).get("_hf_hook")


def is_spread(model: nn.Module) -> bool:
    return any(placement_hook(module) is not None for module in model.modules())


def require_left_as_it_is(model: Any, device: object, dtype: object) -> None:
    if model.device.type == "meta":
        raise InputError("the device map offloads the embeddings; keep them on a GPU or, with no GPU, on the CPU")
    if device not in (None, model.device) or dtype not in (None, model.dtype):
        raise InputError("a model with a device map stays as it is: give no device, and load it in its dtype")


def weights_at_hand(module: nn.Module) -> AbstractContextManager[object]:
    """A context in which the module's own weights are there to read, even if they are offloaded."""
    if placement_hook(module) is None:
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)


def untrained_twin(model: Any, seed: int, on_host: bool) -> Any:
    """Newly initialised on the host, and left there or spread in the same way, but for the disk."""
    from accelerate import dispatch_model

    places = {name: "cpu" if place == "disk" else place for name, place in model.hf_device_map.items()}
    with HOST, OwnGenerator(seed):
        fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
    return fresh if on_host else dispatch_model(fresh, places, skip_keys=model._skip_keys_device_placement)
