"""The model that runs is the user's: with its present weights, its hooks and its own code, or not at all."""

import gc
import weakref
from functools import wraps

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import CAUSAL, tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, bag_ids, token_ids, trained_looking
from torch.testing import assert_close
from transformers import AttentionInterface, DynamicCache, LlamaForCausalLM, LlamaModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

from bench.peers.published_pplm import Head, published_sample
from lingprobe import InputError, Steerer, perturb_past
from lingprobe.decoding.base import steerable_copy
from lingprobe.decoding.forward_pass import ForwardPass
from lingprobe.decoding.fused import fused_body
from lingprobe.models.spec import tokenwise_modules
from lingprobe.models.working_copy import is_customised, model_state, working_copy
from lingprobe.steering.settings import Settings
from lingprobe_kernels import operations

CONTEXT = [0, *token_ids(PROMPT)]
VECTOR = torch.linspace(-2, 2, 24)


def own_text(model, context=CONTEXT, length=6):
    tokens = torch.tensor([context])
    options = {"max_new_tokens": length, "do_sample": False, "eos_token_id": None}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(context) :].tolist()


def text(steerer, length=6, **options):
    return steerer.generate(PROMPT, length=length, **GREEDY, **options)[0].token_ids


def wrap(module, change=lambda output: output):
    inner = module.forward
    module.forward = wraps(inner)(lambda *args, **kwargs: change(inner(*args, **kwargs)))


def ban_in_place(module, arguments, output):
    output.logits[..., own_text(tiny_model("llama"), length=1)] = -torch.inf


def add_to_the_last(module, arguments, output):
    output[:, -1] += VECTOR


def silence_a_head(module, arguments):
    arguments[0][..., :6] = 0


class Capped(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, use_cache=None, **options):
        output = super().forward(input_ids, attention_mask, position_ids, use_cache=use_cache, **options)
        output.logits = -(output.logits / 2).tanh()
        return output


def keyed_by_module(model):
    vectors = {model.model.layers[0]: VECTOR}
    model.model.layers[0].register_forward_hook(lambda module, _, output: output + vectors.get(module, 0))


def through_accelerate(model):
    hooks = pytest.importorskip("accelerate.hooks")
    negating = type("Negating", (hooks.ModelHook,), {"post_forward": lambda self, module, output: -output})
    hooks.add_hook_to_module(model.model.layers[0].mlp, negating())


CHANGES = {
    "wrapped body": lambda model: wrap(model.model) or wrap(model) or wrap(model.lm_head, torch.neg),
    "wrapped block": lambda model: wrap(model.model.layers[0], lambda output: output + VECTOR),
    "hook on the model": lambda model: model.register_forward_hook(ban_in_place),
    "hook on the tokens": lambda model: model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"input_ids": kwargs["input_ids"] // 2}), with_kwargs=True
    ),
    "hook on the last position": lambda model: model.model.layers[0].mlp.register_forward_hook(add_to_the_last),
    "hook before a projection": lambda m: m.model.layers[0].self_attn.o_proj.register_forward_pre_hook(silence_a_head),
    "hook that reads a weight": lambda model: model.model.layers[1].mlp.register_forward_hook(
        lambda module, _, output: output + 9 * module.down_proj.weight[:, 0]
    ),
    "hook that knows its module": keyed_by_module,
    "hook of accelerate's kind": through_accelerate,
    "subclass": lambda model: setattr(model, "__class__", Capped),
    "all weights": lambda model: [weight.data.add_(0.2 * torch.randn_like(weight)) for weight in model.parameters()],
    "one neuron": lambda model: model.model.layers[1].mlp.down_proj.weight.data[:, 17].mul_(-50),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1e-3),
    "a module": lambda model: setattr(model.model.layers[0], "mlp", torch.nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_steerer_follows_its_model(change):
    model = tiny_model("llama")
    steerer = Steerer(model, tiny_tokenizer())
    before = text(steerer)
    CHANGES[change](model)
    attributes = [(module, vars(module)) for module in model.modules()]
    found, beside_a_longer_one = text(steerer), steerer.generate([PROMPT, PROMPT * 2], length=6, **GREEDY)[0].token_ids
    assert before != found == beside_a_longer_one == own_text(model)
    assert text(steerer, 2, bag_of_words=[WORDS], stepsize=1e-6, gamma=0) == found[:2]
    assert all(vars(module) is own for module, own in attributes)
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("change", ["wrapped body", "wrapped block", "hook before a projection"])
def test_gradients_pass_through_a_users_code(change):
    model = tiny_model("llama", attn_implementation="eager").requires_grad_(False)
    options = GREEDY | {"stepsize": 0.05, "gamma": 1, "length": 3}
    CHANGES[change](model)
    (sample,) = Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], **options)
    tokens, losses = published_sample(model, CONTEXT, [bag_ids(WORDS)], None, Settings(**options))
    assert sample.token_ids == tokens
    assert_close(torch.tensor(sample.loss), torch.tensor(losses), rtol=0, atol=2e-4)


