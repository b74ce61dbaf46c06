"""From a name, a folder or a loaded model to a `LanguageModel`, with its own weights or with seeded random ones."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lingprobe.models.adapters import Adapter, is_from_peft
from lingprobe.models.capture import Batch, NextTokenLoss, distinct_cross_entropy, summed_cross_entropy
from lingprobe.models.slot_stack import SlotStack, import_model_file, is_model_file, load_checkpoint
from lingprobe.models.spec import ModelSpec, find_model_spec
from lingprobe.models.tokenization import ByteTokenizer
from lingprobe.models.working_copy import (
    EnteredFromOutside,
    body_of,
    has_two_stacks,
    is_customised,
    is_spread,
    require_left_as_it_is,
    shapes_its_body,
    working_copy,
)
from lingprobe.utils.devices import placing_weights, resolve_device, resolve_dtype
from lingprobe.utils.distributed import ProcessGroup
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, shared_by_threads

ModelSource = str | os.PathLike[str] | tuple[Any, Any]

DeviceMap = str | dict[str, int | str] | None  # as transformers takes it

# A fork waits for it, or it would stay locked in the new process. Its holder may fork too, in a user's file.
_BORROWING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_BORROWING.acquire, after_in_parent=_BORROWING.release, after_in_child=_BORROWING.release
    )


def open_model(
    source: ModelSource,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    with_loss: bool = False,
    seed: int = 0,
    device_map: DeviceMap = None,
    world: ProcessGroup | None = None,
) -> LanguageModel:
    """A working copy of the model, on the device that `device_for` chooses, with its tokenizer and its spec.

    `with_loss` keeps the next-token head, if there is one. `seed` draws the weights that no checkpoint gives.
    """
    if device_map is not None and (device is not None or isinstance(source, tuple | list) or is_model_file(source)):
        raise InputError("device_map spreads a transformers model as it loads: give a name or a folder, and no device")
    if not isinstance(source, tuple | list) and is_model_file(source):
        return _open_slot_stack(Path(source), device, dtype, checkpoint, with_loss, seed, world)
    if checkpoint is not None:
        raise InputError("ckpt goes with a slot-stack model, FILE.py; give other weights as the model's folder")
    place = device_for(source, device, world)
    precision = resolve_dtype(dtype, place)
    if isinstance(source, str | os.PathLike):
        model, tokenizer = _load(os.fspath(source), precision, _saved_class, device_map, with_head=with_loss)
        place = place if device_map is None else model.device
    else:
        model, tokenizer = source
    with_loss = with_loss and model.get_output_embeddings() is not None and not has_two_stacks(model)
    if spread := is_spread(model):
        require_left_as_it_is(model, None, dtype and resolve_dtype(dtype, place))

    def prepared(original: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
        return working_copy(original, None, None) if spread else working_copy(original, device, dtype)

    with placing_weights(place):
        from_outside, precision = shapes_its_body(model), resolve_dtype(dtype, place, model.dtype)
        whole = prepared(model if with_loss or from_outside else body_of(model), place, precision)
        body = body_of(whole)
        network = EnteredFromOutside(whole) if from_outside else body
        spec, dispatched = find_model_spec(network), model if spread else None

    def rebuild(seed: int, on_host: bool) -> tuple[Any, ModelSpec]:
        if spread:
            new = body_of(untrained_twin(dispatched, seed, on_host))
        else:
            with HOST, OwnGenerator(seed):  # where the seed decides the weights
                new = type(body)(copy.deepcopy(body.config))
        fresh = prepared(new, HOST if on_host else place, body.dtype)
        return fresh, find_model_spec(fresh)

    def logits_of(batch: Batch) -> Tensor:
        with_head = network.with_head if from_outside else whole
        return with_head(input_ids=batch.token_ids, attention_mask=batch.mask, use_cache=False).logits

    shares_starts = with_loss and bool(spec.tokenwise) and not is_customised(whole)

    def losses(batch: Batch) -> Tensor:
        if shares_starts and batch.mask.shape[1] > 1:
            return distinct_cross_entropy(logits_of, whole.get_output_embeddings(), batch)
        return summed_cross_entropy(logits_of(batch)[:, -batch.mask.shape[1] :], batch)  # after any learned prompt

    loss = NextTokenLoss(losses, whole) if with_loss and spec.causal else None
    return LanguageModel(model.name_or_path or type(model).__name__, network, tokenizer, spec, rebuild, loss)


def _open_slot_stack(
    path: Path,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    checkpoint: str | os.PathLike[str] | None,
    with_loss: bool,
    seed: int,
    world: ProcessGroup | None,
) -> LanguageModel:
    def build(device: torch.device) -> SlotStack:
        return SlotStack(path, file, device, resolve_dtype(dtype, device) or torch.float32)

    def rebuild(seed: int, on_host: bool) -> tuple[SlotStack, ModelSpec]:
        with borrowed_generator(seed):
            fresh = build(HOST if on_host else place)
            return fresh, fresh.find_model_spec()

    with borrowed_generator(seed):
        file = import_model_file(path)
        place = device_for(path, device, world, default=getattr(file, "device", None))
        with placing_weights(place):
            stack = build(place)
    name = f"{path.name} (random weights)"
    if checkpoint is not None:
        step = load_checkpoint(stack.model, checkpoint)
        name = f"{path.name} ({Path(checkpoint).name}{'' if step is None else f', step {step}'})"
    spec, tokenizer = stack.find_model_spec(), ByteTokenizer(getattr(file, "ENCODING", "gpt2"))
    loss = stack.find_loss(spec) if with_loss else None
    return LanguageModel(name, stack, tokenizer, spec, rebuild, loss, trained=checkpoint is not None)


@dataclass(frozen=True)
class LanguageModel:
    """A model with its tokenizer, ready to be probed."""

    name: str
    network: Any
    tokenizer: Any
    spec: ModelSpec
    rebuild: Callable[[int, bool], tuple[Any, ModelSpec]]  # the same architecture, from a seed; if True, on the host
    loss: NextTokenLoss | None = None
    trained: bool = True

    def with_random_weights(self, seed: int) -> LanguageModel:
        """On the host, if a GPU has no room for a second model."""

        def built(on_host: bool) -> LanguageModel:
            network, spec = self.rebuild(seed, on_host)
            return LanguageModel(self.name, network, self.tokenizer, spec, self.rebuild, trained=False)

        with suppress(torch.OutOfMemoryError):
            return built(False)
        return built(True)


def device_for(
    source: ModelSource,
    device: str | torch.device | None,
    world: ProcessGroup | None = None,
    default: str | torch.device | None = None,
) -> torch.device:
    """The one rule for where a model runs. A `device` that names one decides.

    Otherwise a loaded model runs where it is. A named one runs on this rank's own GPU, if `world` has several ranks;
    else on its file's `default`; else on a GPU if there is one.
    """
    if isinstance(source, str | os.PathLike):
        return resolve_device((device if world is None else world.own_device(device)) or default)
    if not (isinstance(source, tuple | list) and len(source) == 2 and hasattr(source[0], "base_model")):
        raise InputError("model must be a name, a folder, or a (transformers model, tokenizer) pair")
    if is_spread(source[0]):
        require_left_as_it_is(source[0], device and resolve_device(device), None)
    return resolve_device(device or source[0].device)


def load_pretrained(
    name: str, dtype: torch.dtype | None, with_head: bool, device_map: DeviceMap = None
) -> tuple[Any, Any]:
    """The model, with its next-token head or perhaps without, and its tokenizer. An adapter comes on its base model."""

    def class_for(config: Any) -> Any:
        if config.is_encoder_decoder or (kind := _head_class(config)) is None:
            raise InputError(f"unsupported architecture {config.model_type}: steering takes a causal language model")
        return kind

    return _load(name, dtype, class_for if with_head else _saved_class, device_map, with_head)


def load_classifier(name: str, dtype: torch.dtype | None) -> tuple[Any, Any]:
    from transformers import AutoModelForSequenceClassification

    return _load(name, dtype, lambda config: AutoModelForSequenceClassification)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with _loading(name):
        try:
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError):
            if not (adapter := Adapter.find(name)):
                raise
            return AutoTokenizer.from_pretrained(adapter.base, trust_remote_code=False)


def _head_class(config: Any) -> Any:
    """The class that gives the next-token head, if any does. A multimodal model comes whole, as it was saved."""
    import transformers

    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if getattr(kind, "config_class", None) is type(config) and kind.can_generate():  # type: ignore[union-attr]
            return kind
    autos = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    return next((auto for auto in autos if type(config) in auto._model_mapping), None)


def _saved_class(config: Any) -> Any:
    """With its next-token head if it was saved with one, since some families load rightly in no other way."""
    from transformers import AutoModel

    kind, saved = _head_class(config), config.architectures or ()
    endings = "ForCausalLM", "LMHeadModel", "ForConditionalGeneration"
    has_head = kind and any(name == kind.__name__ or name.endswith(endings) for name in saved)
    return kind if has_head else AutoModel


def _load(
    name: str,
    dtype: torch.dtype | None,
    class_for: Callable[[Any], Any],
    device_map: DeviceMap = None,
    with_head: bool = True,
) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoTokenizer

    config, adapter = _config_or_adapter(name)
    base, of_base = (adapter.base, {"revision": adapter.settings.get("revision") or "main"}) if adapter else (name, {})
    with _loading(base, adapter), HOST:  # or it would load onto torch's default device
        config = config or AutoConfig.from_pretrained(base, trust_remote_code=False, **of_base)
        holder, of_holder = (name, {}) if adapter and adapter.has_tokenizer() else (base, of_base)
        tokenizer = AutoTokenizer.from_pretrained(holder, config=config, trust_remote_code=False, **of_holder)
        if device_map is not None:  # it cannot be converted once it is spread
            dtype = dtype or resolve_dtype(None, resolve_device(None), config.dtype)
        model, loading = (adapter.model_class if adapter else class_for)(config).from_pretrained(
            base,
            config=config,
            dtype=dtype or "auto",
            device_map=device_map,
            trust_remote_code=False,
            use_kernels=False,  # they would be fetched from the hub, even for a local folder
            weights_only=True,
            output_loading_info=True,
            **of_base,
        )
    # transformers fills missing weights with random numbers.
    if missing := loading["missing_keys"] and _needed(model, loading["missing_keys"], adapter, with_head):
        raise InputError(f"the checkpoint {base!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    if adapter is None:
        return model, tokenizer
    with _loading(name), HOST, borrowed_generator(0):
        return adapter.put_on(model), tokenizer


def _config_or_adapter(name: str) -> tuple[Any, Adapter | None]:
    """The hub is asked for an adapter only where it has no config, which spares every other model a request."""
    from transformers import AutoConfig

    with _loading(name):
        if os.path.isdir(name) and (adapter := Adapter.find(name)):
            return None, adapter
        try:
            return AutoConfig.from_pretrained(name, trust_remote_code=False), None
        except (OSError, ValueError):
            with suppress(OSError, ValueError):  # the first error says more of a name that is neither
                if adapter := Adapter.find(name):
                    return None, adapter
            raise


def _needed(model: Any, missing: Iterable[str], adapter: Adapter | None, with_head: bool) -> list[str]:
    """A pooler comes after the last layer, and an adapter may bring a head."""
    brought = {key.removeprefix("base_model.model.") for key in adapter.shapes} if adapter else set()
    run = model if with_head and model.base_model is not model else body_of(model)
    used, weights = set(map(id, run.state_dict(keep_vars=True).values())), model.state_dict(keep_vars=True)
    needed = (key for key in missing if key not in brought and (key not in weights or id(weights[key]) in used))
    return sorted(key for key in needed if not (key.startswith("pooler.") or (adapter and ".pooler." in key)))


@contextmanager
def _loading(name: str, adapter: Adapter | None = None) -> Iterator[None]:
    try:
        with _quiet_transformers():
            yield
    except InputError:
        raise
    except Exception as error:  # hub, safetensors and pickle errors share no narrower base class
        cause = str(error).strip().partition("\n")[0]
        if cause.startswith("Repo id must") and not os.path.isdir(name):
            cause = "there is no such folder" + "; set base_model_name_or_path in adapter_config.json" * bool(adapter)
        whose = f", which the adapter {adapter.name!r} names as its base" if adapter else ""
        raise InputError(f"cannot load the model {name!r}{whose}: {cause}") from error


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


class OwnGenerator(TorchDispatchMode):
    """This thread's draws on the host come from a generator of its own, and leave the caller's as it was."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator(HOST).manual_seed(seed)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares importing it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (seedable := _with_generator(func)) and kwargs.get("generator") is None:
            place = kwargs.get("device") or next((own.device for own in args if isinstance(own, torch.Tensor)), HOST)
            if place == HOST:
                return seedable(*args, **kwargs | {"generator": self._generator})
        return func(*args, **kwargs)


