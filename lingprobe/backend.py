"""The back end that a user asked for."""

import torch

from lingprobe.errors import InputError
from lingprobe_kernels import BackendError, Operations, operations


def operations_for(backend: str, device: torch.device) -> Operations:
    try:
        return operations(backend, device)
    except BackendError as error:
        raise InputError(str(error)) from None
