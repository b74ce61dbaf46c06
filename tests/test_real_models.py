"""Pretrained models. Tests on the treebank skip without LINGPROBE_SHARED."""

import json
from dataclasses import replace

import pytest
import torch
from oracles import assert_ridge_optimal, assert_softmax_optimal
from tiny_models import sample_sentences

from bench import original_script
from lingprobe import RidgeProbe, SoftmaxProbe, defaults, probe
from lingprobe.data.conllu import read_conllu
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import encode
from lingprobe_kernels import backends

GPT2 = "openai-community/gpt2"
HARD_HEADS = [(8, 3), (6, 2), (7, 10), (4, 1)]


@pytest.fixture(scope="module")
def gpt2(hub):
    """Layer 8, the four worst-conditioned heads, tags and depths, for some 3,000 words of the sample."""
    model = open_model(hub(GPT2), "cpu")
    text = encode(sample_sentences()[::6], model.tokenizer, model.spec, "last")
    activations = capture(model.network, model.spec, text, range(9))
    heads = torch.stack([activations.heads[:, layer - 1, head - 1] for layer, head in HARD_HEADS], dim=1)
    tags = sorted({source.word.upos for source in text.sources})
    labels = torch.tensor([tags.index(source.word.upos) for source in text.sources])
    return activations.layers[:, 8:], heads, labels, torch.tensor([source.word.depth for source in text.sources])


@pytest.mark.exhaustive_in_interpreter
def test_real_activations_reach_the_optimum(gpt2, backend, device, quick_interpreter):
    layer, heads, labels, depths = gpt2
    if backend == "triton" and device.type == "cpu":  # the interpreter takes milliseconds per tile
        layer, heads, labels, depths = layer[:256, :, :192], heads[:256, :2], labels[:256], depths[:256]
    labels = labels.unique(return_inverse=True)[1]
    for X, l2 in ((heads, 1e-3), (layer, 1e-2)):
        assert_softmax_optimal(X, labels, SoftmaxProbe(l2, backend).fit(X.to(device), labels))
        assert_ridge_optimal(X, depths, RidgeProbe(l2, backend).fit(X.to(device), depths))


@pytest.mark.exhaustive
def test_the_tensor_cores_rounding_still_converges(gpt2, monkeypatch):
    """The Triton kernels' arithmetic, emulated in torch on more rows than the interpreter can take."""

    def rounded_xent(design, labels, weights, cells, row_weights):
        x, slopes = design.values[cells].half().float(), weights[..., :-1]
        high = slopes.half().float()
        logits = x @ (high + (slopes - high).half().float()).mT + weights[:, None, :, -1]
        truth = torch.nn.functional.one_hot(labels, weights.shape[1])
        residuals = logits.softmax(2) - truth
        gradient = torch.cat([(residuals * 1024).half().float().mT @ x / 1024, residuals.sum(1)[..., None]], dim=2)
        return -(logits.log_softmax(2) * truth).sum(2).double().mean(1), gradient / len(labels)

    emulated = replace(backends._assembled("torch"), softmax_xent=rounded_xent)
    monkeypatch.setattr(backends, "_assembled", lambda name: emulated)
    _, heads, labels, _ = gpt2
    assert_softmax_optimal(heads, labels, SoftmaxProbe(1e-5, "torch").fit(heads, labels))


@pytest.mark.parametrize("deepest", [1, pytest.param(12, marks=pytest.mark.exhaustive)])
def test_gpt2_on_ewt_reproduces_the_independent_scores(hub, shared, deepest):
    expected = json.loads((shared / "expected/gpt2-ewt.json").read_text())
    data, test = (shared / f"data/ud/en_ewt-ud-{part}.conllu" for part in ("dev", "test"))
    cells = [cell for cell in expected["cells"] if cell["layer"] <= deepest]
    layers = [cell["layer"] for cell in cells]
    table = probe(hub(GPT2), data, test, ["pos", "depth"], layers=layers, l2=expected["l2"]).table
    assert (set(table.train_rows), set(table.test_rows)) == ({expected["train_words"]}, {expected["test_words"]})
    assert table.converged.all()
    values = table.fillna({"head": 0}).query("condition == 'probe'").set_index(["metric", "layer", "head"]).value
    for cell in cells:
        for task, metric in (("pos", "accuracy"), ("depth", "r2")):
            assert values[metric, cell["layer"], cell["head"] or 0] == pytest.approx(cell[task], abs=0.003)


@pytest.mark.parametrize("name", [GPT2, "google-bert/bert-base-multilingual-cased"])
@pytest.mark.parametrize("part", ["dev", "test"])
def test_chinese_aligns_with_no_word_lost(hub, shared, name, part):
    sentences = read_conllu(shared / f"data/ud/zh_gsdsimp-ud-{part}.conllu")
    model, words = open_model(hub(name), "cpu"), [word for sentence in sentences for word in sentence.words]
    text = encode(sentences, model.tokenizer, model.spec, "mean")
    assert ([source.word for source in text.sources], text.words_without_tokens) == (words, 0)
    for token_ids, rows, spans in text.windows:
        for row, span in zip(rows, spans, strict=True):
            spelled = model.tokenizer.decode(token_ids[span.start : span.stop]).replace(" ", "").removeprefix("##")
            assert words[row].form.replace(" ", "") in spelled or "[UNK]" in spelled


@pytest.mark.exhaustive
def test_the_original_script_sees_the_same_rows_and_scores(hub, shared, english_spacy, tmp_path, monkeypatch):
    hub(GPT2)
    environment, checkpoint = original_script.prepare_example(tmp_path, steps=10)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    script = shared / "originals/ling_probe.py"
    rows, scores = original_script.run_original(script, checkpoint, defaults.SEQUENCES, "--ablate", "2,1")
    assert rows.equals(original_script.own_rows(checkpoint, defaults.SEQUENCES))
    own = original_script.own_scores(checkpoint, original_script.scripts_penalty(rows), "--ablate", "2,1")
    assert (own - scores).abs().max(axis=None) < 0.02
