"""A method is one class and one line, and asks of a decoder only what `Decoder` states."""

from types import SimpleNamespace

import pytest
import torch
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, bag_ids, tiny_steerer, token_ids

from lingprobe.cli.main import main
from lingprobe.decoding import Decoder
from lingprobe.steering import steerer
from lingprobe.steering.methods import METHODS, SteeringMethod
from lingprobe.steering.samples import load_samples


class LogitBonus(SteeringMethod):
    def __init__(self, decoder, cache, contexts, attributes, settings):
        asked_for = attributes.bags[attributes.related : len(attributes.bags) - attributes.avoid_last]
        self.bonus = torch.zeros(decoder.vocabulary, device=decoder.device)
        self.bonus[[entry.tokens[0] for bag in asked_for for entry in bag]] = 3.0 * settings.strength

    def iterate(self, steered, plain):
        return -(plain.log_probabilities.exp() * self.bonus).sum(1)

    def next_logits(self, steered, plain):
        return steered.logits + self.bonus, None


@pytest.fixture
def bonus(monkeypatch):
    monkeypatch.setitem(METHODS, "bonus", f"{__name__}:LogitBonus")


@torch.no_grad()
def test_a_new_method_is_chosen_by_its_name(bonus):
    (sample,) = tiny_steerer().generate(PROMPT, [WORDS], method="bonus", strength=1.5, length=8, **GREEDY)
    logits = tiny_model("gpt2")(torch.tensor([[0, *token_ids(PROMPT), *sample.token_ids]])).logits[0, -9:-1]
    plain = logits.argmax(1).tolist()
    logits[:, bag_ids(WORDS)] += 4.5
    assert sample.token_ids == logits.argmax(1).tolist() != plain


def test_the_command_takes_a_new_method(bonus, tiny_folder, tmp_path):
    bag, out = tmp_path / "bag.txt", tmp_path / "out.jsonl"
    bag.write_text("of")
    options = ["--method", "bonus", "--strength", "20", "--length", "4", "--device", "cpu"]
    assert main(["steer", "-M", str(tiny_folder), "-B", str(bag), "--out", str(out), *options]) == 0
    assert tiny_tokenizer().decode(load_samples(out)[1].token_ids) == " of" * 4


@pytest.mark.parametrize(("name", "size"), [("pplm", {"stepsize": 0.05}), ("strength", {}), ("primed", {})])
def test_a_method_asks_a_decoder_only_for_the_protocol(name, size, monkeypatch):
    members = {*Decoder.__annotations__, *(member for member in vars(Decoder) if not member.startswith("_"))}
    run, arguments = steerer.run_requests, (PROMPT, [WORDS], HEAD, 1)

    def run_narrowly(decoder, *others):
        return run(SimpleNamespace(**{member: getattr(decoder, member) for member in members}), *others)

    expected = tiny_steerer().generate(*arguments, length=3, method=name, **size)
    monkeypatch.setattr(steerer, "run_requests", run_narrowly)
    assert tiny_steerer().generate(*arguments, length=3, method=name, **size) == expected
