"""Small random models of every family, and tokenizers for them, made with no network."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedTokenizerFast

from lingprobe.data.conllu import SAMPLE_CORPUS, read_conllu

VOCABULARY = 600
_USUAL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
_GROUPED = _USUAL | {"num_attention_heads": 4, "num_key_value_heads": 2}
_UNEVEN = _GROUPED | {"head_dim": 10}  # head width is not width / heads
CAUSAL = {
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 3},
    "gpt_neox": _USUAL,
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _UNEVEN,
    "mistral": _UNEVEN | {"sliding_window": 6},
    "gemma": _UNEVEN,
    "gemma2": _UNEVEN | {"sliding_window": 6},
    "gemma3_text": _UNEVEN | {"sliding_window": 6},
}
ENCODERS = {
    "bert": _USUAL,
    "roberta": _USUAL,
    "distilbert": {"dim": 24, "n_layers": 2, "n_heads": 3, "hidden_dim": 40},
}


def tiny_model(family, **overrides):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}
    options = (CAUSAL | ENCODERS)[family] | tokens | {"max_position_embeddings": 128, "initializer_range": 0.2}
    torch.manual_seed(0)
    maker = AutoModelForCausalLM if family in CAUSAL else AutoModelForMaskedLM
    return maker.from_config(AutoConfig.for_model(family, **options | overrides)).eval()


def tiny_tokenizer(family="gpt2", **options):
    if family in CAUSAL:
        specials = {"eos_token": "<|endoftext|>"}
        return PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(_byte_level()), **specials | options)
    specials = {"unk_token": "[UNK]", "pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(_word_piece()), **specials | options)


def piece_tokenizer(pieces, start="<s>", byte_fallback=False, **options):
    """A unigram model with just these pieces, which may span words. `start` is what it puts before a text."""
    tokens = ["<unk>", "<s>", "</s>", *pieces, *(f"<0x{byte:02X}>" for byte in range(256 * byte_fallback))]
    backend = Tokenizer(models.Unigram([(token, -1.0) for token in tokens], 0, byte_fallback))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    if start:
        backend.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, 1)])
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **specials | options)


@cache
def sample_sentences():
    return read_conllu(SAMPLE_CORPUS)


@cache
def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((sentence.text for sentence in sample_sentences()), trainer)
    return tokenizer


@cache
def _word_piece():
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    specials = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
    trainer = trainers.WordPieceTrainer(vocab_size=VOCABULARY, special_tokens=specials, show_progress=False)
    tokenizer.train_from_iterator((sentence.text for sentence in sample_sentences()), trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer
