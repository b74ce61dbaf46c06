"""The fused blocks that `FusedDecoder` runs in place of a model's own, on the Triton back end.

On a GPU launches set the pace, and not the arithmetic. So each residual addition goes with the next norm, and rotary
positions take one launch. Names say which module plays which part, and a trial says whether that was right.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lingprobe.decoding.forward_pass import ForwardPass
from lingprobe.decoding.kv_cache import Attention
from lingprobe.decoding.shift import Shift, shifted
from lingprobe.decoding.trial import TOLERANCE, distance, in_fp32, trial_tokens
from lingprobe.models.sites import RESIDUAL
from lingprobe_kernels import Norm, Operations, Scoring
from lingprobe_kernels import operations as operations_named

_TRIAL_ROWS = 3


def fused_body(own: ForwardPass, operations: Operations) -> FusedBody | None:
    """None unless it is seen to compute what the model's own modules do. The trial uses the reference operations."""
    network, scorings = own.network, {}
    if getattr(network.config, "clip_qkv", None):  # which acts only on larger numbers than a trial meets
        return None

    def mix(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """In place of attention, whose scores would hide a rotation."""
        scorings[layer] = scoring
        return (query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1)).tanh().transpose(1, 2)

    with in_fp32(network):
        tokens = trial_tokens(network, _TRIAL_ROWS)[:, None]
        embeddings, positions = own.embedded(tokens), tokens % network.context
        expected = own(embeddings, positions, mix).hidden
        try:
            fused = _body_of_modules(network.body, dict(scorings), operations_named("reference", network.device))
            found = fused(embeddings, positions, mix)
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):  # a module is of another kind
            return None
        return fused._replace(operations=operations) if distance(found, expected) <= TOLERANCE else None


