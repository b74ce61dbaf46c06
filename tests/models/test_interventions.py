import copy
from contextlib import nullcontext
from functools import partial

import pandas
import pytest
import torch
from test_capture import FAMILIES, PATHS, run
from tiny_models import CAUSAL, sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close

from lingprobe import probe
from lingprobe.cli.main import main
from lingprobe.data.conllu import read_conllu
from lingprobe.models.capture import HookPoint, capture
from lingprobe.models.interventions import Head, replacing, run_variants, summed_outputs
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import encode

KEY = ["task", "layer", "head", "metric"]


def projection_of(model, layer):
    """The output projection and its weight as [outputs, heads, head_width]."""
    blocks, name = PATHS.get(model.config.model_type, ("layers", "self_attn.o_proj"))
    projection = model.base_model.get_submodule(f"{blocks}.{layer - 1}.{name}")
    weight = projection.weight.data.T if model.config.model_type == "gpt2" else projection.weight.data
    return projection, weight.unflatten(1, (model.config.num_attention_heads, -1))


def without(model, *heads):
    cut = copy.deepcopy(model)
    for layer, head in heads:
        projection_of(cut, layer)[1][:, head - 1] = 0
    return cut


def own_loss(model, path):
    tokenizer = tiny_tokenizer()
    texts = [torch.tensor([[0, *tokenizer(sentence.text).input_ids]]) for sentence in read_conllu(path)]
    with torch.no_grad():
        total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in texts)
    return float(total) / sum(ids.shape[1] - 1 for ids in texts)


@FAMILIES
def test_ablating_a_head_equals_zeroing_its_part_of_the_output_projection(family):
    model, tokenizer, sentences = tiny_model(family), tiny_tokenizer(family), sample_sentences()[:5]
    expected, text = run(without(model, (1, 2)), tokenizer, sentences)
    opened = open_model((model, tokenizer), with_loss=True)
    with replacing(opened.spec, Head(1, 2), torch.zeros(())):
        ablated = capture(opened.network, opened.spec, text, [0, 1, 2])
    assert_close((ablated.layers, ablated.heads[:, 1]), (expected.layers, expected.heads[:, 1]))
    assert not ablated.heads[:, 0, 1].any()
    assert not torch.allclose(ablated.layers, run(model, tokenizer, sentences)[0].layers)
    assert (opened.loss is not None) == (family in CAUSAL)


@FAMILIES
def test_variants_reuse_the_layers_below_the_cut(family):
    model, tokenizer, sentences = tiny_model(family), tiny_tokenizer(family), sample_sentences()[:5]
    opened, calls = open_model((model, tokenizer), with_loss=True), []
    opened.spec.projections[1].register_forward_hook(lambda *arguments: calls.append(1))
    edits = [lambda batch, head=head: replacing(opened.spec, Head(2, head), torch.zeros(())) for head in (1, 3)]
    text = encode(sentences, tokenizer, opened.spec, "mean")
    found = run_variants(
        opened, text, [*edits, lambda batch: nullcontext()], 2, [HookPoint(2)], opened.loss, lambda rows: None
    )
    assert len(calls) == 1
    for layers, changed in zip(found.layers.unbind(1), [[(2, 1)], [(2, 3)], []], strict=True):
        assert_close(layers, run(without(model, *changed), tokenizer, sentences, "mean", [2])[0].layers)


