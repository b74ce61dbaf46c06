"""Studies of models whose layers have no heads, or different ones."""

import pytest
import torch
from tiny_models import sample_sentences
from tiny_models import tiny_tokenizer as byte_tokenizer
from torch.testing import assert_close

from bench.sweep.tiny import tiny_model
from lingprobe import InputError, probe
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model
from lingprobe.models.spec import find_model_spec
from lingprobe.models.tokenization import encode


def test_a_state_space_model_gives_layers_and_says_why_no_heads(treebank):
    pair = tiny_model("mamba", vocab_size=600, num_hidden_layers=2), byte_tokenizer()
    report = probe(pair, treebank[1], tasks="depth", resamples=0)
    assert report.table["head"].isna().all()
    assert set(report.table["layer"].dropna()) == {0, 1, 2}
    assert any("the model has no attention" in note for note in report.notes)
    with pytest.raises(InputError, match="no head to ablate or patch: the model has no attention"):
        probe(pair, treebank[1], ablate="all")


def test_a_hybrid_has_heads_only_where_it_attends(treebank):
    pair = tiny_model("lfm2", vocab_size=600), byte_tokenizer()
    table = probe(pair, treebank[1], tasks="depth", resamples=0, ablate="all", ablate_mode="mean").table
    for condition in "probe", "ablate:each":
        rows = table[(table["condition"] == condition) & table["head"].notna()]
        assert set(zip(rows["layer"], rows["head"], strict=True)) == {(k, h) for k in (2, 4) for h in range(1, 5)}
    with pytest.raises(InputError, match="no head 3,1: the model has no attention in layers 1, 3"):
        probe(pair, treebank[1], ablate="3,1")


@pytest.mark.parametrize(
    ("family", "options", "shapes"),
    [
        ("gemma4_text", {"vocab_size_per_layer_input": 600}, [(4, 16), (4, 32)]),
        pytest.param(
            "laguna", {"num_attention_heads_per_layer": [2, 4, 2, 4]}, [(2, 16), (4, 16)], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_layers_with_different_heads_score_as_they_do_alone(family, options, shapes, treebank):
    pair = tiny_model(family, vocab_size=600, **options), byte_tokenizer()
    opened, settings = open_model(pair), {"tasks": "depth", "resamples": 0, "l2": 0.1}
    layers = {shape: layer for layer, shape in opened.spec.head_shapes.items()}
    assert sorted(layers) == shapes
    report = probe(pair, treebank[1], **settings)
    text = encode(sample_sentences()[:2], opened.tokenizer, opened.spec, "last")
    for (count, width), layer in layers.items():
        alone = probe(pair, treebank[1], **settings, layers=[layer])
        scores = [torch.tensor(own.grid("depth").loc[layer].dropna().to_numpy(float)) for own in (report, alone)]
        assert len(scores[0]) == count
        assert_close(*scores, rtol=0, atol=1e-4)
        labels = [own.probes.apply(data=treebank[1], layer=layer, head=count, model=pair) for own in (report, alone)]
        assert labels[0]["depth"].to_numpy() == pytest.approx(labels[1]["depth"].to_numpy(), abs=1e-3)
        heads = capture(opened.network, opened.spec, text, [layer]).heads[:, 0]
        assert heads[:, :count, :width].count_nonzero() == heads.count_nonzero() == len(heads) * count * width


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_the_mlp_is_found_beside_a_recurrent_layer_or_other_maps(family):
    model = tiny_model(family, **({"use_double_wide_mlp": False} if "gemma" in family else {}))
    assert find_model_spec(model.model).down_projections == [block.mlp.down_proj for block in model.model.layers]
