"""Pretrained models. Tests on the treebank skip without LINGPROBE_SHARED."""

import json
from dataclasses import replace

import pytest
import torch
from test_solvers import assert_ridge_optimal, assert_softmax_optimal
from tiny_models import sample_sentences

from lingprobe import RidgeProbe, SoftmaxProbe, probe
from lingprobe.models.capture import capture
from lingprobe.models.encoding import encode
from lingprobe.models.language_model import open_model
from lingprobe_kernels import backends

GPT2 = "openai-community/gpt2"
HARD_HEADS = [(8, 3), (6, 2), (7, 10), (4, 1)]


@pytest.fixture(scope="module")
def gpt2(hub):
    """Layer 8, the four worst-conditioned heads, tags and depths, for some 3,000 words of the sample."""
    model = open_model(hub(GPT2), "cpu")
    text = encode(sample_sentences()[::6], model.tokenizer, model.anatomy, "last")
    activations = capture(model.network, model.anatomy, text, range(9))
    heads = torch.stack([activations.heads[:, layer - 1, head - 1] for layer, head in HARD_HEADS], dim=1)
    tags = sorted({source.word.upos for source in text.sources})
    labels = torch.tensor([tags.index(source.word.upos) for source in text.sources])
    return activations.layers[:, 8:], heads, labels, torch.tensor([source.word.depth for source in text.sources])


def test_real_activations_reach_the_optimum(gpt2, backend, device):
    layer, heads, labels, depths = gpt2
    if backend == "triton" and device.type == "cpu":  # the interpreter takes milliseconds per tile
        layer, heads, labels, depths = layer[:256, :, :192], heads[:256, :2], labels[:256], depths[:256]
    labels = labels.unique(return_inverse=True)[1]
    for X, l2 in ((heads, 1e-3), (layer, 1e-2)):
        assert_softmax_optimal(X, labels, SoftmaxProbe(l2, backend).fit(X.to(device), labels))
        assert_ridge_optimal(X, depths, RidgeProbe(l2, backend).fit(X.to(device), depths))


def test_the_tensor_cores_rounding_still_converges(gpt2, monkeypatch):
    """The Triton kernels' arithmetic, emulated in torch on more rows than the interpreter can take."""

    def rounded_xent(features, labels, weights, cells):
        x, slopes = features[cells].half().float(), weights[..., :-1]
        high = slopes.half().float()
        logits = x @ (high + (slopes - high).half().float()).mT + weights[:, None, :, -1]
        truth = torch.nn.functional.one_hot(labels, weights.shape[1])
        residuals = logits.softmax(2) - truth
        gradient = torch.cat([(residuals * 1024).half().float().mT @ x / 1024, residuals.sum(1)[..., None]], dim=2)
        return -(logits.log_softmax(2) * truth).sum(2).double().mean(1), gradient / len(labels)

    emulated = replace(backends._TORCH, softmax_xent=rounded_xent)
    monkeypatch.setattr(backends, "_TORCH", emulated)
    _, heads, labels, _ = gpt2
    assert_softmax_optimal(heads, labels, SoftmaxProbe(1e-5, "torch").fit(heads, labels))


def test_gpt2_on_ewt_reproduces_the_independent_scores(hub, shared):
    expected = json.loads((shared / "expected/gpt2-ewt.json").read_text())
    data, test = (shared / f"data/ud/en_ewt-ud-{part}.conllu" for part in ("dev", "test"))
    layers = [cell["layer"] for cell in expected["cells"]]
    table = probe(hub(GPT2), data, test, ["pos", "depth"], layers=layers, l2=expected["l2"]).table
    assert (set(table.train_rows), set(table.test_rows)) == ({expected["train_words"]}, {expected["test_words"]})
    assert table.converged.all()
    values = table.fillna({"head": 0}).query("condition == 'probe'").set_index(["metric", "layer", "head"]).value
    for cell in expected["cells"]:
        for task, metric in (("pos", "accuracy"), ("depth", "r2")):
            assert values[metric, cell["layer"], cell["head"] or 0] == pytest.approx(cell[task], abs=0.003)
