"""The batched loop against plain autograd through unmodified models, and the properties that it promises."""

import copy
import math

import pytest
import torch
from tiny_models import CAUSAL, tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, HEAD, OTHER_WORDS, PROMPT, WORDS, bag_ids, tiny_steerer, token_ids
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.peers.published_pplm import Head, published_sample
from lingprobe import AttributeHead, InputError, Steerer
from lingprobe.steering import attributes, generation
from lingprobe.steering.generation import Batch
from lingprobe.steering.methods import strength
from lingprobe.steering.prompts import context_of
from lingprobe.steering.settings import Settings
from lingprobe_kernels.steering import reference

PUBLISHED = {"stepsize": 0.05, "gamma": 1.0}
RULES = pytest.mark.parametrize("rule", [PUBLISHED, {"strength": 1}], ids=["stepsize", "strength"])
CASES = {
    "bags": ([WORDS, OTHER_WORDS], False, {"window_length": 3, "decay": True, "gamma": 1.5}),
    "recent": ([WORDS], False, {"window_length": 3, "window": "recent", "kl_scale": 0.5, "temperature": 0.7}),
    "head": ([], True, {}),
    "both": ([WORDS], True, {"horizon_length": 2, "window_length": 4, "num_iterations": 2}),
}


def assert_same(samples, expected, atol=2e-4):
    assert [sample.token_ids for sample in samples] == [sample.token_ids for sample in expected]
    for sample, other in zip(samples, expected, strict=True):
        assert_close(torch.tensor(sample.loss), torch.tensor(other.loss), rtol=0, atol=atol)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", CAUSAL)
def test_each_family_agrees_with_autograd(family, case):
    bags, with_head, options = CASES[case]
    options = PUBLISHED | GREEDY | {"length": 7} | options  # past the sliding windows
    model = tiny_model(family, attn_implementation="eager").requires_grad_(False)
    head = Head(HEAD.weight, HEAD.bias, 1) if with_head else None
    tokens, losses = published_sample(
        model, [0, *token_ids(PROMPT)], list(map(bag_ids, bags)), head, Settings(**options)
    )
    steer_by = (bags or None, HEAD, "b") if with_head else (bags,)
    (sample,) = tiny_steerer(family).generate(PROMPT, *steer_by, **options)
    assert sample.token_ids == tokens
    assert_close(torch.tensor(sample.loss), torch.tensor(losses), rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", CAUSAL)
def test_no_step_gives_the_models_own_text(family):
    context = torch.tensor([[0, *token_ids(PROMPT)]])
    own = tiny_model(family, attn_implementation="eager").generate(
        context, attention_mask=torch.ones_like(context), max_new_tokens=15, do_sample=False, eos_token_id=None
    )
    for options in {"bag_of_words": [WORDS], "stepsize": 0}, {"bag_of_words": [WORDS], "strength": 0}, {}:
        (sample,) = tiny_steerer(family).generate(PROMPT, length=15, **GREEDY, **options)
        assert sample.token_ids == own[0, context.shape[1] :].tolist()
        assert sample.steered == bool(options)


@RULES
@pytest.mark.exhaustive_in_interpreter  # tests/gpu steers with those kernels
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_backends_agree_over_a_generation(backend, device, family, rule):
    bags = {"bag_of_words": [[*WORDS, "high water"]], "avoid": [OTHER_WORDS], "steer_heads": [(1, 1), (2, 3)]}
    options = rule | bags | {"discrim": HEAD, "class_label": 2, "length": 3, "num_iterations": 2, "window_length": 3}
    if device.type == "cuda":
        options["length"] = 12  # well into the graph's replays
    samples = tiny_steerer(family, backend, device).generate(["", PROMPT], **options)
    assert_same(samples, tiny_steerer(family, "reference").generate(["", PROMPT], **options))


@RULES
@pytest.mark.parametrize("window", [{"window_length": 4, "decay": True}, {"window_length": 4, "window": "recent"}, {}])
def test_a_sample_does_not_depend_on_its_batch(rule, window):
    prompts, steerer = [PROMPT, "", "A", PROMPT * 3], tiny_steerer("mistral")
    options = rule | window | {"bag_of_words": [[*WORDS, "high water"]], "length": 8, "seed": 3, "top_p": 0.9}
    together = steerer.generate(prompts, num_samples=2, **options)
    assert [sample.prompt for sample in together] == [prompt for prompt in prompts for _ in range(2)]
    assert_same(steerer.generate(prompts, num_samples=2, batch_size=3, **options), together)
    assert_same([steerer.generate(prompt, **options)[0] for prompt in prompts], together[::2])


def test_the_seed_alone_decides_the_text():
    def texts(seed):
        return [s.text for s in tiny_steerer().generate([PROMPT, PROMPT], [WORDS], length=9, num_samples=2, seed=seed)]

    first, state = texts(1), torch.get_rng_state()
    assert texts(1) == first
    assert torch.equal(state, torch.get_rng_state())
    assert len({*first, *texts(2)}) == 8


def test_large_jobs_are_split_to_fit_memory(monkeypatch):
    options, sizes, run = {"length": 4, "num_samples": 5}, [], Batch.__init__
    whole = tiny_steerer().generate(PROMPT, [WORDS], **options)
    monkeypatch.setattr(generation, "free_bytes", lambda device: 700_000)
    monkeypatch.setattr(Batch, "__init__", lambda *parts: sizes.append(len(parts[2])) or run(*parts))
    assert_same(tiny_steerer().generate(PROMPT, [WORDS], **options), whole)
    assert len(sizes) > 1
    assert sum(sizes) == 5


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        self.calls.append((function, [leaf.shape if torch.is_tensor(leaf) else repr(leaf) for leaf in leaves]))
        masks = [leaf for leaf in tree_leaves(args[1:2]) if torch.is_tensor(leaf) and leaf.dtype == torch.bool]
        if function.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            assert not masks, function
        else:
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags), function
        assert function != torch.ops.aten.lift_fresh.default, "a copy from the host"
        return function(*args, **kwargs or {})


