"""Activations by plain transformers: padded batches of sentences of like length, and a hook for the heads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lingprobe.models.spec import ModelSpec
from lingprobe.models.tokenization import EncodedText

_BATCH_SENTENCES = 32


@torch.no_grad()
def plain_activations(model: Any, spec: ModelSpec, text: EncodedText) -> tuple[Tensor, Tensor]:
    """At each word's last token: the layers and the heads, each [rows, cells, width]."""
    depth, count, device = len(spec.blocks), len(text.sources), model.device
    layers = torch.empty(count, depth + 1, spec.width, device=device)
    heads, joined, last = (
        layers.new_empty(count, depth, spec.heads * spec.head_width),
        list[Tensor](),
        list[Any](),
    )
    hooks = [
        own.register_forward_pre_hook(lambda _, inputs: joined.append(inputs[0])) for own in spec.projections.values()
    ]
    # The last of `hidden_states` has been through the final norm.
    hooks.append(spec.blocks[-1].register_forward_hook(lambda _, inputs, output: last.append(output)))
    windows = sorted(text.windows, key=lambda window: len(window.token_ids))
    for first in range(0, len(windows), _BATCH_SENTENCES):
        batch = windows[first : first + _BATCH_SENTENCES]
        tokens = pad_sequence([torch.tensor(own.token_ids) for own in batch], True, -1).to(device)
        states = model(tokens.clamp_min(0), attention_mask=tokens >= 0, output_hidden_states=True).hidden_states
        rows = torch.tensor([row for own in batch for row in own.rows])
        places = tuple(torch.tensor([(n, span[-1]) for n, own in enumerate(batch) for span in own.spans]).T)
        final = last.pop()
        outputs = [*states[:-1], final[0] if isinstance(final, tuple) else final]
        layers[rows], heads[rows] = (torch.stack([own[places] for own in part], 1) for part in (outputs, joined))
        joined.clear()
    for hook in hooks:
        hook.remove()
    return layers, heads.view(count, -1, spec.head_width)
