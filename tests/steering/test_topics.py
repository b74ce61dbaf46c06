"""The hidden line, topics in free text, chats as messages, and the baselines that steering is held against."""

import pytest
import torch
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, bag_ids, tiny_steerer, token_ids

from lingprobe import InputError, Steerer
from lingprobe.steering import generation
from lingprobe.steering.prompts import Hint, context_of, keywords
from lingprobe.steering.repetition import RepetitionGuard
from lingprobe.steering.samples import load_samples, save_samples
from lingprobe.steering.settings import Settings

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}<|im_start|>{{ m.role }}: "
    "{{ m.content }};{% endfor %}{{ '<|im_start|>reply:' if add_generation_prompt }}"
)
CHAT = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]


@pytest.fixture(scope="module")
def chatter():
    return Steerer(tiny_model("llama"), tiny_tokenizer(chat_template=TEMPLATE, extra_special_tokens=["<|im_start|>"]))


@torch.no_grad()
def next_log_probabilities(text):
    return tiny_model("gpt2")(torch.tensor([[0, *token_ids(text)]])).logits[0, -1].log_softmax(0)


def test_the_prompted_baseline_is_plain_text_after_the_hidden_line():
    (prompted,) = tiny_steerer().generate(PROMPT, [WORDS[:2]], topic="sea", method="prompted", length=6, **GREEDY)
    asked = f"Sea\n\nTags: of, and\n\nThis article is all about sea. {PROMPT}"
    assert prompted.token_ids == tiny_steerer().generate(asked, length=6, **GREEDY)[0].token_ids
    assert (prompted.prompt, prompted.method) == (PROMPT, "prompted")


def test_the_logit_bias_is_a_constant_on_the_bag():
    options = {"method": "logit-bias", "strength": 0.5, "push": True, "length": 1}
    (sample,) = tiny_steerer().generate(PROMPT, [["of"]], **options, **GREEDY)
    biased = (plain := next_log_probabilities(PROMPT)).clone()
    biased[bag_ids(["of"])] += 2
    assert sample.token_ids == [biased.argmax().item()]
    assert sample.push == pytest.approx([(biased.log_softmax(0) - plain)[biased.argmax()].item()], abs=1e-4)


