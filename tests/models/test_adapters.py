"""PEFT adapters and bitsandbytes' quantised weights."""

import copy
import json

import pytest
import torch
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, BitsAndBytesConfig

from lingprobe import InputError, probe
from lingprobe.models.capture import capture
from lingprobe.models.identity import model_digest
from lingprobe.models.loading import load_pretrained, open_model
from lingprobe.models.tokenization import encode
from lingprobe.models.working_copy import is_customised

peft = pytest.importorskip("peft")


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options)


def read(source, **options):
    opened = open_model(source, "cpu", **options)
    text = encode(sample_sentences()[:3], opened.tokenizer, opened.spec, "every")
    found = capture(opened.network, opened.spec, text, range(len(opened.spec.blocks) + 1))
    return found.layers, found.heads


def assert_same(found, expected):
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def assert_reads_its_own_states(model, source=None):
    opened = open_model(source or (model, tiny_tokenizer()))
    text = encode(sample_sentences()[:3], opened.tokenizer, opened.spec, "every")
    found = capture(opened.network, opened.spec, text, [1], batch_tokens=1).layers[:, 0]
    assert opened.spec.causal
    for token_ids, rows, spans in text.windows:
        tokens = torch.tensor([token_ids], device=model.device)
        output = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), output_hidden_states=True)
        own = output.hidden_states[1][0, -len(token_ids) :][[span[0] for span in spans]]
        assert (found[rows].to(own) - own).norm() < 0.02 * own.norm()  # some CPUs run 4 bits in bf16


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model("llama", hidden_size=64, intermediate_size=64).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def adapted(base, config=None):
    torch.manual_seed(1)
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config or lora(task_type="CAUSAL_LM")).eval()


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_a_lora_reads_as_its_merged_weights_do(base, tmp_path, task):
    model, tokenizer = adapted(base, lora(task_type=task)), tiny_tokenizer()
    model.save_pretrained(tmp_path)
    expected, before = read((copy.deepcopy(model).merge_and_unload(), tokenizer)), copy.deepcopy(model)
    assert (expected[0] - read(base)[0]).norm() > 0.1 * expected[0].norm()
    assert_same(read(tmp_path), expected)
    assert_same(read((model, tokenizer)), expected)
    assert repr(model) == repr(before)
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    model.merge_adapter()
    assert_same(read((model, tokenizer)), expected)


def test_a_merged_adapter_that_is_switched_off_stays_merged_in_the_callers_model(base):
    model = adapted(base)
    model.merge_adapter()
    before = copy.deepcopy(model.state_dict())
    with model.disable_adapter():
        assert_same(read((model, tiny_tokenizer())), read(base))
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_digest_sees_which_adapter_is_active_and_how(base):
    model = adapted(base)
    model.add_adapter("other", lora())

    def digest():
        return model_digest(open_model((model, tiny_tokenizer())).network)

    digests = [digest()]
    with model.disable_adapter():
        digests.append(digest())
    assert digest() == digests[0]
    model.set_adapter("other")
    digests.append(digest())
    model.base_model.model.model.layers[1].mlp.up_proj.set_scale("other", 1.001)
    assert len({*digests, digest()}) == 4


def test_probes_of_an_adapter_load_it_again(base, tmp_path, treebank):
    adapted(base).save_pretrained(tmp_path)
    report = probe(tmp_path, treebank[1], tasks="depth", resamples=0, ablate="1,1", controls="random-weights")
    assert "lm-loss" in set(report.table["task"])
    assert len(report.probes.apply(data=treebank[1], layer=2))
    with pytest.raises(InputError, match="is not the model that these probes were fitted on"):
        report.probes.apply(data=treebank[1], layer=2, model=base)


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_a_learned_prompt_is_read_past(base, tmp_path, kind):
    model = adapted(base, getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=5))
    model.save_pretrained(tmp_path)
    assert_reads_its_own_states(model, tmp_path)


