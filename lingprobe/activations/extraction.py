"""`Activations`: a text's pooled activations, handed to the caller."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy
import torch
from torch import Tensor

from lingprobe.activations.budget import Overhead
from lingprobe.activations.loader import ActivationLoader, Resources
from lingprobe.activations.store import scratch_folder
from lingprobe.models.capture import HookPoint, hook_points
from lingprobe.models.loading import LanguageModel
from lingprobe.models.sites import SITES
from lingprobe.models.tokenization import EncodedText
from lingprobe.utils.errors import InputError
from lingprobe.utils.terminal import Stages
from lingprobe_kernels import HOST, free_bytes

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Activations:
    """What `extract` returns. The tensors are on the host, in the model's precision, in the order of the input."""

    __module__ = "lingprobe"

    layers: Tensor  # [rows, layers, width]
    heads: Tensor | None  # [rows, layers that have heads, heads, head width]
    layer_numbers: list[int]
    head_layer_numbers: list[int]
    rows: DataFrame

    def __repr__(self) -> str:
        return f"<Activations of {len(self.layers):,} rows at layers {', '.join(map(str, self.layer_numbers))}>"


def read_activations(
    model: LanguageModel,
    text: EncodedText,
    layers: Sequence[int],
    heads: bool,
    site: str,
    resources: Resources,
    progress: Stages,
) -> tuple[Tensor, Tensor, list[int]]:
    """The layers, the heads, and the layers that those are of. Every rank gets all of them."""
    spec, rows, world = model.spec, len(text.sources), resources.world
    points = hook_points(spec, sorted(layers), heads, site)
    with_heads = [layer for layer in layers if heads and layer in spec.head_shapes]
    shapes = (rows, len(layers), SITES[site].width(spec)), (rows, len(with_heads), spec.heads, spec.head_width)
    size = sum(map(math.prod, shapes)) * model.network.dtype.itemsize
    fits = size <= (resources.memory or free_bytes(HOST)) // 3
    by_layer, by_head = (_zeros(shape, model.network.dtype, fits) for shape in shapes)

    def place(point: HookPoint, values: Tensor) -> None:
        if not point.of_heads:
            by_layer[:, layers.index(point.layer)] = values
        if point.layer in with_heads and (point.of_heads or spec.heads_are_slices):
            count, width = spec.head_shapes[point.layer]
            by_head[:, with_heads.index(point.layer), :count, :width] = values.unflatten(1, (count, width))

    def use(group: list[HookPoint], values: Tensor) -> None:
        for point, own in zip(group, values.cpu().unbind(1), strict=True):
            place(point, own)

    def held(point: HookPoint) -> Tensor:
        if not point.of_heads:
            return by_layer[:, layers.index(point.layer)].clone()
        count, width = spec.head_shapes[point.layer]
        return by_head[:, with_heads.index(point.layer), :count, :width].flatten(1).clone()

    loader = ActivationLoader(model, text, rows, resources, site)
    loader.overhead = Overhead(held=size * fits)
    with loader.open_store(model, points, None) as store:
        with progress("reading the text", sum(map(len, loader.chunks))) as advance:
            loader.read(model, store, points, advance)
        loader.serve(store, points, use)
    for point in points if world.size > 1 else ():
        shares = world.gather(held(point) if point in loader.own(points) else None)
        place(point, next(own for own in shares if own is not None))
    return by_layer, by_head, with_heads


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, in_memory: bool) -> Tensor:
    """Or else mapped from a file with no name, which goes when the tensor does."""
    if in_memory or not math.prod(shape):
        return torch.zeros(shape, dtype=dtype, device=HOST)
    try:
        with tempfile.TemporaryFile(dir=scratch_folder()) as file:
            for _ in range(shape[0]):  # a full disk is then an error, and not a crash at the first store
                file.write(bytes(math.prod(shape[1:]) * dtype.itemsize))
            file.flush()
            return torch.from_numpy(numpy.memmap(file, numpy.uint8, "r+")).view(dtype).view(shape)
    except OSError as error:
        raise InputError(f"cannot keep activations in {scratch_folder()}: {error.strerror}; set TMPDIR") from error
