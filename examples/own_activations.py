"""Probe activations that other code captured: which heads of DistilGPT-2 know how long the token before was?

The probes take [rows, *grid, width], so any layout is one rearrangement away.
"""

from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from lingprobe import SoftmaxProbe

NAME = "distilbert/distilgpt2"
model, tokenizer = AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
text = (Path(__file__).parent / "sample_text/news.txt").read_text(encoding="utf-8")
tokens = torch.tensor(tokenizer.encode(text, verbose=False)[: 16 * 64]).view(16, 64)

# What enters each attention's output projection: for each layer, [batch, position, heads × width].
# In nnsight this is `block.attn.c_proj.input.save()`.
captured = []
for block in model.h:
    block.attn.c_proj.register_forward_pre_hook(lambda module, inputs: captured.append(inputs[0]))
with torch.no_grad():
    model(tokens)
from_hooks = torch.stack(captured, dim=2).unflatten(-1, (model.config.n_head, -1))

# TransformerLens's `cache.stack_activation("z")` holds the same as [layer, batch, position, head, width].
z = torch.stack(captured).unflatten(-1, (model.config.n_head, -1))
from_lens = z.permute(1, 2, 0, 3, 4)
assert torch.equal(from_hooks, from_lens)

X = from_hooks[:, 1:].flatten(0, 1)  # [rows, layers, heads, width]
y = torch.tensor([len(tokenizer.decode(token)) > 4 for token in tokens[:, :-1].flatten()])
passages = torch.arange(16).repeat_interleave(63)
train = passages < 12

probe = SoftmaxProbe().fit(X[train], y[train], groups=passages[train])
accuracy = probe.score(X[~train], y[~train])  # [layers, heads]
print(f"Majority: {(y[~train] == y[train].mode().values).float().mean():.0%}")
for layer, scores in enumerate(accuracy, start=1):
    print(f"layer {layer}:", *(f"{score:4.0%}" for score in scores))
