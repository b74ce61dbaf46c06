"""Models of real widths with random weights, and a tokenizer for them: no network and no files."""

from functools import cache
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from lingprobe.data.conllu import SAMPLE_CORPUS, read_conllu

CAUSAL = ("gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text")
ENCODERS = ("bert", "roberta", "distilbert")
VOCABULARY, _HEAD_WIDTH = 50_257, 64


def random_model(family: str, layers: int, width: int, device: torch.device, vocabulary: int = VOCABULARY) -> Any:
    heads = width // _HEAD_WIDTH
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, "vocab_size": vocabulary}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 4 * width
    if family in CAUSAL[2:]:
        sizes |= {"num_key_value_heads": heads // 2, "head_dim": _HEAD_WIDTH}
    config = AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, pad_token_id=1, **sizes)
    torch.manual_seed(0)
    with device:
        model = (AutoModel if family in ENCODERS else AutoModelForCausalLM).from_config(config)
    return model.eval().requires_grad_(False)


@cache
def word_tokenizer(vocabulary: int = VOCABULARY) -> Any:
    """A token for each word of the built-in sample, and made-up ones to fill the vocabulary."""
    splitter = pre_tokenizers.Whitespace()
    words = (word for sentence in read_conllu(SAMPLE_CORPUS) for word, _ in splitter.pre_tokenize_str(sentence.text))
    tokens = [*dict.fromkeys(["<|endoftext|>", "<unknown>", *words]), *(f"w{n}" for n in range(VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens[:vocabulary])}, tokens[1]))
    tokenizer.pre_tokenizer = splitter
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[0], unk_token=tokens[1])


def made_up_bag() -> list[str]:
    return [f"w{n}" for n in range(150)]