@RULES
@pytest.mark.parametrize("family", CAUSAL)
def test_a_token_step_can_be_replayed(family, rule, monkeypatch):
    """What a CUDA graph needs: the same calls on the same shapes and scalars, no waiting, and no new state."""
    steps = []

    def recorded(step, decoder):
        def run():
            before = state_of(step.func.__self__)
            with Recorder() as recorder:
                step()
            assert state_of(step.func.__self__) == before
            steps.append(recorder.calls)

        return run

    monkeypatch.setattr(generation, "replayable", recorded)
    options = {
        "length": 4,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "horizon_length": 1 + (family == "llama" and rule == PUBLISHED),
    }
    steer_by = [[*WORDS, "high water"]], HEAD, 0
    tiny_steerer(family, "torch").generate(
        ["", PROMPT], *steer_by, avoid=[OTHER_WORDS], **GREEDY | {"sample": True}, **rule, **options
    )
    assert len(steps[1]) > 100
    assert steps[1] == steps[2] == steps[3]


@RULES
def test_a_device_without_fp64_steers_alike(rule, monkeypatch):
    def watched(step, decoder):
        def run():
            with NoDoubles():
                step()

        return run

    class NoDoubles(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert all(getattr(leaf, "dtype", None) != torch.float64 for leaf in tree_leaves((args, result))), function
            return result

    unlikely = [" ".join(["zqx"] * 12)]  # less likely than fp32 can say
    arguments, options = ([PROMPT, ""], [[*WORDS, "high water"], unlikely], HEAD, 0), rule | {"length": 4}
    steerer = tiny_steerer("gpt2", "torch")
    exact = steerer.generate(PROMPT, [[*WORDS, "high water"]], HEAD, 0, **options)
    for module in attributes, generation, strength, reference:
        monkeypatch.setattr(module, "widest_float", lambda device: torch.float32)
    monkeypatch.setattr(generation, "replayable", watched)
    assert_same(steerer.generate(PROMPT, [[*WORDS, "high water"]], HEAD, 0, **options), exact)
    assert all(torch.tensor(sample.loss).isfinite().all() for sample in steerer.generate(*arguments, **options))


def state_of(item):
    if torch.is_tensor(item):
        return item.data_ptr()
    if isinstance(item, tuple | list):
        return [state_of(part) for part in item]
    if type(item).__module__.startswith(("lingprobe.steering", "lingprobe.decoding.kv_cache")):
        return {name: state_of(value) for name, value in vars(item).items()}
    return item if isinstance(item, int | float) else id(item)


@RULES
@pytest.mark.parametrize("scale", [0.0, 1e-30, 1e-12])
def test_a_vanishing_gradient_gives_no_nan(backend, device, rule, scale):
    head = AttributeHead(HEAD.weight * scale, HEAD.bias)
    options = rule | {"gamma": 3.0, "kl_scale": 0, "length": 2, "num_iterations": 2} | GREEDY
    (sample,) = tiny_steerer("gpt2", backend, device).generate(PROMPT, None, head, 0, **options)
    assert_close(torch.tensor(sample.loss), torch.full((2, 2), math.log(3)))


def test_the_end_token_stops_one_sample_and_not_the_others():
    model, options = tiny_model("gpt2"), {"length": 12, "num_samples": 3}
    endless = tiny_steerer().generate(PROMPT, [WORDS], stop_at_eos=False, **options)
    end = model.generation_config.eos_token_id = endless[0].token_ids[4]
    for sample, whole in zip(
        Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], **options), endless, strict=True
    ):
        stop = next((i for i, token in enumerate(whole.token_ids) if token in (0, end)), 12)
        assert (sample.token_ids, sample.loss) == (whole.token_ids[:stop], whole.loss[:stop])


