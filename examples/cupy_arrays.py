"""CuPy arrays in, CuPy arrays out, and nothing copied to the host. Needs a GPU and `pip install ".[cupy]"`."""

import sys

import torch

from lingprobe import RidgeProbe, SoftmaxProbe

if not torch.cuda.is_available():
    sys.exit("This example needs an NVIDIA GPU, and torch finds none.")
try:
    import cupy
except ImportError:
    sys.exit('This example needs CuPy: pip install ".[cupy]"')

X = cupy.random.default_rng(0).standard_normal((20_000, 12, 12, 64), dtype=cupy.float32)  # rows, layers, heads, width
planted = X[:, 3, 7, :8].sum(axis=1)

for probe, y in (SoftmaxProbe(), (planted > 0).astype(cupy.int64)), (RidgeProbe(), planted):
    scores = probe.fit(X[:15_000], y[:15_000]).score(X[15_000:], y[15_000:])
    assert isinstance(scores, cupy.ndarray)
    print(f"{type(probe).__name__}: best cell {divmod(int(scores.argmax()), 12)}, score {float(scores.max()):.3f}")