def test_a_hook_keeps_its_own_state_and_can_be_removed():
    class Push:
        size = 0.0

        def __call__(self, module, arguments, output):
            return output + self.size * VECTOR

    def sample(steerer):
        return steerer.generate(PROMPT, [[*WORDS, "high water"]], length=3)[0]

    model, push = tiny_model("gpt2"), Push()
    with model.transformer.h[0].register_forward_hook(push):
        steerer = Steerer(model, tiny_tokenizer())
        still, push.size = sample(steerer), 1.0
        assert still != sample(steerer) == sample(Steerer(model, tiny_tokenizer()))
    assert sample(steerer).loss[0] == pytest.approx(still.loss[0], abs=1e-4)


@pytest.mark.parametrize("change", ["wrapped block", "subclass", "one neuron"])
@torch.no_grad()
def test_perturb_past_follows_its_model(change):
    model, tokens, bag = tiny_model("llama"), torch.tensor([CONTEXT]), bag_ids(WORDS)
    options = {"one_hot_bows_vectors": [torch.eye(600)[bag]], "loss_type": 1, "kl_scale": 0, "num_iterations": 1}
    for _ in range(2):
        model.model(tokens[:, :-1], None, None, past := DynamicCache())
        expected = -model(tokens).logits[0, -1].softmax(0)[bag].sum().log().item()
        assert perturb_past(past, model, tokens[:, -1:], **options)[3][0].item() == pytest.approx(expected, abs=1e-4)
        CHANGES[change](model)


def test_perturb_past_does_not_keep_a_model_alive():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(add_to_the_last)
    model.model(torch.tensor([[0, 5]]), None, None, past := DynamicCache())
    perturb_past(past, model, torch.tensor([[7]]), kl_scale=0)
    watched = weakref.ref(model)
    del model, past
    gc.collect()
    assert watched() is None


@given(
    shape=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    seed=st.integers(0, 99),
)
def test_any_edit_of_a_weight_changes_the_state(shape, dtype, seed):
    torch.manual_seed(seed)
    module = torch.nn.Linear(*shape, dtype=dtype)
    weight, row, column = module.weight.data, seed % shape[1], seed % shape[0]
    edits = weight[row, column].zero_, weight[row].neg_, lambda: weight.copy_(weight.roll(1, seed % 2))
    for edit in edits:
        state = model_state(module)
        assert state == model_state(module.train(not module.training))
        edit()
        assert state != model_state(module)


class Windowed(LlamaModel):
    """With a mask that transformers builds, and so leaves out for an attention that it does not know."""

    def forward(self, *args, attention_mask=None, **options):
        if self.config._attn_implementation == "sdpa":
            attention_mask = local_mask(options["input_ids"].shape[1])
        return super().forward(*args, attention_mask=attention_mask, **options)


def local_mask(length):
    return torch.ones(length, length, dtype=torch.bool).tril().triu(-39)[None, None]


def local_attention(module, query, key, value, mask, **options):
    return sdpa_attention_forward(module, query, key, value, local_mask(query.shape[2]), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["subclass", "registered attention"])
def test_a_window_of_the_users_own_is_refused_where_it_would_show(way, dtype, monkeypatch):
    model = tiny_model("llama").to(dtype)
    if way == "subclass":
        model.model.__class__ = Windowed
    else:
        monkeypatch.setitem(AttentionInterface._global_mapping, "local", local_attention)
        model.config._attn_implementation = "local"
    steerer = Steerer(model, tiny_tokenizer(), dtype=dtype)
    assert len(text(steerer)) == 6
    with pytest.raises(InputError, match="misses the model's own logits"):
        text(steerer, length=41)


def hooked(hook):
    return lambda model: model.model.layers[0].register_forward_hook(lambda *parts: hook(parts[2]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.config, "is_causal", False), "bidirectional"),
        (lambda model: setattr(model.model.layers[0].self_attn, "is_causal", False), "own logits"),
        (hooked(lambda output: output - output.mean(1, keepdim=True) / 4), "mixes positions"),
        (hooked(lambda output: torch.cat([output[:1] + VECTOR, output[1:]])), "or samples"),
        (hooked(lambda output: output + output[:, 3:4, :].view(-1, 1, 24)), "fails on 8 trial tokens"),
        (lambda model: wrap(model.model.norm, torch.Tensor.detach), "cuts them off"),
        (lambda model: model.set_input_embeddings(torch.nn.Sequential(model.model.embed_tokens)), "no single table"),
        (
            lambda model: model.model.layers[1].register_forward_pre_hook(
                lambda _, args, kwargs: (args, kwargs | {"attention_mask": local_mask(args[0].shape[1])}),
                with_kwargs=True,
            ),
            "own logits",
        ),
    ],
)
def test_what_a_cache_cannot_give_is_refused(change, message):
    model = tiny_model("llama")
    change(model)
    with pytest.raises(InputError, match=message):
        Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], length=2)