class FusedBody(NamedTuple):
    """A model's blocks for one token, in few launches. Its own linear maps and MLPs run."""

    operations: Operations
    blocks: list[_Block]
    scorings: dict[int, Scoring]  # by layer, in the order of the blocks
    final_norm: Norm
    position_table: nn.Module | None
    rotary: nn.Module | None

    def __call__(
        self, embeddings: Tensor, positions: Tensor, attention: Attention, shift: Shift | None = None
    ) -> Tensor:
        """[rows, 1, width], from embeddings of that shape and positions of [rows, 1].

        `shift` holds vectors for the residual stream, which no module's hook can reach here.
        """
        weights = None if shift is None else shift.weights(positions)

        def after_layer(layer: int, update: Tensor) -> Tensor:
            vector = None if shift is None else shift.vectors.get((RESIDUAL, layer))
            return update if vector is None or weights is None else shifted(update, weights, vector)

        update = embeddings.squeeze(1)
        stream = None if self.position_table is None else self.position_table(positions.squeeze(1))
        kinds = dict.fromkeys(block.rotary_kind for block in self.blocks)
        angles = {kind: self.rotary(embeddings, positions, *kind) for kind in kinds} if self.rotary is not None else {}
        for block, (layer, scoring) in zip(self.blocks, self.scorings.items(), strict=True):
            stream, normed = self._add_norm(after_layer(layer, update), stream, block.before_attention)
            query, key, value = block.project(normed)
            query, key = self._norm(query, block.query_norm), self._norm(key, block.key_norm)
            if angles:
                # transformers gives each angle twice.
                cos, sin = (part[:, 0, : part.shape[2] // 2] for part in angles[block.rotary_kind])
                query, key = _Rotate.apply(query, key, cos, sin, self.operations)
            mixed = attention(layer, query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2), scoring)
            update = self._norm(block.output(mixed.flatten(1)), block.after_attention)
            if block.parallel:
                update = update + block.mlp(self._norm(stream, block.before_mlp))
            else:
                stream, normed = self._add_norm(update, stream, block.before_mlp)
                update = self._norm(block.mlp(normed), block.after_mlp)
        return self._add_norm(after_layer(len(self.blocks), update), stream, self.final_norm)[1].unsqueeze(1)

    def _add_norm(self, update: Tensor, stream: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return _AddNorm.apply(update, stream, norm, self.operations)

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else self._add_norm(x, None, norm)[1]


class _Block(NamedTuple):
    before_attention: Norm
    project: Callable[[Tensor], tuple[Tensor, ...]]  # to queries, keys and values, each [rows, heads, width]
    output: nn.Module
    before_mlp: Norm
    mlp: nn.Module
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    after_attention: Norm | None = None
    after_mlp: Norm | None = None
    rotary_kind: tuple[str, ...] = ()  # what `rotary_emb` takes after the positions
    parallel: bool = False  # the MLP reads the block's input, and not what attention made of it


def _body_of_modules(body: Any, scorings: dict[int, Scoring], operations: Operations) -> FusedBody:
    if hasattr(body, "wpe"):
        return FusedBody(operations, list(map(_gpt2_block, body.h)), scorings, _norm_of(body.ln_f), body.wpe, None)
    if hasattr(body, "final_layer_norm"):
        blocks, final_norm = list(map(_neox_block, body.layers)), body.final_layer_norm
    else:
        by_kind = isinstance(body.rotary_emb.rope_type, dict)
        blocks, final_norm = [_llama_block(block, by_kind) for block in body.layers], body.norm
    return FusedBody(operations, blocks, scorings, _norm_of(final_norm), None, body.rotary_emb)


def _gpt2_block(block: Any) -> _Block:
    project = partial(_unpacked, block.attn.c_attn, (3, -1, block.attn.head_dim), 1)
    return _Block(_norm_of(block.ln_1), project, block.attn.c_proj, _norm_of(block.ln_2), block.mlp)


def _neox_block(block: Any) -> _Block:
    project = partial(_unpacked, block.attention.query_key_value, (-1, 3, block.attention.head_size), 2)
    first, second = _norm_of(block.input_layernorm), _norm_of(block.post_attention_layernorm)
    return _Block(first, project, block.attention.dense, second, block.mlp, parallel=block.use_parallel_residual)


def _llama_block(block: Any, rotary_by_kind: bool) -> _Block:
    own, second = block.self_attn, _norm_of(block.post_attention_layernorm)

    def project(x: Tensor) -> tuple[Tensor, ...]:
        return tuple(linear(x).unflatten(1, (-1, own.head_dim)) for linear in (own.q_proj, own.k_proj, own.v_proj))

    parts = _Block(_norm_of(block.input_layernorm), project, own.o_proj, second, block.mlp)
    if hasattr(own, "q_norm"):
        parts = parts._replace(query_norm=_norm_of(own.q_norm), key_norm=_norm_of(own.k_norm))
    if hasattr(block, "pre_feedforward_layernorm"):
        before, after = _norm_of(block.pre_feedforward_layernorm), _norm_of(block.post_feedforward_layernorm)
        parts = parts._replace(after_attention=second, before_mlp=before, after_mlp=after)
    return parts._replace(rotary_kind=(own.layer_type,)) if rotary_by_kind else parts


def _unpacked(linear: nn.Module, shape: tuple[int, ...], axis: int, x: Tensor) -> tuple[Tensor, ...]:
    return linear(x).unflatten(1, shape).unbind(axis)


def _norm_of(module: Any) -> Norm:
    """It shares the module's weights, and so follows them."""
    eps = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    offset = float(type(module).__name__.startswith("Gemma"))
    return Norm(module.weight, getattr(module, "bias", None), float(eps), isinstance(module, nn.LayerNorm), offset)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, norm: Norm, operations: Operations
    ) -> tuple[Tensor, Tensor]:
        total, normed = operations.add_norm(x, residual, norm)
        ctx.inputs = total.detach(), norm, operations
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (total, norm, operations), (to_total, to_normed) = ctx.inputs, gradients
        gradient = operations.add_norm_backward(total, to_normed, to_total, norm)
        return tuple(gradient if needed else None for needed in ctx.needs_input_grad)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        query, key, cos, sin, operations = inputs
        ctx.inputs = cos, sin, operations
        return operations.rotate(query, key, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, operations = ctx.inputs
        return *operations.rotate(*gradients, cos, sin, True), None, None, None