def test_plain_samples_honour_the_sampling_options():
    def tokens(**options):
        return tiny_steerer().generate(PROMPT, length=12, stop_at_eos=False, **options)[0].token_ids

    greedy = tokens(sample=False)
    assert tokens(top_k=1) == tokens(temperature=1e-4, top_k=0) == tokens(top_p=1e-6, top_k=0) == greedy != tokens()
    assert len(set(tokens(sample=False, repetition_penalty=1e3))) == 12 > len(set(greedy))


def test_tokens_are_drawn_in_proportion():
    samples = tiny_steerer().generate(PROMPT, length=1, num_samples=1500, top_k=3, stop_at_eos=False)
    logits, best = tiny_model("gpt2")(torch.tensor([[0, *token_ids(PROMPT)]])).logits[0, -1].topk(3)
    shares = (torch.tensor([sample.token_ids for sample in samples]) == best).float().mean(0)
    assert_close(shares, logits.softmax(0), rtol=0, atol=0.04)


def test_the_callers_model_and_modes_are_left_alone():
    model = tiny_model("gpt2").train()
    weights, modules = copy.deepcopy(model.state_dict()), list(model.modules())
    with torch.inference_mode(), torch.autocast("cpu"):
        samples = Steerer(model, tiny_tokenizer()).generate(PROMPT, [WORDS], HEAD, 1, length=5)
    assert_same(samples, tiny_steerer().generate(PROMPT, [WORDS], HEAD, 1, length=5))
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (list(model.modules()), model.training, model.config._attn_implementation) == (modules, True, "sdpa")
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp64"])
@pytest.mark.parametrize("path", ["auto", "torch"])
def test_other_precisions_stay_close(dtype, path):
    options = PUBLISHED | GREEDY | {"length": 1}
    steerer = Steerer(tiny_model("llama"), tiny_tokenizer(), dtype=dtype, backend=path)
    (sample,), (exact,) = (s.generate(PROMPT, [WORDS], HEAD, 1, **options) for s in (steerer, tiny_steerer("llama")))
    assert_close(torch.tensor(sample.loss), torch.tensor(exact.loss), rtol=0, atol=0.05)


def test_text_streams_whole():
    pieces, counts = [], []
    (sample,) = tiny_steerer().generate("é", [WORDS], length=40, on_text=pieces.append, on_progress=counts.append)
    assert len(pieces) > 10
    assert ("".join(pieces), sum(counts)) == (sample.text, 40)