@cache
def _with_generator(operation: Any) -> Any:
    """The overload that takes the same arguments and a generator, if the operation draws random numbers."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return None

    def arguments(overload: Any) -> dict[str, str]:
        return {own.name: str(own.type) for own in overload._schema.arguments if own.name != "generator"}

    overloads = (getattr(operation.overloadpacket, name) for name in operation.overloadpacket.overloads())
    seedable = (own for own in overloads if any(a.name == "generator" and a.kwarg_only for a in own._schema.arguments))
    return next((own for own in seedable if arguments(own) == arguments(operation)), None)


@contextmanager
def borrowed_generator(seed: int) -> Iterator[None]:
    """torch's default one, for a user's code, which may call `torch.manual_seed` and count on it."""
    with _BORROWING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def untrained_twin(model: Any, seed: int, on_host: bool) -> Any:
    """Newly initialised on the host, and left there or spread in the same way, but for the disk."""
    from accelerate import dispatch_model

    model = model.get_base_model() if is_from_peft(model) else model
    places = {name: "cpu" if place == "disk" else place for name, place in model.hf_device_map.items()}
    with HOST, OwnGenerator(seed):
        fresh = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
    return fresh if on_host else dispatch_model(fresh, places, skip_keys=model._skip_keys_device_placement)
