"""Steering by a probe's direction."""

from dataclasses import replace

import pytest
import torch
from tiny_models import tiny_model
from tiny_steering import GREEDY, HEAD, PROMPT, WORDS, tiny_steerer, token_ids

from lingprobe import Direction, InputError
from lingprobe.models.identity import decoder_signature
from lingprobe.steering import generation
from lingprobe.steering.attributes import CALIBRATION_TEXT


def direction(layer=1, heads=(), width=24, spread=1.0):
    lead = (len(heads),) if heads else ()
    vector = torch.nn.functional.normalize(
        torch.randn(*lead, width, generator=torch.Generator().manual_seed(0)), dim=-1
    )
    sizes = torch.full(lead, spread), torch.zeros(*lead, 2), torch.ones(lead)
    return Direction(vector, layer, *sizes, heads=heads, site="heads" if heads else "residual")


@torch.no_grad()
def with_a_hook(tokens, vector):
    """The model's own log-probabilities, with the vector added after the first block at all positions but 0."""
    model, later = tiny_model("gpt2"), (torch.arange(len(tokens)) > 0)[:, None]
    with model.transformer.h[0].register_forward_hook(lambda module, inputs, output: output + later * vector):
        return model(torch.tensor([tokens])).logits[0].log_softmax(1)


def added(own, strength=1):
    return tiny_steerer()._direction_scaler.vectors([(own, 1)], strength)


@pytest.mark.parametrize("strength", [1, -1])
@pytest.mark.parametrize("spread", [0.01, 1, 30])
def test_strength_one_has_the_same_divergence_whatever_the_units(spread, strength):
    (vector,) = added(own := direction(spread=spread), strength).values()
    tokens = [0, *token_ids(CALIBRATION_TEXT)][:32]
    moved, plain = with_a_hook(tokens, vector)[1:], with_a_hook(tokens, 0)[1:]
    assert (moved.exp() * (moved - plain)).sum(1).mean() == pytest.approx(0.3, rel=0.35)
    assert torch.cosine_similarity(vector, own.vector, 0) == pytest.approx(strength)


def test_the_direction_is_added_at_its_layer():
    (sample,) = tiny_steerer().generate(PROMPT, direction=(own := direction()), length=1, push=True, **GREEDY)
    tokens, (vector,) = [0, *token_ids(PROMPT)], added(own).values()
    moved, plain = 1.7 * with_a_hook(tokens, 1.45 * vector)[-1], with_a_hook(tokens, 0)[-1]
    moved[tokens[-1]] -= 0.5
    moved = moved.log_softmax(0)
    assert sample.token_ids == [moved.argmax().item()]
    assert sample.push == pytest.approx([(moved - plain)[moved.argmax()].item()], abs=1e-3)


def test_a_direction_alone_takes_one_row_for_each_sample(monkeypatch):
    batches = []
    monkeypatch.setattr(generation, "replayable", lambda step, decoder: batches.append(step.func.__self__) or step)
    samples = tiny_steerer().generate(PROMPT, direction=direction(), length=2, num_samples=3)
    assert (len(batches[0]._cache.lengths), samples[0].steered, samples[0].push) == (3, True, [])


def test_each_head_moves_by_its_own_spread():
    count = tiny_model("gpt2").config.n_head
    own = replace(direction(2, ((2, 2), (1, 1)), 24 // count), spread=torch.tensor([3.0, 1.0]))
    first, second = (added(own)["heads", layer].view(count, -1).norm(dim=1) for layer in (1, 2))
    assert (second / first[0]).tolist() == pytest.approx([0, 3] + [0] * (count - 2))
    assert not first[1:].any()


def test_weights_files_and_other_attributes(tmp_path):
    def tokens(*attributes, **options):
        return tiny_steerer().generate(PROMPT, *attributes, length=8, stop_at_eos=False, **options)[0].token_ids

    (own := direction()).save(file := tmp_path / "own.safetensors")
    assert tokens(direction=file, strength=-1) == tokens(direction=(own, -1)) != tokens(direction=own)
    assert tokens(direction=[(own, 0.5), (own, 0.5)]) == tokens(direction=own)
    assert tokens(direction=own, strength=0) == tokens()
    everything = [WORDS], HEAD, 1
    assert tokens(*everything, direction=(own, 0)) == tokens(*everything) != tokens(*everything, direction=own)
    assert tokens([WORDS], direction=own, strength=-1) == tokens([WORDS], direction=(own, -1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": direction(layer=3)}, "at layer 3"),
        ({"direction": direction(width=5)}, "5 wide"),
        ({"direction": direction(heads=((1, 99),))}, "head 1,99"),
        ({"direction": direction(spread=0.0)}, "does not move"),
        ({"direction": torch.ones(24)}, "takes a Direction"),
        ({"direction": (direction(), float("nan"))}, "finite"),
        ({"direction": direction(), "stepsize": 0.1}, "takes no steps"),
    ],
)
def test_a_direction_that_does_not_fit_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        tiny_steerer().check(PROMPT, length=2, **options)


def test_a_direction_from_another_model_is_refused():
    foreign = replace(direction(), signature=decoder_signature(tiny_steerer("llama")._decoder), model="other")
    with pytest.raises(InputError, match="from another model, other"):
        tiny_steerer().check(PROMPT, direction=foreign, length=2)
