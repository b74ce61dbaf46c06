"""What a sample says of each of its tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import VOCABULARY, tiny_model
from tiny_steering import GREEDY, PROMPT, WORDS, tiny_steerer, token_ids

from lingprobe.steering import generation

RULES = pytest.mark.parametrize("rule", [{"strength": 2}, {"stepsize": 0.3, "gm_scale": 0.7}])


@RULES
def test_the_push_is_the_log_ratio_of_the_fused_and_the_plain_model(rule, monkeypatch):
    fused, choose = [], generation.next_tokens

    def watched(steered, plain, *others):
        fused.append((steered if plain is None else 0.7 * steered + 0.3 * plain)[0].log_softmax(0))
        return choose(steered, plain, *others)

    monkeypatch.setattr(generation, "next_tokens", watched)
    monkeypatch.setattr(generation, "replayable", lambda step, decoder: step)  # a replay would skip the watcher
    (sample,) = tiny_steerer().generate(PROMPT, [WORDS], length=8, stop_at_eos=False, **rule)
    with torch.no_grad():
        plain = tiny_model("gpt2")(torch.tensor([[0, *token_ids(PROMPT), *sample.token_ids]])).logits[0, -9:-1]
    ratios = torch.stack(fused) - plain.log_softmax(1)
    assert sample.push == pytest.approx(ratios[range(8), sample.token_ids].tolist(), abs=1e-4)
    assert max(sample.push) > 0.1


def test_no_step_is_no_push():
    (still,), (plain,) = (
        tiny_steerer().generate(PROMPT, bag, length=4, stepsize=0, **GREEDY) for bag in ([WORDS], None)
    )
    assert (still.push, plain.push) == (pytest.approx([0] * 4, abs=1e-5), [])
    assert "".join(plain.pieces) == plain.text


def pieces(tokens):
    steerer = tiny_steerer()
    return steerer._bag_encoder.pieces(
        [0], tokens, steerer.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    )


def test_a_character_of_several_tokens_goes_to_the_last():
    assert pieces(token_ids(" of海 the")) == [" of", "", "", "海", " the"]


@given(st.lists(st.integers(0, VOCABULARY - 1), max_size=12))
def test_the_pieces_spell_the_text(tokens):
    assert ("".join(pieces(tokens)), len(pieces(tokens))) == (tiny_steerer().tokenizer.decode(tokens), len(tokens))
