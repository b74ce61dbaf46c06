"""Tensors in, tensors out: the operations under lingprobe's solvers, once per back end."""

from lingprobe_kernels.backends import BACKENDS, BackendError, Operations, operations

__all__ = ["BACKENDS", "BackendError", "Operations", "operations"]