def test_chat_applies_the_template_and_keeps_the_prompt_as_text():
    template = "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}{% endfor %}<|im_start|>reply:"
    tokenizer = tiny_tokenizer(chat_template=template, extra_special_tokens=["<|im_start|>"])
    model = tiny_model("llama")
    steerer = Steerer(model, tokenizer)
    turn = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], return_tensors="pt")
    own = model.generate(**turn, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert steerer.generate(PROMPT, chat=True, length=6, **GREEDY)[0].token_ids == own[0, -6:].tolist()
    context = context_of(steerer._model, [{"role": "user", "content": "a <|im_start|> b <|endoftext|>"}])
    assert (context.count(1), context.count(0)) == (2, 0)
    assert tokenizer.decode(context) == "<|im_start|>user: a <|im_start|> b <|endoftext|><|im_start|>reply:"
    assert steerer._model.contexts(["<|endoftext|>"])[0].count(0) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bag_of_words": [[" "]]}, "is empty"),
        ({"bag_of_words": "cooking"}, "unknown topic 'cooking'"),
        ({"bag_of_words": [WORDS], "avoid": [WORDS]}, "also to be avoided"),
        ({"discrim": HEAD, "class_label": "d"}, "unknown class 'd'"),
        ({"discrim": HEAD, "class_label": 3}, "unknown class 3"),
        ({"discrim": HEAD}, "give class_label"),
        ({"class_label": 1}, "needs an attribute head"),
        ({"discrim": AttributeHead(torch.ones(2, 5), torch.ones(2)), "class_label": 0}, "width 5"),
        ({"discrim": "sentiment", "class_label": 0}, "lingprobe train-head --model"),
        ({"discrim": "cheer"}, "unknown head 'cheer'"),
        ({"length": 128}, "context holds 128"),
        ({"prompt": []}, "give a prompt"),
        ({"prompt": "caf\udce9"}, "not valid UTF-8"),
        ({"max_new_tokens": 4}, "did you mean length"),
        ({"stepsise": 0.1}, "did you mean stepsize"),
        ({"colour": None}, "unknown option 'colour'; choose from"),
        ({"num_samples": 10**12}, "lower num_samples"),
        ({"bag_of_words": [WORDS], "num_iterations": 10**12}, "memory is free"),
        ({"length": 0}, "length must be"),
        ({"length": 2.5}, "whole number"),
        ({"stepsize": math.nan}, "stepsize must be"),
        ({"stepsize": 0.1, "strength": 1}, "not both"),
        ({"strength": -101}, "strength must be"),
        ({"strength": -1}, "reverses a direction, a topic or a bag"),
        ({"gm_scale": 1.5, "stepsize": 1}, "at most 1"),
        ({"temperature": 0}, "above 0"),
        ({"window": "middle"}, "unknown window"),
        ({"method": "ppml"}, "unknown method 'ppml'; choose from primed, pplm, strength"),
        ({"method": "pplm"}, "needs stepsize"),
        ({"method": "strength", "stepsize": 0.1}, "not stepsize"),
        ({"chat": True}, "no chat template"),
        ({"best_of": 2}, "something to steer by"),
        ({"bag_of_words": [WORDS], "best_of": 2, "sample": False}, "best_of needs sampling"),
        ({"bag_of_words": [WORDS], "steer_heads": [(3, 1)]}, "layers 1 to 2"),
        ({"bag_of_words": [WORDS], "steer_heads": ["1;1"]}, "such as 4,2"),
    ],
)
def test_bad_input_is_refused_before_any_generation(options, message, monkeypatch):
    monkeypatch.setattr(Batch, "__init__", None)
    with pytest.raises(InputError, match=message):
        tiny_steerer().generate(**{"prompt": PROMPT} | options)


def test_unsupported_models_are_refused():
    with pytest.raises(InputError, match="this bert returns none"):
        Steerer(tiny_model("bert"), tiny_tokenizer("bert"))
    with pytest.raises(InputError, match="no language-model head"):
        Steerer(tiny_model("gpt2").base_model, tiny_tokenizer())
