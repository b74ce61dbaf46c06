"""The tile arithmetic that both softmax kernels share. Rows of data lie along the first axis."""

import triton
import triton.language as tl

# Lifts small residuals out of fp16's subnormal range.
_RESIDUAL_SCALE = tl.constexpr(1024.0)


@triton.jit
def load_intercepts(weights: tl.tensor, c: tl.tensor, classes: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, classes]; padding classes get no probability."""
    return tl.load(weights + c * (WIDTH + 1) + WIDTH, c < classes, float("-inf"))[None, :]


@triton.jit
def add_logits(logits: tl.tensor, x: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """fp16 slopes come as two terms, [width, classes]: rounded to one, the loss would move in steps."""
    if x.dtype == tl.float16:
        logits = tl.dot(x, high, tl.dot(x, low, logits))
    else:
        logits = tl.dot(x, high, logits, input_precision="tf32x3")
    return logits


@triton.jit
def weigh(values: tl.tensor, row_weights: tl.tensor, n: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """`values` is [rows, classes], and `row_weights` may be None."""
    if row_weights is not None:
        values *= tl.load(row_weights + n, n < stop, 0.0)[:, None]
    return values


@triton.jit
def add_gradient(gradient: tl.tensor, x: tl.tensor, residuals: tl.tensor) -> tl.tensor:
    """[width, classes], scaled up until `store_slopes`."""
    return tl.dot(tl.trans(x), (residuals * _RESIDUAL_SCALE).to(x.dtype), gradient, input_precision="tf32x3")


@triton.jit
def store_slopes(
    out: tl.tensor,
    gradient: tl.tensor,
    d: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`out` is [classes, columns]."""
    inside = (d < WIDTH)[:, None] & (c < classes)[None, :]
    tl.store(out + c[None, :] * COLUMNS + d[:, None], gradient / _RESIDUAL_SCALE, inside)
