"""Centred rows in pieces small enough to stay in cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lingprobe_kernels.memory import allocate, piece_size


def centred_pieces(features: Tensor, rows: Tensor, centre: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """`features[rows] - centre` as (which of `rows`, [r, cells, width]). Each piece overwrites the last."""
    step = min(max(piece_size(features.device) // centre.numel(), 1), len(rows))
    centred = allocate((step, *centre.shape), centre.dtype, centre.device)
    gathered = centred if features.dtype == centre.dtype else torch.empty_like(centred, dtype=features.dtype)
    consecutive = features.is_cpu and bool((rows.diff() == 1).all())
    for start in range(0, len(rows), step):
        chosen = rows[start : start + step]
        if consecutive:
            piece = features[int(chosen[0]) :][: len(chosen)]
        else:
            piece = torch.index_select(features, 0, chosen, out=gathered[: len(chosen)])
        yield slice(start, start + step), torch.sub(piece, centre, out=centred[: len(chosen)])
