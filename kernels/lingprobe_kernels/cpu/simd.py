"""Explicit SIMD for Numba, whose own vectoriser will not keep a block of sums in registers.

A vector is `LANES` floats that LLVM spreads over several of the machine's registers. Memory is addressed
in bytes, with no bounds checks: `address(array) + FLOAT * index`.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

FLOAT, SHORT = 4, 2
_FEATURES = numba.config.CPU_FEATURES or get_host_cpu_features()
HAS_BF16_PRODUCTS = "+avx512bf16" in _FEATURES
_HAS_INT16_PRODUCTS = "+avx512vnni" in _FEATURES
# Four vectors of sums must fit the register file, with room for the operands.
LANES = 64 if "+avx512f" in _FEATURES else 16
VECTOR = LANES * FLOAT  # bytes
SQUARE = 16 if LANES == 64 else 8  # side of the block that `transpose` turns at once

_F32, _I16, _I32, _I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_VECTOR, _INT_VECTOR = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)
ZEROS = ir.Constant(_VECTOR, None)


class _Bf16Type(ir.Type):
    """LLVM has it, and llvmlite does not."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bf16Type)

    def __hash__(self) -> int:
        return hash(_Bf16Type)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_vector = _VectorType()


def _instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *operands)` into a function that compiled code can call, which keeps `emit`."""

    def define(emit: Callable[..., Any]) -> Any:
        typed = signature, lambda context, builder, _, operands: emit(builder, *operands)
        typers: list[Callable[..., Any]] = [
            lambda context, a: typed,
            lambda context, a, b: typed,
            lambda context, a, b, c: typed,
        ]
        instruction = intrinsic(typers[len(signature.args) - 1])
        instruction.emit = emit
        return instruction

    return define


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=SHORT)


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=SHORT)


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


def _spread(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), scalar, _I32(0))
    return _shuffle(builder, first, first, [0] * LANES)


@_instruction(_vector(types.float32))
def splat(builder: Any, scalar: Any) -> Any:
    return _spread(builder, scalar)


@_instruction(_vector(types.int64))
def load(builder: Any, address: Any) -> Any:
    return _read(builder, address, _VECTOR)


@_instruction(_vector(types.int64))
def load_splat(builder: Any, address: Any) -> Any:
    return _spread(builder, _read(builder, address, _F32))


@_instruction(_vector(types.int64, types.int64))
def _load_masked(builder: Any, address: Any, count: Any) -> Any:
    lane = ir.Constant(_VECTOR, [float(index) for index in range(LANES)])
    wanted = builder.fcmp_ordered("<", lane, _spread(builder, builder.sitofp(count, _F32)))
    pointer = builder.inttoptr(address, _VECTOR.as_pointer())
    name = f"llvm.masked.load.v{LANES}f32.p0"
    return _call(builder, name, _VECTOR, pointer, _I32(FLOAT), wanted, ZEROS)


@_instruction(types.void(types.int64, _vector))
def store(builder: Any, address: Any, value: Any) -> None:
    _write(builder, address, value)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Start moving a line toward the second-level cache. Any address is safe."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(2), _I32(1))


@_instruction(types.void(types.int64))
def prefetch_vector(builder: Any, address: Any) -> None:
    for line in range(0, VECTOR, 64):
        emit_prefetch(builder, builder.add(address, _I64(line)))


@_instruction(types.void(types.float32[::1]))
def keep(builder: Any, array: Any) -> None:
    """Numba frees an array after its last mention, even if its address is still in use. This is a mention."""


@_instruction(_vector(_vector, _vector, _vector))
def multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, left, right, addend)


@_instruction(_vector(_vector, _vector))
def maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@_instruction(_vector(_vector))
def absolute(builder: Any, value: Any) -> Any:
    return _call(builder, f"llvm.fabs.v{LANES}f32", _VECTOR, value)


@_instruction(types.float32(_vector))
def lane_sum(builder: Any, value: Any) -> Any:
    while (half := value.type.count // 2) > 0:
        value = builder.fadd(*(_shuffle(builder, value, value, [*range(first, first + half)]) for first in (0, half)))
    return builder.extract_element(value, _I32(0))


@_instruction(types.void(types.int64, types.float32))
def store_one(builder: Any, address: Any, value: Any) -> None:
    _write(builder, address, value)


@_instruction(_vector(types.int64, _vector))
def store_int16(builder: Any, address: Any, value: Any) -> Any:
    """Store the nearest whole numbers, which must fit, and return them."""
    rounder = ir.Constant(_VECTOR, [1.5 * 2**23] * LANES)  # adding it leaves the whole number in the lowest bits
    shifted = builder.fadd(value, rounder)
    _write(builder, address, builder.trunc(builder.bitcast(shifted, _INT_VECTOR), ir.VectorType(_I16, LANES)))
    return builder.fsub(shifted, rounder)


@_instruction(_vector(types.int64, types.int64))
def load_interleaved(builder: Any, first: Any, second: Any) -> Any:
    """`LANES` int16 from each address, as a pair in each lane."""
    rows = (_read(builder, address, ir.VectorType(_I16, LANES)) for address in (first, second))
    picks = [lane // 2 + LANES * (lane % 2) for lane in range(2 * LANES)]
    return builder.bitcast(_shuffle(builder, next(rows), next(rows), picks), _VECTOR)


@_instruction(_vector(_vector))
def square_int16(builder: Any, pairs: Any) -> Any:
    """The square of each int16, over 2¹⁶."""
    shorts, ints = ir.VectorType(_I16, 2 * LANES), ir.VectorType(_I32, 2 * LANES)
    wide = builder.sext(builder.bitcast(pairs, shorts), ints)
    high = builder.ashr(builder.mul(wide, wide), ir.Constant(ints, [16] * (2 * LANES)))
    return builder.bitcast(builder.trunc(high, shorts), _VECTOR)


def emit_bf16_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Each lane of `left` and `right` holds two bf16 numbers. Both products are added to that lane of `addend`."""
    return _by_register(
        builder, "llvm.x86.avx512bf16.dpbf16ps.512", ir.VectorType(_Bf16Type(), 32), left, right, addend
    )


def emit_int16_multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """The same for pairs of int16, with int32 sums in the bits of `addend` and of the result."""
    sums = builder.bitcast(addend, _INT_VECTOR)
    if _HAS_INT16_PRODUCTS:
        sums = _by_register(builder, "llvm.x86.avx512.vpdpwssd.512", ir.VectorType(_I32, 16), left, right, sums)
    else:  # in the form that LLVM turns into pmaddwd
        shorts = (builder.bitcast(factor, ir.VectorType(_I16, 2 * LANES)) for factor in (left, right))
        products = builder.mul(*(builder.sext(factor, ir.VectorType(_I32, 2 * LANES)) for factor in shorts))
        even, odd = (_shuffle(builder, products, products, [*range(first, 2 * LANES, 2)]) for first in (0, 1))
        sums = builder.add(builder.add(even, odd), sums)
    return builder.bitcast(sums, _VECTOR)


def emit_int32_to_float(builder: Any, sums: Any) -> Any:
    return builder.sitofp(builder.bitcast(sums, _INT_VECTOR), _VECTOR)


def _by_register(builder: Any, name: str, factor_type: Any, left: Any, right: Any, addend: Any) -> Any:
    """Apply an AVX-512 multiply-add, which takes one register at a time."""
    parts = []
    for first in range(0, LANES, 16):
        sums, *factors = (_shuffle(builder, v, v, [*range(first, first + 16)]) for v in (addend, left, right))
        parts.append(_call(builder, name, sums.type, sums, *(builder.bitcast(f, factor_type) for f in factors)))
    halves = (_shuffle(builder, parts[first], parts[first + 1], [*range(32)]) for first in (0, 2))
    return _shuffle(builder, next(halves), next(halves), [*range(LANES)])


def bf16_halves(builder: Any, vector: Any) -> list[Any]:
    bits = builder.bitcast(vector, _INT_VECTOR)
    low = builder.shl(bits, ir.Constant(_INT_VECTOR, [16] * LANES))
    high = builder.and_(bits, ir.Constant(_INT_VECTOR, [-(2**16)] * LANES))
    return [builder.bitcast(low, _VECTOR), builder.bitcast(high, _VECTOR)]


@_instruction(_vector(_vector))
def _low_bits_to_exponent(builder: Any, value: Any) -> Any:
    """2 ** (k - 127), where k is the lowest byte of each float's bits."""
    bits = builder.shl(builder.bitcast(value, _INT_VECTOR), ir.Constant(_INT_VECTOR, [23] * LANES))
    return builder.bitcast(bits, _VECTOR)


@_instruction(types.void(types.int64, types.int64, types.int64))
def _transpose_square(builder: Any, source: Any, stride: Any, target: Any) -> None:
    starts = (builder.add(source, builder.mul(stride, _I64(row))) for row in range(SQUARE))
    rows = [_read(builder, start, ir.VectorType(_F32, SQUARE)) for start in starts]
    half = SQUARE // 2
    low = [lane // 2 + SQUARE * (lane % 2) for lane in range(SQUARE)]
    # log2(SQUARE) perfect shuffles make a transposition.
    for _ in range(half.bit_length()):
        rows = [
            _shuffle(builder, rows[row], rows[row + half], [lane + start for lane in low])
            for row in range(half)
            for start in (0, half)
        ]
    for number, row in enumerate(rows):
        _write(builder, builder.add(target, _I64(number * VECTOR)), row)


def _define_operator(python_operator: Any, opcode: str) -> None:
    apply = _instruction(_vector(_vector, _vector))(lambda builder, a, b: getattr(builder, opcode)(a, b))
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@numba.njit(inline="always")
def address(array: numpy.ndarray) -> int:
    return int(numpy.int64(array.ctypes.data))


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def aligned(size: int) -> numpy.ndarray:
    """Zeros that start at a multiple of `VECTOR`."""
    buffer = numpy.zeros(size + LANES, numpy.float32)
    return buffer[-address(buffer) % VECTOR // FLOAT :][:size]


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
def load_up_to(start: int, count: int) -> Any:
    """`count` floats and then zeros; touches nothing past them."""
    return load(start) if count == LANES else _load_masked(start, count)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
def transpose(source: int, turned: int, rows: int, columns: int, stride: int = VECTOR) -> None:
    """Into a tile of `LANES` × `LANES` floats, in whole squares."""
    for row in range(0, rows, SQUARE):
        for column in range(0, columns, SQUARE):
            _transpose_square(source + row * stride + column * FLOAT, stride, turned + column * VECTOR + row * FLOAT)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)
def exp(x: Any) -> Any:
    """To a relative 2e-7 near zero, for x from -87 to 88: 2ᵏ times a series in the remainder."""
    rounder = splat(1.5 * 2**23 + 127)  # adding it leaves k + 127 in the lowest bits
    rounded = multiply_add(x, splat(1 / math.log(2)), rounder)
    remainder = multiply_add(rounded - rounder, splat(-math.log(2)), x)
    series = splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, remainder, splat(coefficient))
    return series * _low_bits_to_exponent(rounded)
