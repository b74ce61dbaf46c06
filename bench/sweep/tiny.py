"""A tiny random model of every text family in the installed transformers.

A family's default config is shrunk by the names of its fields, and keeps one layer of each kind that it has.
"""

import copy
import dataclasses
import inspect
import re
import sys
from collections.abc import Container
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from bench.random_models import word_tokenizer

VOCABULARY, LAYERS, WIDTH, HEADS, HEAD_WIDTH = 320, 4, 64, 4, 16
_MAX_WEIGHTS = 120_000_000
_RESTATED = "num_key_value_heads", "video_temporal_patch_size"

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
    r"num_filters": 4,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|d_ff|dff|dim_ff|d_inner|feed_forward_size": 96,
    r"\w*(hidden_size|embed_dim|embedding_size|embedding_dim|hidden_dim|projection_dim)|d_model|n_embd": WIDTH,
    r"codebook_dim|adapter_(in_dim|out_dim|input_size|output_size)|base_channels": WIDTH,
    r"emb_dim|dim|word_embed_proj_dim|lru_width|input_size|d_latents|pooler_output_size|entity_emb_size": WIDTH,
    r"\w*experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"\w*(routed|num|local)_experts|zero_expert_num": 4,
    r"sliding_window(_size)?|window_size|attention_window(_size)?|local_attention|(\w+_)?chunk_size": 8,
}

# For fields that a default config leaves unset, although the model cannot do without them.
_UNSET = {"head_dim": HEAD_WIDTH, "num_key_value_heads": HEADS // 2, "vocab_size": VOCABULARY, "sliding_window": 8}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_HYBRID = ["linear_attention", "full_attention"] * 2
_INDEXED = ["sliding_attention", "indexed_attention", "sliding_attention", "sliding_attention"]
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": HEAD_WIDTH, "budget": 8, "compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_VISION = {"vision_feature_layer": [0, 1]}

# What no rule gives, by a pattern for the `model_type` of a config or of a part of one.
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "chameleon|emu3": {"vocabulary_map": {"<image>": 7, "<|extra_200|>": 6}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"] * 2},
    "deepseek_v2|dots1": _EXPERTS,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [32, 32],
    },
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "esmc": {"num_key_value_heads": HEADS, "vocab_size": VOCABULARY},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4(_unified)?_text": {"global_head_dim": 2 * HEAD_WIDTH},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid|kimi_linear": {"layer_types": _HYBRID},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None, "L_cycles": 1},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1, 2, 3], "layer_types": _INDEXED},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lfm2(_moe)?": {"layer_types": ["conv", "full_attention"] * 2},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": HEAD_WIDTH // 2},
    "mamba2": {"num_heads": 2 * HEADS},
    "mistral_large4_text": {"kv_source_layers": [0, 1, 2, 3]},
    "molmo[23]_adapter": _VISION,
    "paddleocr_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "qwen(2_5|3)_omni(_moe)?_thinker": {"vision_start_token_id": 7},
    "qwen4_exp_text": {f"indexer_{name}": value for name, value in _INDEXER.items()},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16], "is_decoder": False},
    "rwkv": {"rescale_every": 2},
    "unlimited_ocr_text": {"num_key_value_heads": HEADS},
    "vibevoice_asr": {"acoustic_tokenizer_chunk_size": 3200},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 2 * WIDTH},
}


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
    config = _shrunk(default, default.get_text_config(), options)
    if kind.config_class is not type(config) and kind.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := sum(weight.numel() for weight in kind(config).parameters())) > _MAX_WEIGHTS:
            raise ValueError(f"it still has {count} weights")
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        model = kind(config).float().eval()
        for name, weight in ((name, own.data) for name, own in model.named_parameters() if own.requires_grad):
            # Some start at zero or near it, which would hide the part of the model that they belong to.
            if weight.is_floating_point() and weight.ndim > 1 and not re.search("norm|A_log", name):
                weight.normal_(0, WIDTH**-0.5)
            elif weight.is_floating_point():
                weight.nan_to_num_(0, 0, 0).add_(torch.randn_like(weight), alpha=0.05)
    return model.requires_grad_(False)


def tiny_tokenizer() -> Any:
    """A token for each of the first words of the built-in sample. The last numbers are left to images and sounds."""
    return word_tokenizer(VOCABULARY - 16)


def _shrunk(default: Any, text: Any, options: dict[str, Any], nested: Container[str] = ()) -> Any:
    """A part of a config restates the fields `nested`, since its parent may have given it values of its own."""
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default) if field.init}
    values |= {name: value for name, value in vars(default).items() if name in default.sub_configs}
    depth = next((values[name] for name in values if _size(name, 99) == LAYERS and "layer" in name), None)
    depth = getattr(default, "num_hidden_layers", depth)
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kept, changed = _one_of_each_kind(list(zip(*lists.values(), strict=True))), dict[str, Any]()
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changed[name] = _shrunk(value, text, options, _RESTATED)
        elif name in lists and len(value) > LAYERS:
            changed[name] = [_size(name.removesuffix("_per_layer"), value[layer]) for layer in kept]
        elif type(value) is int and re.search(r"token_(id|index)$|(pad|bos|eos)_index$", name):
            changed[name] = value if value < 8 else VOCABULARY - 1 - value % 13
        elif isinstance(value, list) and name.endswith("token_id"):
            changed[name] = 2
        elif value is None and name in _UNSET and (name != "sliding_window" or "layer_types" in values):
            changed[name] = _UNSET[name]
        elif _size(name, value) != value or name in nested:
            changed[name] = _size(name, value)
    if "qk_rope_head_dim" in values:  # latent attention
        changed |= {"num_key_value_heads": HEADS}
        changed.pop("head_dim", None)
    source = inspect.getsource(sys.modules[type(default).__module__])
    if default is text and "mrope_section" in source and (rope := values.get("rope_parameters")):
        pairs = int(HEAD_WIDTH * rope.get("partial_rotary_factor", 1)) // 2
        changed["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    for pattern, own in _OWN.items():
        changed |= copy.deepcopy(own) if re.fullmatch(pattern, default.model_type) else {}
    return type(default)(**changed | (options if default is text else {}))


def _size(name: str, value: Any) -> Any:
    small = (size for pattern, size in _SIZES.items() if type(value) is int and re.fullmatch(pattern, name))
    return min(value, next(small, value)) if type(value) is int else value


def _one_of_each_kind(layers: list[tuple[Any, ...]]) -> list[int]:
    """`LAYERS` of them in their order, with the last, which some families treat differently."""
    firsts = {repr(kind): number for number, kind in reversed(list(enumerate(layers)))}
    wanted = dict.fromkeys([len(layers) - 1, *sorted(firsts.values()), *range(len(layers))])
    return sorted(list(wanted)[:LAYERS])