def test_one_run_reports_intact_ablated_and_the_difference(treebank):
    model, options = tiny_model("gpt2", max_position_embeddings=256), {"tasks": "pos,depth", "l2": 0.01}
    cut = without(model, (2, 1), (2, 3))
    table = probe((model, tiny_tokenizer()), *treebank, ablate=["2,3", (2, 1)], **options).table.fillna({"head": 0})
    rows = {name: own.set_index(KEY) for name, own in table.groupby("condition")}
    intact, ablated = rows["probe"], rows["ablate:2,1+2,3"].drop("lm-loss", level="task")
    expected = probe((cut, tiny_tokenizer()), *treebank, **options).table.query("condition == 'probe'")
    layers = ablated.query("head == 0")
    assert layers.value.tolist() == pytest.approx(expected[expected["head"].isna()].value.tolist(), abs=1e-6)
    assert ablated.change.tolist() == pytest.approx((ablated.value - intact.value).tolist())
    untouched = ablated.query("layer < 2 or head == 2")
    assert not untouched[["change", "change_ci_low", "change_ci_high"]].any(axis=None)
    assert ablated.value["pos", 2, 1, "accuracy"] == rows["majority"].value.iloc[0]
    top = ablated.loc["depth", 2, 0, "r2"]
    assert 0 < top.change_ci_high - top.change_ci_low < top.ci_high - top.ci_low  # pairing narrows it
    losses = table.query("task == 'lm-loss'")
    assert losses.value.tolist() == pytest.approx([own_loss(own, treebank[1]) for own in (model, cut)], rel=1e-5)
    assert losses.change.iloc[1] == pytest.approx(losses.value.diff().iloc[1])


def test_mean_ablation_uses_the_mean_over_training_tokens(treebank):
    model, tokenizer = tiny_model("gpt2", max_position_embeddings=256), tiny_tokenizer()
    seen, sentences = [], read_conllu(treebank[0])
    with projection_of(model, 1)[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0])), torch.no_grad():
        for sentence in sentences:
            model(torch.tensor([[0, *tokenizer(sentence.text).input_ids]]))
    mean, opened = torch.cat(seen).mean(0).view(3, -1), open_model((model, tokenizer))
    text = encode(sentences, tokenizer, opened.spec, "last")
    tokens = sum(len(window.token_ids) for window in text.windows)
    assert_close(summed_outputs(opened, text.windows, [1], lambda rows: None).view_as(mean).float() / tokens, mean)
    cut = without(model, (1, 2))
    projection_of(cut, 1)[0].bias.data += projection_of(model, 1)[1][:, 1] @ mean[1]
    table = probe((model, tokenizer), *treebank, "depth", ablate=(1, 2), ablate_mode="mean", heads=False).table
    assert table.value.iloc[-1] == pytest.approx(own_loss(cut, treebank[1]), rel=1e-5)


def test_the_sweep(tiny_folder, treebank, tmp_path, capsys):
    files = f"--model {tiny_folder} --data {treebank[0]} --test {treebank[1]} --out {tmp_path}"
    assert main(["probe", *files.split(), "--tasks", "pos", "--struct", "--epochs", "5", "--ablate", "all"]) == 0
    assert "Change without each head: pos, accuracy % at layer 2" in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == {"pos.png", "structure.png", "lm-loss.png"}
    table = pandas.read_csv(tmp_path / "results.csv")
    assert not table.duplicated([*KEY, "condition"]).any()
    assert table.query("condition == 'ablate:each'").groupby(["task", "metric"]).size().tolist() == [6] * 7


def test_the_sweep_applies_the_intact_probes_to_the_ablated_model(treebank, monkeypatch):
    model, tokenizer = tiny_model("llama", max_position_embeddings=256), tiny_tokenizer()
    report = probe((model, tokenizer), *treebank, "pos", heads=False, ablate="all")
    tags = [word.upos for sentence in read_conllu(treebank[1]) for word in sentence.words]
    monkeypatch.setattr("lingprobe.models.identity.Signature.matches", lambda *_, **__: True)
    apply = partial(report.probes.apply, data=treebank[1], layer=2)
    intact = (apply(model=(model, tokenizer)).pos == tags).mean()
    for head in ((1, 4), (2, 1)):
        cut = without(model, head)
        assert report.causal_grid("pos").at[head] == pytest.approx(
            (apply(model=(cut, tokenizer)).pos == tags).mean() - intact
        )
        change = own_loss(cut, treebank[1]) - own_loss(model, treebank[1])
        assert report.causal_grid("lm-loss").at[head] == pytest.approx(change, abs=1e-5)


def test_an_encoder_has_no_loss_and_says_so(treebank):
    report = probe((tiny_model("bert"), tiny_tokenizer("bert")), *treebank, "depth", ablate=["all", "1,1"])
    report.show()
    assert set(report.table.task) == {"depth"}
    assert any("no next-token loss" in note for note in report.notes)
