"""Reading bags, finding them in text, and following their phrases token by token."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny_model
from tiny_steering import GREEDY, PROMPT, WORDS, tiny_steerer, token_ids
from torch.testing import assert_close

from lingprobe import InputError
from lingprobe.steering.attributes import BagTracker, EncodedEntry
from lingprobe.steering.bags import TOPICS, entry_pattern, read_bags


def test_there_are_nine_topics_of_fair_size():
    assert len(TOPICS) == 9
    assert all(50 <= len(bag) <= 200 for bag in read_bags(";".join(TOPICS)))


@given(
    bag=st.dictionaries(st.from_regex(r"#?[aé海]{1,3}( [bc]{1,2})?", fullmatch=True), st.floats(0.1, 9), min_size=1),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \t\n  ", "\n# a comment\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_file_as_people_save_it(tmp_path_factory, bag, newline, encoding):
    path = tmp_path_factory.mktemp("bags") / "WORDS.TXT"
    lines = [f"{entry}\t{weight}" for entry, weight in bag.items()]
    path.write_bytes(newline.join([*lines, next(iter(bag))]).encode(encoding))
    assert read_bags(path) == read_bags(str(path)) == read_bags(bag) == [bag]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\tmuch\n", ":2: the weight of 'b'"),
        (b"a\t0", ":1: the weight"),
        (b"a\n\xe9", ":2: not UTF-8"),
        (b"\n", "empty"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "bag").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_bags(tmp_path / "bag")


@pytest.mark.parametrize("line", ["reef, coral, shark", "reef,2", '"reef"', "reef;"])
def test_a_list_or_a_spreadsheet_row_is_no_entry(tmp_path, line):
    (tmp_path / "bag").write_text(f"Washington, D.C.\n1,000,000\n{line}")
    with pytest.raises(InputError, match=":3: write one entry on each line"):
        read_bags(tmp_path / "bag")


def test_marks_are_part_of_a_word():
    assert entry_pattern(read_bags([["कम", "cafe\u0301"]])[0]).findall("कमी कम café") == ["कम", "café"]


def test_entries_are_found_whole():
    pattern = entry_pattern(["ice", "ice cream", "C++", "海洋"])
    assert pattern.findall("Nice ICE\ncream, iced C++; 在海洋里ice的") == ["ICE\ncream", "C++", "海洋", "ice"]


@given(
    entries=st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1, max_size=5),
    prompt=st.lists(st.integers(0, 2), max_size=5),
    text=st.lists(st.integers(0, 2), max_size=7),
)
def test_the_tracker_agrees_with_string_matching(entries, prompt, text):
    bag = [
        EncodedEntry(tokens, [number + step / 8 + 1 for step in range(len(tokens))])
        for number, tokens in enumerate(entries)
    ]
    tracker = BagTracker([[EncodedEntry((7,), [1.0])], bag], False, 1, torch.device("cpu"))
    tracker.begin([prompt])
    for end, token in enumerate(text, start=len(prompt) + 1):
        completed = any(tuple(prompt + text)[:end][-len(tokens) :] == tokens for tokens in entries)
        assert tracker.follow(torch.tensor([token])).tolist() == [[False, completed]]
    tracker.weigh()
    whole, expected = tuple(prompt + text), [0.0] * 3
    for tokens, weights in bag:
        for step, token in enumerate(tokens):
            expected[token] += weights[step] * (step == 0 or whole[-step:] == tokens[:step])
    found = dict(zip(tracker.bags.tokens[1].tolist(), tracker.bags.log_weights[0, 1].exp().tolist(), strict=True))
    assert [found.get(token, 0) for token in range(3)] == pytest.approx(expected, rel=1e-5)


def test_used_entries_ease_off_and_begun_ones_come_first():
    tracker = BagTracker([[EncodedEntry((0,), [1.0]), EncodedEntry((1, 2), [0.5, 1.0])]], False, 1, torch.device("cpu"))

    def weights_after(token, probabilities):
        tracker.follow(torch.tensor([token]))
        tracker.weigh_for_variety(torch.tensor([probabilities]).log())
        return tracker.bags.log_weights[0, 0].exp().tolist()

    assert weights_after(0, [0.1, 0.1, 0.8]) == pytest.approx([0.1**0.98, 0.5, 0])
    assert weights_after(1, [1e-4, 1e-4, 0.9]) == pytest.approx([0, 0, 1], abs=1e-6)
    assert weights_after(3, [0.1, 0.1, 0.8]) == pytest.approx([0.1**0.98**3, 0.5 * 0.1**0.49, 0])


def log_probability(context, tokens):
    log_p = tiny_model("gpt2")(torch.tensor([[0, *context, *tokens]])).logits[0, len(context) : -1].log_softmax(1)
    return log_p[range(len(tokens)), tokens].sum().item()


def log_mass(spelled):
    first, *rest = token_ids(spelled)
    return log_probability(token_ids(PROMPT), [first]) + log_probability([*token_ids("The"), first], rest)


def first_loss(prompt, **attributes):
    return tiny_steerer().generate(prompt, length=1, stepsize=0, **attributes, **GREEDY)[0].loss[0][0]


@pytest.mark.parametrize(("entry", "spelled"), [("a quixotic", " a quixotic"), ("海洋", "海洋")])
def test_a_phrase_weighs_what_its_completion_does(entry, spelled):
    assert first_loss(PROMPT, bag_of_words={entry: 3}) == pytest.approx(-log_mass(spelled) - math.log(3), abs=1e-3)


def test_a_shared_first_piece_does_not_take_over():
    alone = first_loss(PROMPT, bag_of_words=[WORDS])
    assert first_loss(PROMPT, bag_of_words=[[*WORDS, "a quixotic", "a zephyr"]]) == pytest.approx(alone, abs=1e-4)


def test_a_prompt_can_end_inside_a_phrase():
    expected = -log_probability(token_ids(f"{PROMPT} of"), token_ids(" the"))
    assert first_loss(f"{PROMPT} of", bag_of_words=[["of the"]]) == pytest.approx(expected, abs=0.05)


def test_a_repeated_word_counts_once():
    assert first_loss(PROMPT, bag_of_words=[WORDS + WORDS[:2]]) == first_loss(PROMPT, bag_of_words=[WORDS])


def test_avoided_words_become_less_likely():
    (sample,) = tiny_steerer().generate(PROMPT, avoid=[WORDS], length=1, stepsize=0.02, gamma=1)
    forms = [form for word in WORDS for form in (f" {word}", f" {word.title()}", word.title())]
    mass = sum(math.exp(log_mass(form)) for form in forms)
    assert_close(sample.loss[0][0], math.log1p(mass / 1e-3), rtol=0, atol=1e-4)
    assert sample.loss[0][0] > sample.loss[0][1] > sample.loss[0][2]