def test_an_adapter_with_added_tokens_or_a_classifier(base, tmp_path):
    grown = AutoModelForCausalLM.from_pretrained(base)
    grown.resize_token_embeddings(610, mean_resizing=False)
    classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    recipes = {}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5, 605]}
    cases = [(copy.deepcopy(grown), "CAUSAL_LM", recipe) for recipe in recipes]
    for model, task, recipe in [*cases, (classifier, "SEQ_CLS", {})]:
        model = peft.get_peft_model(model, lora(task_type=task, **recipe)).eval()
        for weight in (own for name, own in model.named_parameters() if "modules_to_save" in name):
            weight.data.normal_()
        model.save_pretrained(tmp_path, save_embedding_layers=task == "CAUSAL_LM")
        assert_same(read(tmp_path), read((model, tiny_tokenizer())))


def test_an_adapter_with_added_tokens_on_tied_embeddings(tmp_path):
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    tiny_tokenizer().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(610, mean_resizing=False)
    model = peft.get_peft_model(model, lora(task_type="CAUSAL_LM", trainable_token_indices=[5, 605])).eval()
    model.get_input_embeddings().token_adapter.trainable_tokens_delta["default"].data.normal_()
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    loaded, tokens = load_pretrained(str(tmp_path / "adapter"), None, with_head=True)[0], torch.tensor([[5, 605, 7]])
    assert_same(loaded(tokens).logits, model(tokens).logits)


def test_the_hook_that_training_leaves_is_not_taken_for_the_users_code(base):
    model = adapted(base)
    model.enable_input_require_grads()
    assert not is_customised(model)
    assert_same(read((model, tiny_tokenizer())), read((adapted(base), tiny_tokenizer())))
    assert model.get_input_embeddings()._forward_hooks


def test_an_adapter_without_its_weights_is_refused(base, tmp_path):
    adapted(base).save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match="lacks its weights"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/folder"}, "which the adapter .* names as its base: there is no such"),
        ({"task_type": "FEATURE_EXTRACTION"}, "does not fit its base model"),  # peft alone would only warn
        ({"r": 2}, "does not fit its base model"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(base, tmp_path, changes, message):
    adapted(base).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        open_model(tmp_path)


@pytest.mark.parametrize(
    "options", [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}], ids=["8", "4"]
)
def test_quantised_weights(base, tmp_path, options):
    pytest.importorskip("bitsandbytes")
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=BitsAndBytesConfig(**options))
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    weight, digest = model.model.layers[0].mlp.up_proj.weight, model_digest(model)
    opened = open_model((model, tiny_tokenizer()))
    assert opened.spec.blocks[0].mlp.up_proj.weight.data_ptr() == weight.data_ptr()
    assert (opened.spec.batching, model_digest(model)) == ("padded", digest)
    scales = weight.SCB if "load_in_8bit" in options else weight.quant_state.state2.absmax
    scales *= 2
    assert model_digest(model) != digest
    scales /= 2
    assert_reads_its_own_states(model, tmp_path)
    assert_reads_its_own_states(model)  # now that it has run, and its weights have moved
    assert_reads_its_own_states(peft.get_peft_model(model, lora(task_type="CAUSAL_LM")).eval())


@pytest.mark.exhaustive
def test_a_lora_on_a_real_model_scores_as_its_merged_weights_do(hub, treebank, tmp_path):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = load_pretrained(name, torch.float32, with_head=True)[0]
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora(task_type="CAUSAL_LM", lora_alpha=0.5))
    model.save_pretrained(tmp_path)
    merged = model.merge_and_unload(), AutoTokenizer.from_pretrained(name)
    (layers, heads), (own_layers, own_heads), (plain, _) = read(tmp_path), read(merged), read(name)
    assert (layers - own_layers).norm() < 1e-4 * own_layers.norm() < 0.01 * (plain - own_layers).norm()
    assert (heads - own_heads).norm() < 1e-4 * own_heads.norm()
    options = {"tasks": "depth", "layers": [15, 30], "resamples": 0, "l2": 0.1, "dtype": "fp32"}
    found, expected = (probe(source, treebank[1], **options).table["value"] for source in (tmp_path, merged))
    assert found.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-3, nan_ok=True)
