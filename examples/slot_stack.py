"""A small slot-stack language model, with everything that `lingprobe probe --model FILE.py` asks of one.

There is no residual stream. Each attention layer writes a slot of its own, and the feed-forward layer after it
reads all the slots so far. Run this file to make token shards from plain text and to train on them:

    python examples/slot_stack.py examples/sample_text/*.txt
"""

import argparse
import os
import random
from contextlib import AbstractContextManager
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn
from torch.nn import functional

DATA_DIR = os.environ.get("SLOT_STACK_DATA", "slot-stack-data")
SEQ_LEN = 128
MICRO_BATCH = 4
VOCABULARY = 50257
device = "cuda" if torch.cuda.is_available() else "cpu"


def amp_ctx() -> AbstractContextManager[object]:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def probe_positions(x: Tensor) -> Tensor:
    """The position of each token, which the attention layers turn their queries and keys by."""
    return torch.arange(x.shape[1], device=x.device)


class Attention(nn.Module):
    """It has no output projection, so each head keeps its own slice of the slot."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm, self.inputs = heads, nn.LayerNorm(width), nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, sharp: float, positions: Tensor) -> Tensor:
        def turned(vectors: Tensor) -> Tensor:
            a, b = vectors.chunk(2, dim=-1)
            return torch.cat([a * cos[positions] - b * sin[positions], a * sin[positions] + b * cos[positions]], dim=-1)

        queries, keys, values = self.inputs(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            turned(queries), turned(keys), values, is_causal=True, scale=sharp
        )
        return mixed.transpose(1, 2).flatten(2)


class FeedForward(nn.Module):
    def __init__(self, width: int, slots: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(slots * width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, earlier: list[Tensor], newest: Tensor) -> Tensor:
        return self.layers(torch.cat([functional.rms_norm(slot, slot.shape[-1:]) for slot in (*earlier, newest)], -1))


class DeltaLM(nn.Module):
    d, H, L = 64, 4, 3

    def __init__(self) -> None:
        super().__init__()
        head_width = self.d // self.H
        self.embed = nn.Embedding(VOCABULARY, self.d)
        nn.init.normal_(self.embed.weight, std=0.05)
        self.atts = nn.ModuleList(Attention(self.d, self.H) for _ in range(self.L))
        self.ffns = nn.ModuleList(FeedForward(self.d, layer + 2) for layer in range(self.L))
        angles = torch.arange(SEQ_LEN)[:, None] * 1000 ** -torch.linspace(0, 1, head_width // 2)
        self.rope_cos, self.rope_sin = (nn.Buffer(table, persistent=False) for table in (angles.cos(), angles.sin()))
        self.sharp = head_width**-0.5

    def run(self, x: Tensor, keep_slots: bool = False) -> tuple[Tensor, list[Tensor] | None]:
        state = self.embed(x)
        slots = [state]
        for attention, feed_forward in zip(self.atts, self.ffns, strict=True):
            slots.append(attention(state, self.rope_cos, self.rope_sin, self.sharp, probe_positions(x)))
            state = feed_forward(slots[:-1], slots[-1])
        return state, slots if keep_slots else None

    def forward(self, x: Tensor) -> Tensor:
        """Next-token logits. Optional: with it, an ablation also reports the change in loss."""
        return functional.linear(self.run(x)[0], self.embed.weight)


class ShardLoader:
    """Batches of consecutive sequences from DATA_DIR/SPLIT.npy. At the end it starts over."""

    def __init__(self, data_dir: str, split: str, batch: int, length: int) -> None:
        self.tokens = torch.from_numpy(numpy.load(Path(data_dir, f"{split}.npy"))).long()
        self.shape = batch, length
        self.reset()

    def reset(self) -> None:
        self.start = 0

    def next_batch(self, device: str | torch.device) -> tuple[Tensor, Tensor]:
        size = self.shape[0] * self.shape[1]
        if self.start + size >= len(self.tokens):
            self.reset()
        run = self.tokens[self.start : self.start + size + 1].to(device)
        self.start += size
        return run[:-1].view(self.shape), run[1:].view(self.shape)


def write_shards(files: list[Path]) -> None:
    """Half of the paragraphs go to each split."""
    import tiktoken

    paragraphs = [part for file in files for part in file.read_text(encoding="utf-8-sig").split("\n\n")]
    random.Random(0).shuffle(paragraphs)
    Path(DATA_DIR).mkdir(exist_ok=True)
    for split, own in (("train", paragraphs[::2]), ("val", paragraphs[1::2])):
        tokens = tiktoken.get_encoding("gpt2").encode_ordinary("\n\n".join(own))
        numpy.save(Path(DATA_DIR, f"{split}.npy"), numpy.array(tokens, dtype=numpy.int32))


def train(steps: int) -> None:
    torch.manual_seed(0)
    model, loader = DeltaLM().to(device), ShardLoader(DATA_DIR, "train", MICRO_BATCH, SEQ_LEN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    for _ in range(steps):
        x, y = loader.next_batch(device)
        with amp_ctx():
            functional.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "step": steps}, Path(DATA_DIR, "latest.pt"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"Write shards and a checkpoint, latest.pt, to {DATA_DIR}.")
    parser.add_argument("files", nargs="+", type=Path, help="plain text")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    write_shards(options.files)
    train(options.steps)
