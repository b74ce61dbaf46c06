"""The tile arithmetic that both softmax kernels share. Rows of data lie along the first axis."""

import triton
import triton.language as tl

# Lifts small residuals out of fp16's subnormal range.
_RESIDUAL_SCALE = tl.constexpr(1024.0)


@triton.jit
def load_intercepts(weights: tl.tensor, c: tl.tensor, CLASSES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, classes]; padding classes get no probability."""
    return tl.load(weights + c * (WIDTH + 1) + WIDTH, c < CLASSES, float("-inf"))[None, :]


@triton.jit
def add_logits(logits: tl.tensor, x: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """fp16 slopes come as two terms, [width, classes]: rounded to one, the loss would move in steps."""
    if x.dtype == tl.float16:
        logits = tl.dot(x, high, tl.dot(x, low, logits))
    else:
        logits = tl.dot(x, high, logits, input_precision="tf32x3")
    return logits


@triton.jit
def add_gradient(gradient: tl.tensor, x: tl.tensor, residuals: tl.tensor) -> tl.tensor:
    """[width, classes], scaled up until `store_gradient`."""
    return tl.dot(tl.trans(x), (residuals * _RESIDUAL_SCALE).to(x.dtype), gradient, input_precision="tf32x3")


@triton.jit
def store_gradient(
    out: tl.tensor,
    gradient: tl.tensor,
    residual_sums: tl.tensor,
    d: tl.tensor,
    c: tl.tensor,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    inside = (d < WIDTH)[:, None] & (c < CLASSES)[None, :]
    tl.store(out + c[None, :] * (WIDTH + 1) + d[:, None], gradient / _RESIDUAL_SCALE, inside)
    if tl.min(d) == 0:
        tl.store(out + c * (WIDTH + 1) + WIDTH, tl.sum(residual_sums, 0), c < CLASSES)
