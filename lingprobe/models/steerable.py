"""The models whose attention we may take over."""

from typing import Any

from lingprobe.errors import InputError

# These tell their attention function everything that shapes it. Others may hide biases or masks that would be
# lost without a trace, so a family is listed only once it is tested against its own attention.
_FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")


def is_known_causal(config: Any) -> bool:
    return config.model_type in _FAMILIES and not getattr(config, "use_bidirectional_attention", False)


def require_steerable(config: Any) -> None:
    if not is_known_causal(config):
        raise InputError(f"unsupported architecture {config.model_type}: steering takes causal {', '.join(_FAMILIES)}")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise InputError(f"unsupported architecture: {kind} rotary positions depend on the rest of the batch")
