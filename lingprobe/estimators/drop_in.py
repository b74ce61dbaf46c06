"""`fit_probe`, for code written against ling_probe.py."""

from typing import Any

import torch

from lingprobe.estimators.arrays import to_tensor
from lingprobe.estimators.ridge import RidgeProbe
from lingprobe.estimators.softmax import SoftmaxProbe


def fit_probe(
    Xtr: Any, ytr: Any, Xte: Any, yte: Any, n_cls: int, dev: str | torch.device, epochs: int = 300, lr: float = 2e-2
) -> Any:
    """Test accuracy if `n_cls` is above 1, else test R². `epochs` caps the iterations; `lr` has no effect."""
    train, test = to_tensor(Xtr, "Xtr").to(dev), to_tensor(Xte, "Xte").to(dev)
    probe = SoftmaxProbe(max_iter=epochs) if n_cls > 1 else RidgeProbe(l2=0.01 / max(len(train), 1))
    return probe.fit(train, ytr).score(test, yte)
