"""The models whose attention we may take over."""

from typing import Any

from lingprobe.errors import InputError

# These tell their attention function everything that shapes it. Others may hide biases or masks that would be
# lost without a trace, so a family is listed only once it is tested against its own attention.
_FAMILIES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text")


def is_known_causal(config: Any) -> bool:
    return config.model_type in _FAMILIES and not _attends_both_ways(config)


def require_steerable(config: Any) -> None:
    if _attends_both_ways(config):
        raise InputError("the model is configured for bidirectional attention, but steering takes a causal one")
    if not is_known_causal(config):
        raise InputError(f"unsupported architecture {config.model_type}: steering takes causal {', '.join(_FAMILIES)}")
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if (kind := parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise InputError(f"unsupported architecture: {kind} rotary positions depend on the rest of the batch")


def _attends_both_ways(config: Any) -> bool:
    return getattr(config, "is_causal", None) is False or bool(getattr(config, "use_bidirectional_attention", False))
