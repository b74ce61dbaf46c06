from torch import Tensor

from lingprobe_kernels.centring import centred_pieces
from lingprobe_kernels.matmul import batched_product


def project(features: Tensor, rows: Tensor, centre: Tensor, slopes: Tensor) -> Tensor:
    """slopes · (features[rows] - centre), as [cells, outputs, n].

    slopes: [cells, outputs, width]; the other arguments are as for `moments`
    """
    outputs = slopes.new_empty(*slopes.shape[:2], len(rows))
    for part, piece in centred_pieces(features, rows, centre):
        outputs[..., part] = batched_product(slopes, piece.permute(1, 2, 0).to(slopes.dtype))
    return outputs
