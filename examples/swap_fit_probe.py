"""A script with ling_probe.py's loop over heads. Its own `fit_probe` is deleted, and one import takes its place."""

import torch

from lingprobe import SoftmaxProbe, fit_probe

torch.manual_seed(0)
slots = torch.randn(2000, 4, 16)  # rows, heads, width; the tags are in head 2 and the depths in head 3
tags, depths = slots[:, 1, :5].argmax(1), slots[:, 2].sum(1)
train, test = slice(1500), slice(1500, None)

for head in range(4):
    X = slots[:, head]
    accuracy = fit_probe(X[train], tags[train], X[test], tags[test], n_cls=5, dev="cpu")
    r2 = fit_probe(X[train], depths[train], X[test], depths[test], n_cls=1, dev="cpu")
    print(f"head {head + 1}: accuracy {accuracy:.2f}, R² {r2:z.2f}")

# The next step is to drop the loop: one call fits all heads.
print("at once:", *(f"{s:.2f}" for s in SoftmaxProbe().fit(slots[train], tags[train]).score(slots[test], tags[test])))
