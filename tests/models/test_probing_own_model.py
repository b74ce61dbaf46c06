"""The model that is probed is the user's, with all that stands around its body; its twin follows the seed alone."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, LlamaForCausalLM

from lingprobe import Steerer
from lingprobe.data.raw_text import Annotator
from lingprobe.models import slot_stack
from lingprobe.models.capture import Batch, capture
from lingprobe.models.identity import span_states
from lingprobe.models.loading import OwnGenerator, borrowed_generator, open_model
from lingprobe.models.tokenization import Window, encode
from lingprobe.models.working_copy import plain_copy

TOKENS = [7, 40, 300, 41, 9]
EACH = [range(place, place + 1) for place in range(len(TOKENS))]


class Shifted(LlamaForCausalLM):
    def forward(self, input_ids):
        return super().forward(inputs_embeds=self.model.embed_tokens(input_ids) + 1)


class NeedsMore(LlamaForCausalLM):
    def forward(self, input_ids, features):
        return super().forward(input_ids).logits + features


def halve(module, args, kwargs):
    return args, kwargs | {"input_ids": kwargs["input_ids"] // 2}


def wrap(model):
    inner = model.forward
    model.forward = lambda input_ids, **options: inner(input_ids=input_ids + 1, **options)


CHANGES = {
    "hook": lambda model: model.register_forward_pre_hook(halve, with_kwargs=True),
    "wrapper": wrap,
    "subclass": lambda model: setattr(model, "__class__", Shifted),
}


def first_layer(model, **inputs):
    seen = []
    with model.model.layers[0].register_forward_hook(lambda _, args, output: seen.append(output)), torch.no_grad():
        model(**inputs)
    return seen[0][0]


@pytest.mark.parametrize("with_loss", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_code_around_the_body_acts(change, with_loss):
    model, inputs = tiny_model("llama"), {"input_ids": torch.tensor([TOKENS])}
    before = first_layer(model, **inputs)
    CHANGES[change](model)
    opened = open_model((model, tiny_tokenizer()), with_loss=with_loss)
    (found,) = span_states(opened, [1], TOKENS, EACH)
    assert_close(found, first_layer(model, **inputs), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found, before, atol=0.1)
    assert opened.with_random_weights(1).spec.heads == opened.spec.heads
    if with_loss:
        loss = torch.nn.functional.cross_entropy(model(**inputs).logits[0, :-1], inputs["input_ids"][0, 1:])
        batch = Batch.of([Window(TOKENS, [0], EACH[:1])], opened.network.device)
        assert opened.loss.sums(batch).item() == pytest.approx(4 * loss.item(), rel=1e-4)


def test_an_encoder_gets_its_mask_through_a_wrapper_that_takes_none():
    model, tokenizer, found = tiny_model("bert"), tiny_tokenizer("bert"), []
    inner = model.forward
    for forward in inner, lambda input_ids: inner(input_ids):
        model.forward = forward
        opened = open_model((model, tokenizer))
        text = encode(sample_sentences()[:5], tokenizer, opened.spec, "last")
        found.append(capture(opened.network, opened.spec, text, [2]).layers)
        assert opened.spec.batching == "padded"
    assert_close(*found)


def test_a_model_that_needs_more_than_tokens_gives_its_body():
    model = tiny_model("llama")
    expected, model.__class__ = first_layer(model, input_ids=torch.tensor([TOKENS])), NeedsMore
    assert_close(span_states(open_model((model, tiny_tokenizer())), [1], TOKENS, EACH), [expected], atol=1e-4, rtol=0)


def test_a_model_may_hold_what_cannot_be_copied():
    model = tiny_model("llama")
    block, model.model.lock = model.model.layers[0], threading.Lock()
    block.seen, block.parts = [], [block.mlp]
    block.register_forward_hook(lambda module, args, output: module.seen.append(output))
    expected = model(torch.tensor([TOKENS])).logits
    clone = plain_copy(model, None, None)
    assert_close(clone(torch.tensor([TOKENS])).logits, expected)
    assert clone.model.layers[0].parts[0] is clone.model.layers[0].mlp is not block.mlp


def test_an_adapter_may_look_at_its_weights():
    class Adapter(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

    # As if from peft, which the tests do not need.
    home = {"__name__": "peft.tuners"}
    exec("def forward(self, x): return self.inner(x.to(self.inner.weight.dtype))", home)
    Adapter.__module__, Adapter.forward = home["__name__"], home["forward"]
    model, texts = tiny_model("llama"), []
    mlp = model.model.layers[0].mlp
    for projection in [mlp.up_proj, Adapter(mlp.up_proj)]:
        mlp.up_proj = projection
        texts += Steerer(model, tiny_tokenizer(), backend="torch").generate("The river", length=4, sample=False)
    assert texts[0].token_ids == texts[1].token_ids


@pytest.mark.parametrize("family", ["xglm", "openai-gpt"])
def test_tables_take_the_dtype_of_the_weights(family):
    sizes = {"vocab_size": 600, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "ffn_dim": 40}
    model = AutoModel.from_config(AutoConfig.for_model(family, **sizes)).eval()
    wide, narrow = (open_model((model, tiny_tokenizer()), dtype=dtype) for dtype in ("fp32", "bf16"))
    (expected,), (found,) = (span_states(own, [2], TOKENS, EACH) for own in (wide, narrow))
    assert 0 < (found - expected).norm() < 0.03 * expected.norm()
    assert narrow.with_random_weights(0).network.dtype == torch.bfloat16


def test_a_twin_and_another_thread_leave_each_other_alone():
    opened, drawn = open_model((tiny_model("gpt2"), tiny_tokenizer())), []

    def draw_elsewhere(*ignored):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(())))
        thread.start()
        thread.join()

    alone = opened.with_random_weights(5).network.state_dict()
    torch.manual_seed(1)
    with torch.nn.modules.module.register_module_parameter_registration_hook(draw_elsewhere):
        beside = opened.with_random_weights(5).network.state_dict()
    drawn.append(torch.rand(()))
    assert_close(beside, alone, atol=0, rtol=0)
    torch.manual_seed(1)
    assert len(drawn) > 10
    assert drawn == [torch.rand(()) for _ in drawn]


def test_a_generator_of_ones_own_gives_what_the_seed_would():
    def draws():
        made = [torch.randn(20), torch.rand(3), torch.randint(2, 9, (4,)), torch.randperm(5)]
        return [*made, torch.nn.init.trunc_normal_(torch.empty(6)), torch.nn.Linear(2, 2).weight]

    torch.manual_seed(4)
    expected, state = draws(), torch.get_rng_state()
    with OwnGenerator(4):
        assert_close(draws(), expected, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_model_file_may_fork():
    with borrowed_generator(0):
        if not (child := os.fork()):
            os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_repeated_sequences_add_no_rows(toy_spacy, monkeypatch):
    texts = [own.text for own in sample_sentences() if own.text.isascii() and len(own.text) > 20][:3]
    monkeypatch.setattr(slot_stack, "_sequences", lambda stack: (list(text.encode()) for text in texts * 3))
    tokenizer = SimpleNamespace(decode=lambda ids: (bytes(ids).decode(), [(n, n + 1) for n in range(len(ids))]))
    once, again = (slot_stack.read_shards(None, tokenizer, count, Annotator(toy_spacy), "every") for count in (3, 8))
    assert (len(once.row_counts), once.repeated, again.repeated) == (3, 0, 5)
    assert (again.text, again.row_counts) == (once.text, once.row_counts)
