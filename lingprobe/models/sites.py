"""The places in a block where activations can be read."""

from typing import Literal, Protocol

from torch import nn

from lingprobe.models.spec import ModelSpec
from lingprobe.utils.errors import InputError, require_choice

Side = Literal["input", "output"]


class Site(Protocol):
    """A place in every block where activations, [batch, token, width], can be read. `SITES` names each."""

    first_layer: int  # 1, or 0 if it can also be read before the first block

    def width(self, spec: ModelSpec) -> int:
        """In the layer where it is widest. Raises `InputError` for a model in which the site cannot be found."""

    def locate(self, spec: ModelSpec, layer: int) -> tuple[nn.Module, Side]:
        """The module whose first input, or first output, holds this layer's activations."""


class Residual:
    """Layer 0 is the first block's input, and layer k is block k's output."""

    first_layer = 0

    def width(self, spec: ModelSpec) -> int:
        return spec.width

    def locate(self, spec: ModelSpec, layer: int) -> tuple[nn.Module, Side]:
        if layer == 0 or layer in spec.entries:
            return spec.entries.get(layer, spec.blocks[0]), "input"
        return spec.blocks[layer - 1], "output"


class HeadOutputs:
    """A layer's heads, side by side."""

    first_layer = 1

    def width(self, spec: ModelSpec) -> int:
        return max((heads * width for heads, width in spec.head_shapes.values()), default=0)

    def locate(self, spec: ModelSpec, layer: int) -> tuple[nn.Module, Side]:
        return spec.projections[layer], "input"


class AttentionOutput:
    """Before any norm, and before it is added to the residual stream."""

    first_layer = 1

    def width(self, spec: ModelSpec) -> int:
        if not spec.attention_width:
            raise InputError(f"the site attention cannot be read: {spec.why_no_heads or 'its width varies by layer'}")
        return spec.attention_width

    def locate(self, spec: ModelSpec, layer: int) -> tuple[nn.Module, Side]:
        return spec.projections[layer], "output"


class MlpHidden:
    """After the activation function and any gate."""

    first_layer = 1

    def width(self, spec: ModelSpec) -> int:
        if not spec.down_projections:
            raise InputError("the site mlp cannot be read: not every block has one dense MLP of the same width")
        return spec.mlp_width

    def locate(self, spec: ModelSpec, layer: int) -> tuple[nn.Module, Side]:
        return spec.down_projections[layer - 1], "input"


# The names are stored, in a cache's files and with saved probes.
RESIDUAL, HEADS = "residual", "heads"
SITES: dict[str, Site] = {
    RESIDUAL: Residual(),
    HEADS: HeadOutputs(),
    "attention": AttentionOutput(),
    "mlp": MlpHidden(),
}


def require_layer_site(site: str) -> None:
    """That a whole-layer cell can read it. Heads are cells of their own."""
    require_choice("site", site, [name for name in SITES if name != HEADS])
