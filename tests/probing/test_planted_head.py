"""A hand-built model in which one head alone carries what decides an ambiguous word's tag."""

import random

import pytest
import torch
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lingprobe import probe

FILLERS = [f"w{number}" for number in range(20)]
VOCABULARY = ["<|endoftext|>", "the", "to", "run", "walk", *FILLERS]
PLANTED = (1, 2)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """ "run" and "walk" are nouns after "the" and verbs after "to". Those two differ in one direction alone."""
    draw, blocks = random.Random(0), []
    for _ in range(900):
        cue, tag = draw.choice([("the", "NOUN"), ("to", "VERB")])
        words = [(cue, "X"), *((word, "X") for word in draw.sample(FILLERS, 2)), (draw.choice(["run", "walk"]), tag)]
        blocks.append("".join(f"{i}\t{w}\t_\t{t}\t_\t_\t_\t_\t_\t_\n" for i, (w, t) in enumerate(words, 1)))
    (path := tmp_path_factory.mktemp("planted") / "cues.conllu").write_text("\n".join(blocks))
    splitter = Tokenizer(models.WordLevel({word: number for number, word in enumerate(VOCABULARY)}, VOCABULARY[0]))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = tiny_model("llama", num_key_value_heads=4)
    for name, weight in model.state_dict().items():
        # Direction 0 holds the cue and direction 1 what the planted head makes of it. Nothing else uses them.
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:2] = 0
        elif weight.ndim == 2:
            weight[:, :2] = 0
    embeddings, attention = model.model.embed_tokens.weight.data, model.model.layers[0].self_attn
    embeddings[2] = embeddings[1]
    embeddings[1:3, 0] = torch.tensor([1.0, -1.0])
    attention.q_proj.weight.data[6:12] = attention.v_proj.weight.data[6] = attention.o_proj.weight.data[:, 6] = 0
    attention.v_proj.weight.data[6, 0] = attention.o_proj.weight.data[1, 6] = 1
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=splitter)
    options = {"ablate": ["all", PLANTED], "patch": [PLANTED, (1, 3)], "controls": True}
    return probe((model, tokenizer), path, tasks="pos-ambiguous", **options)


def rows(report, condition, metric="accuracy"):
    chosen = report.table[(report.table.condition == condition) & (report.table.metric == metric)]
    return chosen.fillna({"head": 0}).set_index(["layer", "head"])


def test_the_signal_is_found_in_the_planted_head_and_no_other(report):
    best = report.best_heads("pos-ambiguous")
    assert best[best.beats_baseline][["layer", "head", "value"]].to_numpy().tolist() == [[*PLANTED, 1]]
    assert tuple(best.iloc[0][["layer", "head"]]) == PLANTED
    assert rows(report, "probe").query("head == 0").beats_baseline.tolist() == [False, True, True]


def test_ablating_it_removes_the_signal_from_later_layers(report):
    top = rows(report, "ablate:1,2").loc[2, 0]
    assert top.change_ci_high < -0.35
    assert top.ci_low < 0.5  # no better than a guess
    changes = report.causal_grid("pos-ambiguous").stack()
    assert changes.pop(PLANTED) < -0.35
    assert changes.min() > -0.05


def test_patching_it_flips_the_tag(report, capsys):
    flips = {name: rows(report, name, "flip_rate") for name in ("patch:1,2", "patch-control:1,2", "patch:1,3")}
    assert {name: own.value.tolist() for name, own in flips.items()} == {
        "patch:1,2": [1, 1],
        "patch-control:1,2": [0, 0],
        "patch:1,3": [0, 0],
    }
    assert flips["patch:1,2"].change_ci_low.tolist() == [1, 1]
    report.show()
    printed = capsys.readouterr().out
    assert all(heading in printed for heading in ("Controls: pos-ambiguous", "Ablating 1,2", "Patching 1,2"))


def test_its_labels_compress_and_no_other_heads_do(report):
    compression = rows(report, "online-code", "compression").query("head > 0").value
    assert compression.pop(PLANTED) > 5
    assert compression.max() < 1.02
