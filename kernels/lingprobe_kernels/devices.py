"""What a device, and the machine around it, can do."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

HOST = torch.device("cpu")
_MIN_CAPABILITY = (7, 5)  # a T4's, the oldest that the kernels are compiled for in the tests
_SHARED_MEMORY_FOR_PRODUCTS = 99 * 2**10  # a consumer card's. The other kernels need less than any card has


def indexed(device: torch.device | str) -> torch.device:
    """As tensors name their device, so that it can be compared with theirs: "cuda" does not equal "cuda:0"."""
    device = torch.device(device)
    if device.type == "cpu":
        return HOST
    if device.index is not None or device.type not in ("cuda", "mps"):
        return device
    return torch.device(device.type, torch.cuda.current_device() if device.type == "cuda" else 0)


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs have no fp64."""
    return torch.float32 if device.type == "mps" else torch.float64


def fitting_device(device: torch.device) -> torch.device:
    """Where to fit probes to activations that are on `device`. The solvers need fp64."""
    return device if widest_float(device) == torch.float64 else HOST


def has_triton_products(device: torch.device) -> bool:
    """Whether the kernels that multiply matrices suit this card. Triton's interpreter, on the host, runs them all.

    Before Ampere, Triton uses no tensor cores and spills registers by the thousand, so torch's products are quicker.
    """
    if device.type != "cuda":
        return True
    card: Any = torch.cuda.get_device_properties(device)
    return card.major >= 8 and card.shared_memory_per_block_optin >= _SHARED_MEMORY_FOR_PRODUCTS


def triton_obstacle(device: torch.device) -> str | None:
    """What the Triton kernels would need in order to run on this device; None if they can."""
    if not find_spec("triton"):
        return "the triton package, which is not installed"
    import triton

    interpreted = triton.knobs.runtime.interpret
    if device.type != "cuda":
        return (
            None
            if interpreted and device == HOST
            else f"a GPU from NVIDIA (or TRITON_INTERPRET=1), but the data is on {device}"
        )
    if torch.version.hip:
        return "a GPU from NVIDIA, but this one is AMD's"
    if (capability := torch.cuda.get_device_capability(device)) < _MIN_CAPABILITY:
        return "compute capability {}.{} or later, but this GPU has {}.{}".format(*_MIN_CAPABILITY, *capability)
    return _missing_build_tool()


def _missing_build_tool() -> str | None:
    """Triton builds its launcher from C when it first runs, and slim images lack the means."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler: install gcc, or name one in CC"
    # Debian's own scheme points below /usr/local, where the headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    if not Path(sysconfig.get_paths(scheme)["include"], "Python.h").is_file():
        return "Python's C headers: install python3-dev"
    return None
