"""Models of any family, with adapters, quantised or spread, steer as their own forward pass and autograd say."""

import sys
from types import SimpleNamespace

import pytest
import torch
from tiny_models import CAUSAL, tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, bag_ids, token_ids
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from bench.peers.published_pplm import Head, published_sample
from bench.sweep import steering as sweep
from bench.sweep import tiny
from lingprobe import InputError, Steerer, perturb_past, train_head
from lingprobe.decoding import linear
from lingprobe.decoding import model as causal
from lingprobe.models.loading import load_pretrained
from lingprobe.steering.settings import Settings

PUBLISHED = GREEDY | {"stepsize": 0.05, "gamma": 1.0, "length": 4}
CONTEXT = [0, *token_ids(PROMPT)]


@pytest.fixture
def general(monkeypatch):
    """Makes a Steerer with the general decoder, where it would have had the fused one."""

    def make(model, **options):
        with monkeypatch.context() as patch:
            patch.setattr(causal, "fused_fit", lambda own: None)
            return Steerer(model, tiny_tokenizer(), **options)

    return make


def assert_same(samples, expected, atol=5e-4):
    assert [sample.token_ids for sample in samples] == [sample.token_ids for sample in expected]
    for sample, other in zip(samples, expected, strict=True):
        assert_close(torch.tensor(sample.loss), torch.tensor(other.loss), rtol=0, atol=atol)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("granite", "fused"),  # scales its logits
        ("mixtral", "fused"),  # experts
        ("qwen3_5", "general"),  # linear attention, in a multimodal wrapper
        ("jamba", "general"),  # overwrites a state that the gradient needs
        ("deepseek_v3", "general"),  # latent attention
        pytest.param("gemma3n_text", "general", marks=pytest.mark.exhaustive),  # shared keys, which logits do not show
        pytest.param("gpt_oss", "general", marks=pytest.mark.exhaustive),  # sinks and sliding windows
        pytest.param("zamba", "general", marks=pytest.mark.exhaustive),  # overwrites its state head by head
    ],
)
def test_a_family_gives_its_own_text_loss_and_gradient(family, kind):
    assert sweep.check(tiny.tiny_model(family), tiny.tiny_tokenizer()) == kind


@pytest.mark.parametrize(
    "options",
    [
        PUBLISHED | {"window_length": 3, "decay": True, "horizon_length": 2, "num_iterations": 2},
        PUBLISHED | {"window_length": 3, "window": "recent", "steer_heads": [(2, 3)], "num_iterations": 2},
        {"length": 4},
    ],
    ids=["oldest", "recent", "strength"],
)
def test_both_decoders_steer_alike(general, options):
    model, arguments = (
        tiny_model("qwen3" if "stepsize" not in options else "gemma2"),
        ([PROMPT, "", "A dog"], [WORDS], HEAD, 1),
    )
    fused, other = Steerer(model, tiny_tokenizer()), general(model)
    assert_same(other.generate(*arguments, **options), fused.generate(*arguments, **options), atol=2e-3)
    assert (fused.decoder, other.decoder) == ("fused", "general")


def test_both_decoders_read_whole_texts_alike(general):
    model, texts = tiny_model("gemma2"), [CONTEXT * 2, CONTEXT[:3]]
    fused, other = Steerer(model, tiny_tokenizer())._decoder, general(model)._decoder
    assert_close(other.mean_states(texts), fused.mean_states(texts), rtol=0, atol=1e-4)
    assert_close(other.log_probabilities(texts, 1), fused.log_probabilities(texts, 1), rtol=0, atol=1e-4)
    assert_close(other.likeliest_next(texts, 3), fused.likeliest_next(texts, 3), rtol=0, atol=1e-4)


def test_a_hook_on_the_last_position_meets_the_prompts_last_token(general):
    def push(module, arguments, output):
        output[:, -1] += torch.linspace(-2, 2, 24)

    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(push)
    tokens, options = torch.tensor([CONTEXT]), {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    expected = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, -5:].tolist()
    assert general(model).generate(PROMPT, length=5, **GREEDY)[0].token_ids == expected


def test_a_setting_that_acts_only_on_longer_texts_brings_in_the_general_decoder():
    model = tiny.tiny_model("llama4_text", attention_chunk_size=14)
    steerer = Steerer(model, tiny.tiny_tokenizer())
    steerer.generate("", length=3)
    assert steerer.decoder == "fused"
    assert sweep.check(model, tiny.tiny_tokenizer()) == "general"


def test_a_hybrid_takes_a_head_and_perturb_past(tmp_path):
    model, tokenizer = tiny.tiny_model("lfm2"), tiny.tiny_tokenizer()
    (data := tmp_path / "labelled.tsv").write_text("".join(f"a\tthe of {n}\nb\tand to {n}\n" for n in range(10)))
    steerer, head = Steerer(model, tokenizer), train_head((model, tokenizer), data)
    (sample,) = steerer.generate("the", None, head, "a", stepsize=1e-3, gamma=1, kl_scale=0, length=1)
    assert sample.loss[0][-1] < sample.loss[0][0]
    with pytest.raises(InputError, match="layer 1 caches no keys and values of its own; those that do are 2, 4"):
        steerer.generate("the", [["of"]], steer_heads=[(1, 1)])
    past, bag = sweep._run(model, [50, 51, 52])[1], torch.eye(tiny.VOCABULARY)[sweep._BAG]
    options = {"one_hot_bows_vectors": [bag], "loss_type": 1, "kl_scale": 0, "gamma": 1}
    losses = perturb_past(past, model, torch.tensor([[53]]), num_iterations=2, **options)[3]
    new = perturb_past(past, model, torch.tensor([[53]]), num_iterations=1, **options)[0]
    expected = [sweep._loss(sweep._run(model, [53], 3, own)[0][-1]).item() for own in (past, new)]
    assert [loss.item() for loss in losses] == pytest.approx(expected, abs=1e-4)
    assert expected[1] < expected[0]


