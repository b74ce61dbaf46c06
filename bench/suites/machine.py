"""The limits that the other suites' shares refer to."""

import torch

from bench.rows import Cases, Row
from bench.timing import peaks


def cases(device: torch.device) -> Cases:
    def measure() -> list[Row]:
        flops, bandwidth = peaks(device)
        return [
            Row("arithmetic", "a large matrix product", note=f"{flops / 1e9:,.0f} GFLOP/s"),
            Row("bandwidth", "a large copy, counting reads and writes", note=f"{bandwidth / 1e9:,.0f} GB/s"),
        ]

    return {"peaks": measure}
