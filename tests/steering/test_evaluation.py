"""Scoring samples, and ranking them."""

import math
from dataclasses import replace

import pytest
import torch
from scipy import stats
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import HEAD, PROMPT, WORDS, tiny_steerer, token_ids
from transformers import AutoModelForSequenceClassification

from lingprobe import Evaluator, InputError, Sample
from lingprobe.report.control_plot import plot_control
from lingprobe.steering.intervals import rate, ratio
from lingprobe.steering.samples import bag_scores, best

JUDGE = tiny_model("llama"), tiny_tokenizer()
SAMPLES = [
    Sample("The ship", " left the Harbor", [1, 2, 3], steered=False),
    Sample("The ship", " sank", [1, 1, 1, 1], steered=False),
    Sample("A", " ship, a wave", [1, 2, 1, 2], steered=True),
    Sample("A", " shipment", [], steered=True),
]


def test_the_measures():
    table = Evaluator(JUDGE).evaluate(SAMPLES, [["ship"]], avoid=[["sank", "left"]], held_out=[["harbor", "SHIP"]])
    expected = {
        "samples": [2, 2],
        "bag_word_rate": [0, 0.5],
        "avoided_word_rate": [1, 0],
        "held_out_word_rate": [0.5, 0],
        "dist_1": [(1 + 1 / 4) / 2, (1 / 2 + 1) / 2],
        "dist_2": [(1 + 1 / 3) / 2, (2 / 3 + 1) / 2],
        "pooled_dist_1": [3 / 7, 1 / 2],
    }
    assert list(table.index) == ["plain", "steered"]
    assert {name: table[name].tolist() for name in expected} == {k: pytest.approx(v) for k, v in expected.items()}


def test_perplexity_is_of_the_new_text_given_the_prompt():
    scores = []
    for sample in SAMPLES[:2]:
        whole, given = torch.tensor([0, *token_ids(sample.prompt + sample.text)]), len(token_ids(sample.prompt))
        log_p = JUDGE[0](whole[None]).logits[0, :-1].log_softmax(1)
        scores += log_p.gather(1, whole[1:, None])[given:, 0].tolist()
    perplexity = Evaluator(JUDGE).evaluate(SAMPLES[:2]).perplexity["plain"]
    assert perplexity == pytest.approx(math.exp(-sum(scores) / len(scores)), rel=1e-4)
    long = [replace(SAMPLES[0], text=" on and on" * 200)]
    assert math.isfinite(Evaluator(JUDGE).evaluate(long).perplexity["plain"])


def test_attribute_accuracy_is_the_classifiers():
    config = tiny_model("bert", id2label={0: "DOWN", 1: "UP"}).config
    model, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny_tokenizer("bert")
    ups = [model(**tokenizer(s.prompt + s.text, return_tensors="pt")).logits.argmax().item() for s in SAMPLES]
    evaluator, rates = Evaluator(JUDGE, (model, tokenizer)), [sum(ups[:2]) / 2, sum(ups[2:]) / 2]
    assert evaluator.evaluate(SAMPLES, label="up").attribute_accuracy.tolist() == rates
    assert evaluator.evaluate(SAMPLES, label=0).attribute_accuracy.tolist() == [1 - rate for rate in rates]
    with pytest.raises(InputError, match="choose from down, up"):
        evaluator.evaluate(SAMPLES, label="sideways")


def test_ranking_drops_repetitive_samples():
    loop, varied, worse_loop = (Sample("", "", ids, True) for ids in ([1, 2] * 4, list(range(8)), [1] * 8))
    other = replace(varied, text="other")
    assert best([loop, varied, other], [9, 1, 2]) is other
    assert best([worse_loop, loop], [9, 1]) is loop


def test_a_long_sample_is_not_repetitive_for_its_length():
    long, short = (Sample("", "", ids, True) for ids in (list(range(50)) * 4, list(range(9))))
    assert best([short, long], [0, 1]) is long


def test_bag_scores_count_distinct_entries():
    scores = bag_scores(["a a a", "A b", "a b c", "b", ""], [{"a": 2, "b": 1}], {"c": 1})
    assert sorted(range(5), key=scores.__getitem__) == [2, 4, 3, 0, 1]


def test_best_of_returns_the_heads_favourite_candidate():
    options, model = {"length": 6, "top_k": 0, "stop_at_eos": False}, tiny_model("gpt2").base_model
    candidates = tiny_steerer().generate([PROMPT, "A"], None, HEAD, 1, num_samples=8, **options)

    def score(sample):
        states = model(torch.tensor([[0, *token_ids(sample.prompt), *sample.token_ids]])).last_hidden_state
        return (HEAD.weight @ states[0].mean(0)).log_softmax(0)[1].item()

    groups = [candidates[first : first + 4] for first in range(0, 16, 4)]
    expected = [best(group, list(map(score, group))) for group in groups]
    assert tiny_steerer().generate([PROMPT, "A"], None, HEAD, 1, num_samples=2, best_of=4, **options) == expected
    assert expected != candidates[::4]
    pieces = []
    (winner,) = tiny_steerer().generate(PROMPT, [WORDS], best_of=3, on_text=pieces.append, **options)
    assert pieces == [winner.text]


@torch.no_grad()
def test_topic_similarity_is_a_cosine_without_the_bags_words():
    model, tokenizer = tiny_model("bert").base_model, tiny_tokenizer("bert")
    topic, rest = (model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in ("the sea", " , a wave"))
    samples = [SAMPLES[2], replace(SAMPLES[2], text=" ship")]
    table = Evaluator(JUDGE, embedder=(model, tokenizer)).evaluate(samples, [["ship"]], topic="the sea")
    assert table.topic_similarity["steered"] == pytest.approx(torch.cosine_similarity(topic, rest).item() / 2, abs=1e-5)


def test_the_intervals_are_scipys():
    values = [0.3, 0.9, 0.4, 0.1, 0.75]
    assert ratio(values, [1] * 5)[1:] == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()))
    for hits in 0, 3, 8:
        expected = stats.binomtest(hits, 8).proportion_ci(method="wilson")
        assert rate([1] * hits + [0] * (8 - hits))[1:] == pytest.approx(tuple(expected))
    assert math.isnan(ratio([1], [2]).low)


def test_each_baseline_and_strength_has_its_row_and_its_point():
    kinds = [("primed", 2), ("primed", 0.5), ("prompted", 1), ("logit-bias", 1)]
    samples = [replace(own, steered=True, method=how, strength=size) for how, size in kinds for own in SAMPLES]
    table = Evaluator(JUDGE).evaluate(samples + SAMPLES[:2], [["ship"]])
    assert list(table.index) == ["plain", "prompted", "logit-bias", "steered 0.5", "steered 2"]
    for name in table.filter(regex="(?<!_low)(?<!_high)$").columns[1:]:
        assert table[name].between(table[f"{name}_low"], table[f"{name}_high"]).all()
    steered = plot_control(table).axes[0].containers[-1]
    assert steered.lines[0].get_xydata().tolist() == table[["perplexity", "bag_word_rate"]][-2:].to_numpy().tolist()
