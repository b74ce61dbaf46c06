"""PEFT adapters: putting a saved one on its base model, and telling one state of a model's adapters from another."""

import json
import re
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lingprobe.utils.errors import InputError

# An adapter's weights are named after the modules of the class that it was trained on.
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_OWN_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"
_IGNORED_SETTINGS = "base_model_name_or_path", "auto_mapping", "peft_version", "revision", "inference_mode"


@dataclass(frozen=True)
class Adapter:
    """A saved one, in a folder or on the hub."""

    name: str
    settings: dict[str, Any]  # its adapter_config.json
    shapes: dict[str, tuple[int, ...]]  # of its weights

    @classmethod
    def find(cls, name: str) -> "Adapter | None":
        """None for a whole model. transformers loads one that has an adapter beside its own weights."""
        from transformers.utils import find_adapter_config_file

        if (path := find_adapter_config_file(name)) is None:
            return None
        if not find_spec("peft"):
            raise InputError(f"{name!r} holds a PEFT adapter, which needs the peft package: pip install peft")
        if Path(name, "config.json").is_file() and any(any(Path(name).glob(own)) for own in _OWN_WEIGHTS):
            return None
        from peft import load_peft_weights

        settings = json.loads(Path(path).read_text(encoding="utf-8"))
        if not settings.get("base_model_name_or_path"):
            raise InputError(f"the adapter {name!r} names no base model: set base_model_name_or_path in {path}")
        if Path(name).is_dir() and not any(Path(name).glob("adapter_model.*")):
            raise InputError(f"the adapter {name!r} lacks its weights, adapter_model.safetensors")
        return cls(name, settings, {key: own.shape for key, own in load_peft_weights(name, "cpu").items()})

    @property
    def base(self) -> str:
        return self.settings["base_model_name_or_path"]

    def model_class(self, config: Any) -> Any:
        """That of the base model. A classifier's `config` is given the adapter's number of labels."""
        import transformers

        for key, shape in self.shapes.items():
            if re.search(r"\.(score|classifier|classifier\.out_proj)\.weight$", key):
                config.num_labels = shape[0]
        task, saved = self.settings.get("task_type"), (self.settings.get("auto_mapping") or {}).get("base_model_class")
        if isinstance(kind := getattr(transformers, str(saved), None), type) and issubclass(kind, nn.Module):
            return kind
        if task == "CAUSAL_LM" and any(".language_model." in key for key in self.shapes):
            return transformers.AutoModelForImageTextToText
        return getattr(transformers, _AUTO_CLASSES.get(str(task), "AutoModel"))

    def has_tokenizer(self) -> bool:
        from transformers.utils import cached_file

        quiet = {f"_raise_exceptions_for_{kind}": False for kind in ("missing_entries", "connection_errors")}
        return cached_file(self.name, "tokenizer_config.json", **quiet) is not None

    def put_on(self, model: Any) -> Any:
        """Unmerged, since merging rounds in 16 bits and changes both of two tied weights."""
        from peft import PeftModel

        embeddings = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is embeddings)
        table = re.compile(rf"\.{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight$")
        for key, shape in self.shapes.items():  # it may have been trained with added tokens
            if table.search(key) and shape[0] != len(embeddings.weight):
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        options = {"torch_device": "cpu", "key_mapping": self._first_names(model, path)}
        try:
            adapted = PeftModel.from_pretrained(model, self.name, strict_adapter_check="error", **options)
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"the adapter {self.name!r} does not fit its base model {self.base!r}: {cause}") from error
        for module in model.modules():  # stored probes load their model again by this name
            if "name_or_path" in vars(module):
                module.name_or_path = self.name
        return adapted

    def _first_names(self, model: Any, table: str) -> dict[str, str] | None:
        """With added tokens peft saves some weights under a second name too, which it would then find unexpected."""
        names = {r"\.modules_to_save\.(?=\w+$)": "."}
        if getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight:
            names[r"^.*(?=\.token_adapter\.trainable_tokens_delta$)"] = table
        if not any(re.search(name, key) for name in names for key in self.shapes):
            return None
        return getattr(model, "_checkpoint_conversion_mapping", {}) | names


def is_from_peft(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def embedding_scale(embeddings: nn.Module) -> Any:
    """What a family such as Gemma multiplies its table by. An adapter may be wrapped round that module."""
    return next((own.embed_scale for own in embeddings.modules() if hasattr(own, "embed_scale")), 1)


def embedding_table(embeddings: Any) -> Tensor:
    """[vocabulary, width], before any scale. The `weight` of an adapted module leaves the adapter out."""
    weight = embeddings.weight.detach()
    if not is_from_peft(embeddings):
        return weight
    with torch.no_grad(), torch.inference_mode(False):
        every_token = torch.arange(len(weight), device=weight.device)[None]
        return embeddings.forward(every_token)[0] / embedding_scale(embeddings)


def adapter_state(module: nn.Module) -> bytes:
    """What its weights do not show: which adapters are active, merged or switched off, and how they are scaled."""
    stated = {name: value for name, value in vars(module).items() if name != "training" and _is_plain(value)}
    for name, own in vars(module).get("peft_config", vars(module).get("_peft_config") or {}).items():
        stated[f"config {name}"] = {key: value for key, value in own.to_dict().items() if key not in _IGNORED_SETTINGS}
    kept = {name: value for name, value in stated.items() if value != {}}  # such as its tables of hooks
    return json.dumps(
        kept, sort_keys=True, default=lambda own: sorted(own) if isinstance(own, set) else str(own)
    ).encode()


def weights_to_unmerge(module: Any) -> list[Tensor]:
    """peft takes a merged adapter out of its base weights, in place, at the first pass after it is switched off."""
    is_due = is_from_peft(module) and vars(module).get("merged_adapters") and vars(module).get("_disable_adapters")
    return list(module.get_base_layer().parameters()) if is_due else []


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float)
