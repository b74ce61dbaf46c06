import pytest
import torch
from tiny_models import CAUSAL, tiny_model, tiny_tokenizer
from tiny_steering import HEAD, OTHER_WORDS, PROMPT, WORDS, tiny_steerer

from lingprobe import Steerer
from lingprobe.decoding import replay
from lingprobe_kernels.cpu.op_graph import OpGraph

WAYS = {
    "published": {"bag_of_words": [WORDS], "stepsize": 0.05, "window_length": 3, "window": "recent", "grad_length": 6},
    "looking ahead": {"discrim": HEAD, "class_label": "b", "stepsize": 0.05, "horizon_length": 2},
    "strength": {
        "bag_of_words": [[*WORDS, "the old river"]],
        "avoid": [OTHER_WORDS],
        "discrim": HEAD,
        "class_label": 0,
    },
    "plain": {"top_p": 0.8, "top_k": 0, "repetition_penalty": 1.3},
}


def recorded(step, most_bytes=2**20):
    graph = OpGraph(most_bytes)
    with graph.recording():
        step()
    return graph


def test_a_graph_does_what_the_step_would():
    def run(replayed):
        state = torch.linspace(-1, 1, 6).view(2, 3)

        def step():
            leaf = state.clone().requires_grad_()
            loss = (torch.nn.functional.layer_norm(leaf, (3,)).sin() * torch.tensor([1.0, 2.0, 3.0]).mul_(2)).sum()
            (gradient,) = torch.autograd.grad(loss, leaf)
            state.sub_(gradient.T.clone().t_() * 0.1).add_(state.topk(1).values, alpha=0.01)

        repeat = recorded(step).play if replayed else step() or step
        for _ in range(4):
            repeat()
        return state

    assert torch.equal(run(replayed=True), run(replayed=False))


@pytest.mark.parametrize(
    "step", [lambda x: x.sum().item(), lambda x: x[x > 0], torch.rand_like, lambda x: x.repeat(10**6)]
)
def test_a_step_that_cannot_be_repeated_or_kept_is_not(step):
    assert recorded(lambda: torch.ones(3) + 1).usable
    assert not recorded(lambda: step(torch.ones(3))).usable


@pytest.mark.parametrize(
    ("family", "way", "backend"),
    [
        *((family, "published", "numba") for family in CAUSAL),
        *(("gpt2", way, b) for way in WAYS for b in ("numba", "torch")),
    ],
)
def test_replayed_steering_is_bit_for_bit_the_same(family, way, backend, monkeypatch):
    plays, play = [], OpGraph.play
    monkeypatch.setattr(OpGraph, "play", lambda graph: plays.append(play(graph)))

    def generate():
        options = {"length": 10, "num_samples": 2, "stop_at_eos": False} | WAYS[way]
        return tiny_steerer(family, backend).generate([PROMPT, ""], **options)

    replayed = generate()
    assert len(plays) >= 6
    plays.clear()
    monkeypatch.setattr(replay, "_MAX_OP_GRAPH_BYTES", 0)
    assert (replayed, plays) == (generate(), [])


def test_a_users_hook_runs_at_every_token():
    model, calls = tiny_model("gpt2"), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(None))
    steerer = Steerer(model, tiny_tokenizer())
    steerer.check(PROMPT, length=9)
    calls.clear()
    steerer.generate(PROMPT, length=9, stop_at_eos=False)
    assert len(calls) == 9


def test_a_step_that_reads_values_as_a_list_is_not_replayed():
    state = torch.ones(2)
    assert not recorded(lambda: state.add_(state.tolist()[0])).usable
