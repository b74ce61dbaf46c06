"""A tiny random model of every text family in the installed transformers.

A family's default config is shrunk by the names of its fields, and keeps one layer of each kind that it has.
"""

import dataclasses
import inspect
import re
import sys
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LAYERS, WIDTH, HEADS, HEAD_WIDTH = 320, 4, 64, 4, 16
_MAX_WEIGHTS = 40_000_000

# The first that lists a family builds it. Multimodal wrappers come first, since their checkpoints are saved whole.
_TASKS = "IMAGE_TEXT_TO_TEXT", "MASKED_LM", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM", "SEQUENCE_CLASSIFICATION"

# The first pattern that matches the whole name of a whole-numbered field gives its value, unless it is less already.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input|_base)?|\w+_group_vocab": VOCABULARY,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": 256,
    r"(num_hidden|num|n|encoder|decoder|num_encoder|num_decoder)_layers|n_layer|layers|depth|num_blocks": LAYERS,
    r"num_layers_per_stack|\w+_encoder_layers|t2u_decoder_layers": 2,
    r"(swa_)?num_(key_value|kv)_heads|num_query_groups|linear_num_key_heads|index(er)?_(n|num)_heads": HEADS // 2,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"\w*(attention|num|n|value)_heads|n_head": HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_WIDTH // 2,
    r"\w*head_?dim|d_kv|d_head|dim_head|mamba_d_head|kv_channels|attention_head_size|query_pre_attn_scalar": HEAD_WIDTH,
    r"\w*(state_size|d_state|rank|lowrank|size_per_layer_input)": 16,
    r"mamba_d_ssm": 2 * WIDTH,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|dim_ff|d_inner|feed_forward_size": 96,
    r"\w*(hidden_size|embed_dim|embedding_size|embedding_dim|hidden_dim|projection_dim)|d_model|n_embd": WIDTH,
    r"emb_dim|dim|word_embed_proj_dim|lru_width|input_size|d_latents|pooler_output_size|entity_emb_size": WIDTH,
    r"\w*experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"\w*(routed|num|local)_experts|zero_expert_num": 4,
    r"sliding_window(_size)?|window_size|attention_window(_size)?|local_attention|(\w+_)?chunk_size": 8,
}

# What no rule gives. These go to the config that has the text's layers.
_OWN: dict[str, dict[str, Any]] = {}


def text_families() -> dict[str, str]:
    """Each `model_type` that has a head for text, and the name of its class."""
    found: dict[str, str] = {}
    for task in _TASKS:
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(family, name if isinstance(name, str) else name[0])
    return dict(sorted(found.items()))


def tiny_model(family: str, **options: Any) -> Any:
    """With its head, in fp32, on the host. `options` go to the config of the text's layers."""
    kind = getattr(transformers, text_families()[family])
    default = transformers.CONFIG_MAPPING[family]()
    config = _shrunk(default, default.get_text_config(), _OWN.get(family, {}) | options)
    if kind.config_class is not type(config) and kind.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := sum(weight.numel() for weight in kind(config).parameters())) > _MAX_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        model = kind(config).float().eval().requires_grad_(False)
        for name, weight in model.named_parameters():
            # Some start at zero or near it, which would hide the part of the model that they belong to.
            if weight.is_floating_point() and weight.ndim > 1 and not re.search("norm|A_log", name):
                weight.normal_(0, WIDTH**-0.5)
            elif weight.is_floating_point():
                weight.nan_to_num_(0, 0, 0).add_(torch.randn_like(weight), alpha=0.05)
    return model


def _shrunk(default: Any, text: Any, own: dict[str, Any]) -> Any:
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default) if field.init}
    values |= {name: value for name, value in vars(default).items() if name in default.sub_configs}
    depth = next((values[name] for name in values if _size(name, 99) == LAYERS and "layer" in name), None)
    depth = getattr(default, "num_hidden_layers", depth)
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kept, changed = _one_of_each_kind(list(zip(*lists.values(), strict=True))), dict[str, Any]()
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changed[name] = _shrunk(value, text, own)
        elif name in lists and depth > LAYERS:
            changed[name] = [_size(name.removesuffix("_per_layer"), value[layer]) for layer in kept]
        elif type(value) is int and re.search(r"token_(id|index)$|(pad|bos|eos)_index$", name):
            changed[name] = value if value < 8 else VOCABULARY - 1 - value % 13
        elif isinstance(value, list) and name.endswith("token_id"):
            changed[name] = 2
        elif _size(name, value) != value:
            changed[name] = _size(name, value)
    if "qk_rope_head_dim" in values:  # latent attention
        changed |= {"num_key_value_heads": HEADS}
        changed.pop("head_dim", None)
    source = inspect.getsource(sys.modules[type(default).__module__])
    if default is text and "mrope_section" in source and (rope := values.get("rope_parameters")):
        pairs = int(HEAD_WIDTH * rope.get("partial_rotary_factor", 1)) // 2
        changed["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return type(default)(**changed | (own if default is text else {}))


def _size(name: str, value: Any) -> Any:
    small = (size for pattern, size in _SIZES.items() if type(value) is int and re.fullmatch(pattern, name))
    return min(value, next(small, value)) if type(value) is int else value


def _one_of_each_kind(layers: list[tuple[Any, ...]]) -> list[int]:
    """`LAYERS` of them in their order, with the last, which some families treat differently."""
    firsts = {repr(kind): number for number, kind in reversed(list(enumerate(layers)))}
    wanted = dict.fromkeys([len(layers) - 1, *sorted(firsts.values()), *range(len(layers))])
    return sorted(list(wanted)[:LAYERS])
