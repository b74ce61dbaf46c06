"""From a model's name to its weights and tokenizer, on the right device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lingprobe.errors import InputError, require_choice
from lingprobe.models.steerable import require_steerable
from lingprobe_kernels import HOST, indexed, shared_by_threads, widest_float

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
    """Named as its tensors will name it. Apple's GPU is used only when it is asked for."""
    if device is None or device == "auto":
        return indexed("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}; use cpu, cuda, cuda:N or mps") from None
    require_choice("device type", chosen.type, ("cpu", "cuda", "mps"))
    if chosen.type != "cpu" and (chosen.index or 0) >= (count := getattr(torch, chosen.type).device_count()):
        raise InputError(f"device {chosen} is not available: torch sees {count} GPUs of that kind")
    return indexed(chosen)


def resolve_dtype(
    dtype: str | torch.dtype | None, device: torch.device, saved: torch.dtype | None = None
) -> torch.dtype | None:
    """The precision to run in; None stands for the checkpoint's own, which is `saved` once that is known."""
    if dtype is None or dtype == "auto":
        # Not fp16 in place of bf16: models that were trained in bf16 can overflow it.
        return torch.float32 if device.type == "cpu" or not _computes_in(saved, device) else None
    name = str(dtype).removeprefix("torch.")
    require_choice("dtype", name, _DTYPES)
    if _DTYPES[name].itemsize > widest_float(device).itemsize:
        raise InputError(f"{device.type} has no {name}; use fp32, or the CPU")
    return _DTYPES[name]


def _computes_in(dtype: torch.dtype | None, device: torch.device) -> bool:
    if dtype == torch.bfloat16 and device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return dtype != torch.float64 or widest_float(device) == dtype


@contextmanager
def placing_weights(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the model does not fit in the memory of {device}; use a 16-bit dtype, a device map or the CPU"
        ) from error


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


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with _loading(name):
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _load(
    name: str, dtype: torch.dtype | None, auto_class_for: Callable[[Any], Any], device_map: DeviceMap = None
) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoTokenizer

    with _loading(name), HOST:  # or it would load onto torch's default device
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=False)
        if device_map is not None:  # it cannot be converted once it is spread
            dtype = dtype or resolve_dtype(None, resolve_device(None), config.dtype)
        model, loading = auto_class_for(config).from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            device_map=device_map,
            trust_remote_code=False,
            use_kernels=False,  # they would be fetched from the hub, even for a local folder
            weights_only=True,
            output_loading_info=True,
        )
    # transformers fills missing weights with random numbers. The pooler comes after the last layer.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise InputError(f"the checkpoint {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return model, tokenizer


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with _quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # hub, safetensors and pickle errors share no narrower base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the model {name!r}: {cause}") from error


@shared_by_threads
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