def test_the_contrast_goes_only_to_tokens_that_the_primed_model_finds_plausible(monkeypatch):
    seen, choose = [], generation.next_tokens
    monkeypatch.setattr(
        generation, "next_tokens", lambda logits, *others: seen.append(logits) or choose(logits, *others)
    )
    tiny_steerer().generate(PROMPT, topic="sea", num_iterations=0, length=1)
    primed, plain = map(next_log_probabilities, (f"Sea\n\nThis article is all about sea. {PROMPT}", PROMPT))
    is_due = (primed >= primed.topk(64).values[-1]) & (primed >= primed.max() - 4)
    is_due[token_ids(PROMPT)[-1]] = False
    expected = 1.7 * primed + is_due * (primed - plain).clamp(-5, 5)
    expected[token_ids(PROMPT)[-1]] -= 0.5
    torch.testing.assert_close(seen[0][0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("prompt", [PROMPT, "", "high"])
def test_strength_zero_is_plain_text(prompt):
    plain, still = (
        tiny_steerer().generate(prompt, length=6, **own)[0] for own in ({}, {"topic": "sea", "strength": 0})
    )
    assert still.token_ids == plain.token_ids


def test_the_edits_fade_back_to_the_hidden_line(monkeypatch):
    batches, options = [], {"topic": "sea", "grad_length": 1, "stop_at_eos": False}
    monkeypatch.setattr(generation, "replayable", lambda step, decoder: batches.append(step.func.__self__) or step)
    for changes in {"length": 1, "num_iterations": 0}, {"length": 1}, {"length": 3}:
        tiny_steerer().generate(PROMPT, [WORDS], **options, **changes)
    primed, early, late = (batch._cache.entries[:, :, 0, :, :5] for batch in batches[::2])
    assert (early - primed).abs().max() > 1e-3
    torch.testing.assert_close(late - primed, 0.7**2 * (early - primed), atol=1e-5, rtol=1e-3)


def test_a_repeated_bigram_is_penalised_each_time_and_so_is_the_hidden_wording():
    guard = RepetitionGuard([1], {(1, 4), (3, 0)}, Settings.of({}), torch.device("cpu"))
    for token in 2, 1, 2, 1, 3, 1:
        guard.follow(torch.tensor([token]))
    assert guard.sharpened(torch.zeros(1, 5)).tolist() == [[0, -0.5, -5.5, -3, -2.5]]
    bigrams = Hint(keywords=["of the", "and"]).own_bigrams(tiny_steerer()._model, [""])
    assert tuple(token_ids(", and")) in bigrams
    assert tuple(token_ids(" of the")) not in bigrams


def test_a_negative_strength_avoids_the_bag():
    away, avoiding = (
        tiny_steerer().generate(PROMPT, length=5, **own)[0]
        for own in ({"bag_of_words": [WORDS], "strength": -2}, {"avoid": [WORDS], "strength": 2})
    )
    assert (away.token_ids, away.loss) == (avoiding.token_ids, avoiding.loss)


def test_keywords_are_the_heaviest_and_spread_over_an_alphabetical_list():
    assert keywords(dict.fromkeys("abcdef", 1) | {"f": 2}, 3) == ["f", "a", "c"]
    assert keywords(dict.fromkeys("zabcde", 1), 2) == ["z", "a"]


def test_a_hidden_line_that_has_no_room_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match="no room for the hidden line"):
        tiny_steerer().check(PROMPT, [WORDS], length=127 - len(token_ids(PROMPT)))


def test_no_push_is_recorded_unless_it_is_wanted():
    with_push, without = (tiny_steerer().generate(PROMPT, [WORDS], length=3, push=own)[0] for own in (None, False))
    assert (without.token_ids, without.push, len(with_push.push)) == (with_push.token_ids, [], 3)


def test_messages_go_through_the_template(chatter, tmp_path):
    turns = chatter.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    own = tiny_model("llama").generate(**turns, max_new_tokens=4, do_sample=False, eos_token_id=None)
    (sample,) = chatter.generate(CHAT, length=4, **GREEDY)
    assert (sample.token_ids, sample.messages, sample.chat) == (own[0, -4:].tolist(), CHAT, True)
    both = chatter.generate([CHAT, CHAT[1:2]], length=4, **GREEDY)
    assert both == [sample, *chatter.generate("u", chat=True, length=4, **GREEDY)]
    save_samples(tmp_path / "chat.jsonl", both)
    assert load_samples(tmp_path / "chat.jsonl") == both


def test_the_hidden_line_joins_the_users_last_turn_as_text(chatter):
    context = context_of(chatter._model, CHAT[:3], Hint(["<|im_start|>"]))
    hint = "The topic of your answer is <|im_start|>. Start with <|im_start|>."
    assert (
        chatter.tokenizer.decode(context)
        == f"<|im_start|>system: s;<|im_start|>user: u\n\n{hint};<|im_start|>assistant: a"
    )
    assert context.count(1) == 3


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([{"role": "user"}], {}, "message 1 of prompt 1 needs a role and a content"),
        ([CHAT, []], {}, "prompt 2 has no messages"),
        ([{"role": "tool", "content": ""}], {}, "refuses these messages: no tools"),
        (7, {}, "give a prompt"),
        ("a", {"topic": " "}, "topic must be a few words"),
        ("a", {"topic": "sea " * 300}, "give a few words"),
        ("a", {"method": "prompted", "discrim": HEAD, "class_label": 1}, "no head or direction"),
        ("a", {"method": "direction", "topic": "sea"}, "takes directions and nothing else"),
    ],
)
def test_bad_input_is_refused(chatter, prompt, options, message):
    with pytest.raises(InputError, match=message):
        chatter.check(prompt, length=2, **options)
