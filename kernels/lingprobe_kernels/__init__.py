"""Tensors in, tensors out: the operations under lingprobe, once per back end. lingprobe imports only these names."""

from lingprobe_kernels.backends import BACKENDS, BackendError, Operations, operations
from lingprobe_kernels.blocks.reference import Norm
from lingprobe_kernels.cache_attention.reference import Scoring, attend, window_positions
from lingprobe_kernels.cpu.op_graph import OpGraph
from lingprobe_kernels.cpu.openmp import one_thread, set_own_threads, shared_by_threads
from lingprobe_kernels.cuda_graph import CudaGraphs
from lingprobe_kernels.design.reference import Design, centred_pieces
from lingprobe_kernels.devices import HOST, fitting_device, has_triton_products, indexed, widest_float
from lingprobe_kernels.lbfgs.reference import LbfgsState
from lingprobe_kernels.matmul import batched_product, full_precision, linear, row_products
from lingprobe_kernels.memory import allocate, free_bytes, in_parts_that_fit, piece_size
from lingprobe_kernels.ridge.torch_impl import factorised, solved
from lingprobe_kernels.steering.reference import Bags, StepRule
from lingprobe_kernels.steering.torch_impl import MIN_LOG_PROBABILITY

__all__ = [
    "BACKENDS",
    "HOST",
    "MIN_LOG_PROBABILITY",
    "BackendError",
    "Bags",
    "CudaGraphs",
    "Design",
    "LbfgsState",
    "Norm",
    "OpGraph",
    "Operations",
    "Scoring",
    "StepRule",
    "allocate",
    "attend",
    "batched_product",
    "centred_pieces",
    "factorised",
    "fitting_device",
    "free_bytes",
    "full_precision",
    "has_triton_products",
    "in_parts_that_fit",
    "indexed",
    "linear",
    "one_thread",
    "operations",
    "piece_size",
    "row_products",
    "set_own_threads",
    "shared_by_threads",
    "solved",
    "widest_float",
    "window_positions",
]
