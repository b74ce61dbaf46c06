"""From a model's name to its weights and tokenizer, on the right device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lingprobe.errors import InputError, require_choice
from lingprobe.models.steerable import require_steerable

DeviceMap = str | dict[str, int | str] | None  # as transformers takes it
_DTYPES = {
    "fp32": torch.float32,
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp64": torch.float64,
    "float64": torch.float64,
}


def resolve_device(device: str | torch.device | None) -> torch.device:
    if device is None or device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from None
    require_choice("device type", chosen.type, ("cpu", "cuda"))
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {chosen} is not available: torch sees {torch.cuda.device_count()} GPUs")
    return chosen


def resolve_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """The precision to run in; None stands for the checkpoint's own."""
    if dtype is None or dtype == "auto":
        return torch.float32 if device.type == "cpu" else None
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPES)
    return _DTYPES[name]


def load_pretrained(name: str, dtype: torch.dtype | None, with_head: bool) -> tuple[Any, Any]:
    """The model, with or without its next-token head, and its tokenizer."""
    from transformers import AutoModel, AutoModelForCausalLM

    def steerable(config: Any) -> Any:
        require_steerable(config)
        return AutoModelForCausalLM

    return _load(name, dtype, steerable if with_head else lambda config: AutoModel)


def load_with_any_head(name: str, dtype: torch.dtype | None, device_map: DeviceMap = None) -> tuple[Any, Any]:
    """With its next-token head if the checkpoint was saved with one."""
    from transformers import AutoModel, AutoModelForCausalLM

    def as_saved(config: Any) -> Any:
        has_head = any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in config.architectures or ())
        return AutoModelForCausalLM if has_head else AutoModel

    return _load(name, dtype, as_saved, device_map)


def load_classifier(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification

    return _load(name, dtype, lambda config: AutoModelForSequenceClassification)


def _load(
    name: str, dtype: torch.dtype | None, auto_class_for: Callable[[Any], Any], device_map: DeviceMap = None
) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoTokenizer

    try:
        with _quiet_transformers():
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
            model, loading = auto_class_for(config).from_pretrained(
                name,
                config=config,
                dtype=dtype or "auto",
                device_map=device_map,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
            )
    except InputError:
        raise
    except Exception as error:  # hub, safetensors and pickle errors share no narrower base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the model {name!r}: {cause}") from error
    # transformers fills missing weights with random numbers. The pooler comes after the last layer.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"the checkpoint {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model, tokenizer


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hide the report that the head's weights went unused, and the loading bar where there is no terminal."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": None}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
