import copy
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import CAUSAL, ENCODERS, sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel

from lingprobe import InputError
from lingprobe.data.sentence import Sentence, Word
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import encode
from lingprobe.models.working_copy import FastGelu

FAMILIES = pytest.mark.parametrize("family", [*CAUSAL, *ENCODERS])
# Written out by hand, as a check on the general rule: (blocks, output projection).
PATHS = {
    "gpt2": ("h", "attn.c_proj"),
    "gpt_neox": ("layers", "attention.dense"),
    "bert": ("encoder.layer", "attention.output.dense"),
    "roberta": ("encoder.layer", "attention.output.dense"),
    "distilbert": ("transformer.layer", "attention.out_lin"),
}


def sentence_of(text):
    return Sentence(text, [Word(match[0], *match.span()) for match in re.finditer("[^ ]+", text)])


def run(model, tokenizer, sentences, pool="last", layers=(0, 1, 2), dtype=None, **options):
    opened = open_model((model, tokenizer), dtype=dtype)
    text = encode(sentences, tokenizer, opened.spec, pool)
    return capture(opened.network, opened.spec, text, layers, **options), text


@FAMILIES
def test_layers_and_heads_are_the_unmodified_models_own(family):
    model = tiny_model(family)
    activations, text = run(model, tiny_tokenizer(family), [sentence_of("The harbour wasn't quiet.")], "every")
    blocks, projection = PATHS.get(family, ("layers", "self_attn.o_proj"))
    blocks, seen = model.base_model.get_submodule(blocks), {}
    for block in blocks:
        # BERT's attention module goes on to add and normalise; every other ends with its projection.
        attention = block.get_submodule(projection if "output" in projection else projection.split(".")[0])
        for name, module in (("attention", attention), ("block", block)):
            module.register_forward_hook(lambda _, inputs, out, key=(name, block): seen.update({key: out}))
    (window,) = text.windows
    positions = [span[0] for span in window.spans]
    with torch.no_grad():
        states = model(torch.tensor([window.token_ids]), output_hidden_states=True).hidden_states
        seen = {key: (out[0] if isinstance(out, tuple) else out)[0, positions] for key, out in seen.items()}
        assert_close(activations.layers[:, 0], states[0][0, positions])
        for index, block in enumerate(blocks):
            assert_close(activations.layers[:, index + 1], seen["block", block])
            projected = block.get_submodule(projection)(activations.heads[:, index].flatten(1))
            assert_close(projected, seen["attention", block])
    assert activations.heads.shape[2] == model.config.num_attention_heads
    assert (len(window.token_ids) - 1 == positions[-1]) == (family in CAUSAL)


@FAMILIES
@pytest.mark.parametrize("pool", ["last", "mean"])
def test_batched_and_one_by_one_agree(family, pool):
    arguments = tiny_model(family), tiny_tokenizer(family, padding_side="left"), sample_sentences()[:12], pool
    (batched, _), (alone, _) = run(*arguments), run(*arguments, batch_tokens=1)
    assert_close((batched.layers, batched.heads), (alone.layers, alone.heads), rtol=1e-4, atol=1e-4)


def test_mean_pooling_averages_a_words_tokens():
    arguments = tiny_model("gpt2"), tiny_tokenizer(), [sentence_of("zyxwv a")]
    (words, _), (tokens, _) = run(*arguments, "mean"), run(*arguments, "every")
    assert len(tokens.layers) > 4
    assert_close(words.heads[0], tokens.heads[:-1].mean(0))


def test_chosen_layers_match_the_full_run():
    arguments = tiny_model("llama"), tiny_tokenizer(), sample_sentences()[:3]
    (full, _), (some, _), (first, _) = run(*arguments), run(*arguments, layers=[0, 1]), run(*arguments, layers=[0])
    assert_close((some.layers, some.heads, first.layers), (full.layers[:, :2], full.heads[:, :1], full.layers[:, :1]))


