"""A direction's two file formats."""

from dataclasses import replace

import pytest
import torch
from gguf import GGMLQuantizationType, GGUFReader

from lingprobe import Direction, InputError
from lingprobe.models.identity import Signature

SIGNATURE = Signature.of(torch.arange(128.0).view(16, 8), 100, torch.float32)
LAYER = Direction(
    torch.tensor([0.6, 0.0, -0.8]), 5, torch.tensor(2.0), torch.tensor([-1.0, 3.0]), torch.tensor(9.0), model="a/b"
)
HEADS = Direction(torch.eye(2, 4), 3, torch.ones(2), torch.eye(2), torch.ones(2), ((3, 1), (2, 4)), "heads")


@pytest.mark.parametrize("direction", [replace(LAYER, classes=("no", "yes"), signature=SIGNATURE), HEADS])
def test_safetensors_keeps_every_field(direction, tmp_path):
    direction.save(tmp_path / "d.safetensors")
    for name, value in vars(Direction.load(tmp_path / "d.safetensors")).items():
        expected = getattr(direction, name)
        assert torch.equal(value, expected) if torch.is_tensor(value) else value == expected


def test_gguf_counts_blocks_from_0(tmp_path):
    LAYER.save(tmp_path / "d.gguf")
    reader = GGUFReader(tmp_path / "d.gguf")
    (tensor,) = reader.tensors
    assert (tensor.name, tensor.tensor_type) == ("direction.4", GGMLQuantizationType.F32)
    assert tensor.data.tolist() == LAYER.vector.tolist()
    assert reader.get_field("general.architecture").contents() == "controlvector"


@pytest.mark.parametrize(
    ("direction", "name", "message"),
    [
        (replace(LAYER, layer=1), "d.gguf", "from layer 2 on"),
        (replace(LAYER, site="mlp"), "d.gguf", "site mlp"),
        (HEADS, "d.gguf", "site heads"),
        (LAYER, "d.pt", "ends in .safetensors or .gguf"),
    ],
)
def test_what_cannot_be_written_leaves_no_file(direction, name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        direction.save(tmp_path / name)
    assert not list(tmp_path.iterdir())
