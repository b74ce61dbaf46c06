"""`strength`: the size of its steps, its budget, its choice of heads, and what it achieves on a real model."""

import math
from statistics import fmean

import pandas
import pytest
import torch
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, tiny_steerer
from torch.testing import assert_close

from lingprobe import AttributeHead, InputError, Steerer, best_heads
from lingprobe.cli.main import main
from lingprobe.steering import generation
from lingprobe.steering.bags import entry_pattern
from lingprobe.steering.methods.strength import fuse_within_budget

PROMPTS = ["In summary", "The connection", "Prior to this", "It has been shown"]
OCEAN = ["ocean", "ship", "harbor", "wave", "sailor", "tide", "island", "coast", "fish", "coral reef"]


@pytest.mark.parametrize("gamma", [0, 1.5])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_a_small_step_lowers_the_loss_by_the_same_in_any_model(family, gamma):
    options = {"strength": 0.02, "num_iterations": 2, "gamma": gamma, "length": 1}
    ((before, after),) = tiny_steerer(family).generate(PROMPT, [WORDS], **options, **GREEDY)[0].loss
    assert before - after == pytest.approx(0.02 * 0.7**2 / 2, rel=0.1)


def test_the_scale_of_a_head_does_not_matter():
    heads = [AttributeHead(HEAD.weight * scale, HEAD.bias) for scale in (1, 64)]
    first, second, plain = (
        tiny_steerer().generate(PROMPT, None, *head, length=12)[0] for head in [(heads[0], 1), (heads[1], 1), ()]
    )
    assert first.token_ids == second.token_ids != plain.token_ids


def test_fusion_keeps_to_its_budget_unless_a_reward_pays():
    torch.manual_seed(0)
    plain, steered = 2 * torch.randn(2, 20, 100)
    log_plain = plain.log_softmax(1)

    def divergences(rewards, budget):
        log_p = fuse_within_budget(steered, plain, log_plain, rewards, budget, most=2).log_softmax(1)
        return (log_p.exp() * (log_p - log_plain)).sum(1)

    assert 0.1 < divergences(None, 0.2).mean() <= divergences(None, 0.2).max() <= 0.2 + 0.02
    assert divergences(50.0 * (steered - plain > 2), 0.2).min() > 1
    assert_close(fuse_within_budget(steered, plain, log_plain, None, math.inf, 2).softmax(1), steered.softmax(1))


@pytest.mark.parametrize("rule", [{"stepsize": 0.1}, {}])
def test_only_the_chosen_heads_change(rule, monkeypatch):
    batches = []
    monkeypatch.setattr(generation, "replayable", lambda step, decoder: batches.append(step.func.__self__) or step)
    tiny_steerer("llama").generate(PROMPT, [WORDS], steer_heads=[(1, 2), "2,3"], length=2, **rule)
    steered, plain = batches[0]._cache.entries[..., 0, :].unbind(2)
    assert (steered != plain).any(3).any(1).tolist() == [[True, False], [False, True]]


def test_heads_are_chosen_on_held_out_training_rows():
    rows = [("pos", "probe", 1, 1, 0.9, 0.2), ("pos", "probe", 2, 1, 0.1, 0.8), ("pos", "probe", 2, None, 1, 1)]
    rows += [("pos", "random", 1, 2, 1, 1), ("depth", "probe", 1, 3, 0.5, 0.5)]
    table = pandas.DataFrame(rows, columns=["task", "condition", "layer", "head", "value", "validation"])
    assert best_heads(table, 2, "pos") == [(2, 1), (1, 1)]
    for arguments, message in [((1,), "which task"), ((3, "pos"), "from 1 to 2"), ((1, "xpos"), "unknown task")]:
        with pytest.raises(InputError, match=message):
            best_heads(table, *arguments)


def test_probe_and_then_steer(tiny_folder, tmp_path, capsys):
    assert main(["probe", "--model", str(tiny_folder), "--tasks", "depth", "--out", str(tmp_path)]) == 0
    steer = ["steer", "-M", str(tiny_folder), "-B", "space", "--length", "4", "--verbosity", "verbose", "--steer-heads"]
    capsys.readouterr()
    outputs = []
    for heads in [str(tmp_path), "--top-heads", "2"], [f"{layer},{head}" for layer, head in best_heads(tmp_path, 2)]:
        assert main(steer + heads) == 0
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1]
    with pytest.raises(InputError, match="probe the model that you steer"):
        tiny_steerer("llama").check(PROMPT, [WORDS], steer_heads=best_heads(tmp_path, 2))


@pytest.fixture(scope="module")
def real(hub):
    return Steerer(hub("distilbert/distilgpt2"))


def rate(samples, entries):
    return fmean(bool(entry_pattern(entries).search(sample.text)) for sample in samples)


def test_a_topic_brings_related_words(real):
    related = real._related_words.related(dict.fromkeys(OCEAN, 1), {"sea": 1})
    assert len({"ships", "boat", "waters", "beach", "shore", "oceans", "islands"} & set(related)) >= 4
    assert not {"sea", *OCEAN} & set(related)
    assert not real._related_words.related(dict.fromkeys(OCEAN[:3], 1), {})


def test_the_start_of_other_words_counts_for_little(real):
    imp, dragon, egg = real._bag_encoder.encode({"imp": 1, "dragon": 1, "egg!": 1}, any_case=False, whole_words=True)
    assert imp.weights[-1] < 0.1 < 0.5 < dragon.weights[-1] < egg.weights[-1] == 1


@pytest.mark.parametrize("bag", [OCEAN, ["black hole", "solar system"]])
def test_the_default_steers_a_real_model(real, bag):
    plain, steered = (
        real.generate(PROMPTS, bags, num_samples=3, length=40, stop_at_eos=False) for bags in (None, [bag])
    )
    assert rate(plain, bag) <= 0.25 <= 0.75 <= rate(steered, bag)
    assert fmean(sample.distinct(2) for sample in steered) > fmean(sample.distinct(2) for sample in plain) - 0.1


def test_avoided_words_go_away(real):
    words, options = ["potato", "potatoes", "sweet potato"], {"num_samples": 12, "length": 30}
    plain, steered = (real.generate("The potato is a kind of", avoid=bags, **options) for bags in (None, [words]))
    assert rate(steered, words) <= 0.1 < 0.5 <= rate(plain, words)