def test_a_model_with_no_keys_and_values_gets_one_sentence():
    with pytest.raises(InputError, match="cache of keys and values, but this mamba returns none"):
        Steerer(tiny.tiny_model("mamba"), tiny.tiny_tokenizer())


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_on_scaled_embeddings_steers_as_its_merged_weights_do(general):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("gemma", tie_word_embeddings=False), config)
    arguments, steerers = (PROMPT, None, HEAD, 1), (Steerer(model, tiny_tokenizer()), general(model))
    found = [own.generate(*arguments, **PUBLISHED)[0] for own in steerers]
    assert_same(found, Steerer(model.merge_and_unload(), tiny_tokenizer()).generate(*arguments, **PUBLISHED) * 2)


def test_an_adapter_steers_as_its_merged_weights_do(general):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    model, arguments = peft.get_peft_model(tiny_model("llama"), config), (PROMPT, [WORDS], HEAD, 1)
    found = [own.generate(*arguments, **PUBLISHED) for own in (Steerer(model, tiny_tokenizer()), general(model))]
    merged = Steerer(model.merge_and_unload(), tiny_tokenizer()).generate(*arguments, **PUBLISHED)
    assert_same([*found[0], *found[1]], merged * 2)
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(InputError, match="acts on the prompt"):
        Steerer(peft.get_peft_model(tiny_model("llama"), prompted), tiny_tokenizer())


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_model_steers_as_autograd_does(bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model("llama", hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    options = PUBLISHED | {"num_iterations": 2}  # with enough tokens for a replay
    (sample,) = Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], **options)
    _, losses = published_sample(model.requires_grad_(False), CONTEXT, [bag_ids(WORDS)], None, Settings(**options))
    assert sample.loss[0] == pytest.approx(losses[0], abs=0.1 if bits == 8 else 1e-3)  # 8 bits round by the batch
    assert sample.loss[0][0] - sample.loss[0][-1] == pytest.approx(losses[0][0] - losses[0][-1], rel=0.2)


def test_a_model_that_is_partly_on_disk_steers_as_autograd_does(tmp_path):
    (whole := tiny_model("llama").requires_grad_(False)).save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    (sample,) = Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], HEAD, 1, **PUBLISHED)
    head = Head(HEAD.weight, HEAD.bias, 1)
    tokens, losses = published_sample(whole, CONTEXT, [bag_ids(WORDS)], head, Settings(**PUBLISHED))
    assert sample.token_ids == tokens
    assert_close(torch.tensor(sample.loss), torch.tensor(losses), rtol=0, atol=2e-4)


@pytest.mark.parametrize("free", [0, 100_000])
def test_weights_are_copied_only_into_half_of_the_free_memory(free, monkeypatch):
    model = tiny_model("llama")
    expected, copied = Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], **PUBLISHED), []
    monkeypatch.setattr(linear, "free_bytes", lambda device: free)
    monkeypatch.setattr(
        "lingprobe_kernels.blocks.numba_impl.allocate",
        lambda shape, dtype, device: copied.append(torch.empty(shape, dtype=dtype)) or copied[-1],
    )
    assert_same(Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], **PUBLISHED), expected)
    assert free // 4 <= sum(own.nbytes for own in copied) <= free  # small maps are padded to whole panels


@pytest.mark.exhaustive
def test_a_lora_on_smollm2_steers_from_its_folder_as_its_merged_weights_do(tmp_path):
    peft, name = pytest.importorskip("peft"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        base, tokenizer = load_pretrained(name, torch.float32, with_head=True)
    except InputError as error:
        pytest.skip(str(error))
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    for weight in (own for path, own in model.named_parameters() if "lora_B" in path):
        weight.data.normal_(0, 0.03)
    model.save_pretrained(tmp_path)

    def samples(*source):
        steerer, rules = Steerer(*source, device="cpu"), (PUBLISHED, GREEDY | {"length": 4})
        return [steerer.generate(PROMPT, [["moon", "orbit", "rocket"]], **rule)[0] for rule in rules]

    with model.disable_adapter():
        without = samples(model, tokenizer)
    found = samples(tmp_path)
    assert_same(found, samples(model.merge_and_unload(), tokenizer), atol=5e-3)
    assert found[0].loss[0][0] != pytest.approx(without[0].loss[0][0], abs=0.05)


def test_an_installed_kernel_that_passes_no_gradient_is_not_used(monkeypatch):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback as with_fallback
    from transformers.models.lfm2 import modeling_lfm2

    def steered():
        return Steerer(tiny.tiny_model("lfm2", vocab_size=600), tiny_tokenizer()).generate(PROMPT, [WORDS], **PUBLISHED)

    def in_torch(hidden_states, conv_state, weight, bias=None, activation=None):
        return usual(hidden_states, conv_state, weight, bias, activation=activation)

    expected, usual = steered(), modeling_lfm2.causal_conv1d_update
    monkeypatch.setitem(sys.modules, "a_kernel", SimpleNamespace(causal_conv1d_update=torch.no_grad()(in_torch)))
    with_kernel = with_fallback("causal_conv1d_update", "a_kernel")(in_torch)
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_update", with_kernel)
    assert_same(steered(), expected)


def test_the_usual_families_are_fused():
    assert {Steerer(tiny_model(family), tiny_tokenizer()).decoder for family in CAUSAL} == {"fused"}