@pytest.mark.parametrize("family", ["gpt2", "bert", "roberta"])
def test_text_longer_than_the_context(family):
    sentence = sentence_of(" ".join(f"word{number}" for number in range(500)))
    tokenizer = tiny_tokenizer(family)
    activations, text = run(tiny_model(family), tokenizer, [sentence])
    assert sorted(row for window in text.windows for row in window.rows) == list(range(500))
    assert activations.layers.isfinite().all()
    for window in text.windows:
        for row, span in zip(window.rows, window.spans, strict=True):
            assert tokenizer.decode(window.token_ids[span[0]])[-1] == sentence.words[row].form[-1]
            assert span[0] > 25 or row < 25


def test_special_tokens_in_a_sentence_are_text():
    for family, literal in (("gpt2", "<|endoftext|>"), ("bert", "[SEP]")):
        tokenizer = tiny_tokenizer(family)
        _, text = run(tiny_model(family), tokenizer, [sentence_of(f"a {literal} b")])
        assert text.windows[0].token_ids.count(tokenizer.convert_tokens_to_ids(literal)) == 1


def test_words_without_tokens_are_counted():
    _, text = run(tiny_model("bert"), tiny_tokenizer("bert"), [sentence_of("a \u200b b"), sentence_of("\ufffd")])
    assert ([source.word.form for source in text.sources], text.words_without_tokens) == (["a", "b"], 2)


def test_the_callers_model_comes_back_unchanged():
    model = tiny_model("gpt2").bfloat16().train()
    before = copy.deepcopy(model)
    first, second = (run(model, tiny_tokenizer(), sample_sentences()[:3])[0].layers for _ in range(2))
    assert torch.equal(first, second)  # no dropout
    assert first.dtype == torch.float32
    assert repr(model) == repr(before)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_bf16_follows_fp32():
    arguments = tiny_model("llama"), tiny_tokenizer(), sample_sentences()[:3], "mean"
    half, full = run(*arguments, dtype="bf16")[0].layers, run(*arguments)[0].layers
    assert half.dtype == torch.bfloat16
    assert (half - full).norm() < 0.03 * full.norm()


def test_a_model_that_reads_no_text_is_refused():
    model = AutoModel.from_config(
        AutoConfig.for_model("vit", hidden_size=8, num_attention_heads=2, intermediate_size=8)
    )
    with pytest.raises(InputError, match="unsupported architecture ViTModel: what it reads is not a text's tokens"):
        open_model((model, tiny_tokenizer()))


def other_family(family, **options):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
    torch.manual_seed(0)
    return AutoModel.from_config(AutoConfig.for_model(family, vocab_size=600, **sizes | options)).eval()


def add_the_batchs_mean(module, inputs, output):
    return output + output.mean(0)


def add_the_next_token(module, inputs, output):
    return output + output.roll(-1, 1)