def without_first_block(family):
    model = tiny_model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 3})
    del (model.base_model.h if family == "gpt2" else model.base_model.layers)[0]
    model.config.num_hidden_layers = 2
    return model


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_without_its_first_block_steers_as_one_made_so(family):
    pruned, made = without_first_block(family), tiny_model(family)
    made.load_state_dict(pruned.state_dict())
    options = {"steer_heads": [(1, 2)], "length": 3}
    found, expected = (Steerer(own, tiny_tokenizer()).generate(PROMPT, [WORDS], **options) for own in (pruned, made))
    assert found == expected


def test_the_cache_must_count_the_blocks_but_the_config_need_not():
    model = without_first_block("gpt2")
    model.base_model(torch.tensor([CONTEXT]), past := DynamicCache())
    with pytest.raises(InputError, match="the cache has 3 layers, but the model has 2"):
        perturb_past(past, model, torch.tensor([[7]]), kl_scale=0)
    model.config.num_hidden_layers = 1
    assert text(Steerer(model, tiny_tokenizer())) == text(Steerer(without_first_block("gpt2"), tiny_tokenizer()))


def test_a_head_of_several_modules_steers_as_autograd_does():
    model = tiny_model("llama", attn_implementation="eager")
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Tanh(), model.lm_head)
    options, head = GREEDY | {"stepsize": 0.05, "gamma": 1, "length": 3}, Head(HEAD.weight, HEAD.bias, 1)
    (sample,) = Steerer(model.requires_grad_(False), tiny_tokenizer()).generate(PROMPT, [WORDS], HEAD, 1, **options)
    tokens, losses = published_sample(model, CONTEXT, [bag_ids(WORDS)], head, Settings(**options))
    assert sample.token_ids == tokens
    assert_close(torch.tensor(sample.loss), torch.tensor(losses), rtol=0, atol=2e-4)
    model.lm_head.append(torch.nn.Linear(600, 610))
    with pytest.raises(InputError, match="the 600 embedded tokens, not 610"):
        Steerer(model, tiny_tokenizer()).generate(PROMPT, None, HEAD, 1, **options)


def test_settings_count_as_they_do_in_transformers():
    narrowed, stray = tiny_model("gemma3_text"), tiny_model("llama", final_logit_softcapping=0.01)
    narrowed.config.sliding_window = 2
    assert text(Steerer(narrowed, tiny_tokenizer())) == own_text(narrowed)
    (sample,) = Steerer(stray, tiny_tokenizer()).generate(PROMPT, [WORDS], stepsize=0, length=1)
    expected = -stray(torch.tensor([CONTEXT])).logits[0, -1].softmax(0)[bag_ids(WORDS)].sum().log()
    assert sample.loss[0][0] == pytest.approx(expected.item(), abs=1e-4)


def test_the_hooks_that_transformers_leaves_are_no_change():
    model = tiny_model("llama")
    state = model_state(model)
    model(torch.tensor([CONTEXT]), output_hidden_states=True)
    assert model.model.layers[0]._forward_hooks
    assert (is_customised(model), model_state(model)) == (False, state)
    assert len(working_copy(model, None, None)(torch.tensor([CONTEXT]), output_hidden_states=True).hidden_states) == 3


def test_a_wrapped_forward_leads_on_to_the_copy():
    body, seen = tiny_model("gpt2").base_model, []
    expected = body(torch.tensor([CONTEXT]), output_hidden_states=True).hidden_states[1]
    wrap(body)
    clone = working_copy(body, torch.device("cpu"), torch.float64)
    clone.h[0].register_forward_hook(lambda *parts: seen.append(parts[2]))
    clone(torch.tensor([CONTEXT]))
    assert_close(seen, [expected.double()], rtol=0, atol=1e-4)


@pytest.mark.parametrize("way", ["class", "function", "attribute", "every module"])
def test_tokens_are_shared_only_in_a_model_that_is_as_it_came(way, monkeypatch, request):
    def shared():
        clone = working_copy(body, None, None)
        return tokenwise_modules(clone, list(clone.layers))

    body = tiny_model("llama").base_model
    assert shared()
    if way == "class":
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x.flip(1))
    elif way == "function":
        monkeypatch.setattr(modeling_llama, "create_causal_mask", lambda **options: None)
    elif way == "attribute":
        body.layers[1].self_attn.is_causal = False
    else:
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(lambda *_: None).remove)
    assert not shared()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", CAUSAL)
def test_blocks_are_fused_only_if_they_compute_the_same(family, dtype):
    def fused():
        forward = ForwardPass(steerable_copy(model, model.device, dtype), whole=False)
        return fused_body(forward, operations("reference", model.device))

    model = trained_looking(family)
    assert fused() is not None
    block = next(module for module in model.modules() if hasattr(module, "mlp"))
    with block.register_forward_hook(lambda *parts: parts[2] + VECTOR / 50):
        assert fused() is None