@pytest.mark.parametrize(
    ("family", "options", "hook", "causal", "batching"),
    [
        ("xlm", {"pad_index": 1}, None, False, "padded"),
        ("xlm", {"pad_index": 1, "causal": True}, None, True, "padded"),
        ("convbert", {"embedding_size": 24}, None, False, "unpadded"),
        ("nystromformer", {}, None, False, "unpadded"),
        ("markuplm", {}, None, False, "padded"),
        ("deberta-v2", {"conv_kernel_size": 3, "num_hidden_layers": 3}, None, False, "padded"),
        ("llama", {"is_causal": False}, None, False, "padded"),
        ("llama", {}, add_the_next_token, False, "unpadded"),
        ("llama", {}, add_the_batchs_mean, True, "single"),
    ],
)
def test_each_text_gets_the_states_that_the_model_gives_it_alone(family, options, hook, causal, batching):
    model, tokenizer = other_family(family, **options), tiny_tokenizer("bert")
    if hook:
        model.layers[0].mlp.register_forward_hook(hook)
    spec, layer = open_model((model, tokenizer)).spec, model.config.num_hidden_layers - 1
    assert (spec.causal, spec.batching) == (causal, batching)
    found, text = run(model, tokenizer, sample_sentences()[:8], layers=[0, layer])
    for token_ids, rows, spans in text.windows:
        with torch.no_grad():
            states = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        expected = torch.stack([states[0][0], states[layer][0]], 1)[[span[0] for span in spans]]
        assert_close(found.layers[rows], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_rounding_is_not_taken_for_a_dependence(family):
    spec = open_model((tiny_model(family), tiny_tokenizer(family)), dtype="bf16").spec
    assert (spec.causal, spec.batching) == (family in CAUSAL, "padded")


def test_a_change_deep_down_counts_only_if_the_padding_causes_it():
    def sway(module, inputs, output):
        """As rounding does, it depends on the batch's shape and not on its tokens."""
        return output * (1 + 1e-3 * output.shape[1])

    for hook, batching in (sway, "padded"), (add_the_next_token, "unpadded"):
        model = other_family("llama", num_hidden_layers=3, initializer_range=0.3)
        model.layers[2].mlp.register_forward_hook(hook)
        assert open_model((model, tiny_tokenizer())).spec.batching == batching


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if "h.1.attn" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="lacks 4 of its weights"):
        open_model(tmp_path)


def test_a_tokenizer_of_another_model_is_refused():
    with pytest.raises(InputError, match="only 50 embeddings"):
        run(tiny_model("gpt2", vocab_size=50), tiny_tokenizer(), sample_sentences()[:1])


def test_activations_that_cannot_fit_are_refused_at_once(monkeypatch):
    monkeypatch.setattr("lingprobe.models.capture.free_bytes", lambda device: 100)
    with pytest.raises(InputError, match="fewer layers"):
        run(tiny_model("gpt2"), tiny_tokenizer(), sample_sentences()[:1])


@pytest.mark.parametrize("family", CAUSAL)
def test_texts_that_start_alike_share_their_work(family):
    texts = [sentence_of(text) for text in ("The dog ran home .", "The dog sat .", "A dog sat .", "The dog sat .")]
    opened = open_model((tiny_model(family), tiny_tokenizer()))
    text, rows = encode(texts * 3, opened.tokenizer, opened.spec, "every"), []
    plain = capture(opened.network, replace(opened.spec, tokenwise=[]), text, [1, 2])
    inner = next(opened.spec.blocks[0].mlp.children())
    inner.register_forward_hook(lambda module, inputs, output: rows.append(output.shape[:-1].numel()))
    shared = capture(opened.network, opened.spec, text, [1, 2])
    assert_close((shared.layers, shared.heads), (plain.layers, plain.heads), rtol=1e-4, atol=1e-4)
    distinct = len({tuple(ids[: end + 1]) for ids, _, _ in text.windows for end in range(len(ids))})
    assert rows == [-(-distinct // 32) * 32]  # rounded up, so that the products have few shapes
    assert rows[0] < len(text.sources) / 2


def test_a_users_hook_on_a_linear_map_still_runs_and_sees_whole_batches():
    model, shapes = tiny_model("llama"), []
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, inputs, out: shapes.append(out.shape))
    _, text = run(model, tiny_tokenizer(), sample_sentences()[:3])
    assert shapes[-1] == (3, max(len(window.token_ids) for window in text.windows), 24)


def test_the_quicker_gelu_is_gelu():
    x = torch.linspace(-30, 30, 2**19)
    assert_close(FastGelu()(x), torch.nn.functional.gelu(x.double(), approximate="tanh").float(), rtol=1e-6, atol=1e-7)


def test_a_llama_that_looks_both_ways_shares_nothing():
    model = tiny_model("llama")
    for block in model.model.layers:
        block.self_attn.is_causal = False
    assert open_model((tiny_model("llama"), tiny_tokenizer())).spec.tokenwise
    assert not open_model((model, tiny_tokenizer())).spec.tokenwise
