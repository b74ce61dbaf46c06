"""Attribute heads: their files, their training, and the built-in ones."""

import json

import pytest
import safetensors.torch
import torch
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from tiny_steering import HEAD, PROMPT, tiny_steerer, token_ids
from torch.testing import assert_close

from lingprobe import AttributeHead, InputError, SoftmaxProbe, Steerer, train_head
from lingprobe.cli.main import main
from lingprobe.data.labelled import read_labelled
from lingprobe.decoding.model import open_causal_model
from lingprobe.steering.classifier import head_for, text_states

STATE = {"mlp.weight": HEAD.weight, "mlp.bias": HEAD.bias}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    path = tmp_path_factory.mktemp("labelled") / "cases.tsv"
    texts = [sentence.text[:60].strip() for sentence in sample_sentences()[:90]]
    path.write_text("".join(f"soft\t{text.lower()}\nloud\t{text.upper()}\n" for text in texts))
    return path


def tiny_pair(**overrides):
    return tiny_model("gpt2", **overrides), tiny_tokenizer()


def own_states(model, tokens):
    return model.base_model(torch.tensor([[0, *tokens]])).last_hidden_state[0].detach()


def test_a_head_is_the_probe_of_mean_states(labelled):
    head, rows = train_head(tiny_pair(), labelled, l2=0.01, classes=["soft", "loud"]), read_labelled(labelled)
    model = tiny_model("gpt2")
    states = torch.stack([own_states(model, token_ids(row.text)).mean(0) for row in rows])
    probe = SoftmaxProbe(0.01).fit(states, [int(row.label == "loud") for row in rows])
    assert_close((states @ head.weight.T + head.bias).softmax(1), probe.predict_proba(states), rtol=0, atol=5e-3)
    assert head.accuracy > 0.8


def test_the_accuracy_is_on_unseen_texts(tmp_path):
    labels = torch.randint(2, (30,), generator=torch.Generator().manual_seed(0)).tolist()
    lines = [f"{label}\t{sentence.text[:50]}\n" for label, sentence in zip(labels, sample_sentences(), strict=False)]
    (tmp_path / "noise.tsv").write_text("".join(lines * 3))
    data = tmp_path / "noise.tsv"
    with pytest.warns(UserWarning, match="also occur in training"):
        on_seen_texts = train_head(tiny_pair(), data, data, l2=1e-5).accuracy
    assert train_head(tiny_pair(), data, l2=1e-5).accuracy < 0.9 < on_seen_texts


def test_a_long_text_is_read_in_pieces():
    tokens, model = token_ids(PROMPT * 30), tiny_model("gpt2")
    expected = torch.cat([own_states(model, tokens[first : first + 127]) for first in range(0, len(tokens), 127)])
    assert len(tokens) > 127
    assert_close(text_states(open_causal_model(tiny_pair(), "cpu", None, "torch"), [PROMPT * 30])[0], expected.mean(0))


def test_the_command_trains_a_head_that_steers(tiny_folder, labelled, tmp_path, capsys):
    out = tmp_path / "case.head"
    assert main(["train-head", "--model", str(tiny_folder), "--data", str(labelled), "--out", str(out)]) == 0
    head = AttributeHead.load(out)
    assert f"Held-out accuracy: {head.accuracy:.4f}" in capsys.readouterr().out
    assert (head.classes, head.model) == ({"loud": 0, "soft": 1}, str(tiny_folder))
    assert main(["steer", "-M", str(tiny_folder), "-D", str(out), "--class_label", "loud", "--length", "3"]) == 0
    Steerer(*tiny_pair(), dtype="bf16").check(PROMPT, None, out, "soft")
    with pytest.raises(InputError, match="trained on another model"):
        tiny_steerer("llama").check(PROMPT, None, out, "soft")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a\tx\na\ty\n", {}, "only one class"),
        ("a\tx\nb\ty\n", {}, "too few"),
        ("neg\tx\nNEG\ty\n", {}, ":2: the label 'NEG' is written 'neg'"),
        (None, {"classes": ["soft"]}, "each class of data once"),
        (None, {"default_class": "mute"}, "unknown class 'mute'"),
        (None, {"l2": -1}, "l2"),
    ],
)
def test_bad_training_input_is_refused_before_the_model_loads(labelled, tmp_path, content, options, message):
    (tmp_path / "data.tsv").write_text(content or labelled.read_text())
    with pytest.raises(InputError, match=message):
        train_head("no such model", tmp_path / "data.tsv", **options)


def test_a_spreadsheets_quotes_are_undone(tmp_path):
    (tmp_path / "data.tsv").write_text('a\t"it was ""fine"""\nb\t"Fine," he said\nb\t"No"\n')
    assert [row.text for row in read_labelled(tmp_path / "data.tsv")] == ['it was "fine"', '"Fine," he said', '"No"']


def test_the_data_is_never_overwritten(labelled):
    with pytest.raises(InputError, match="one of the inputs"):
        train_head(tiny_pair(), labelled, out=labelled)


def test_a_class_name_goes_before_a_number():
    head = AttributeHead(HEAD.weight, HEAD.bias, ["1", "-1", "5"], default_class="5")
    assert [head.class_index(label) for label in (1, "1", -1, "-1", 2, None)] == [0, 0, 1, 1, 2, 2]
    assert AttributeHead(HEAD.weight, HEAD.bias, default_class=1).class_index("-1") == 1


def test_run_pplms_files_are_read(tmp_path):
    torch.save(STATE, weights := tmp_path / "head.pt")
    facts = {
        "class_size": 3,
        "embed_size": 24,
        "pretrained_model": "other",
        "class_vocab": {"x": 2},
        "default_class": 2,
    }
    (meta := tmp_path / "head.json").write_text(json.dumps(facts), encoding="utf-8-sig")
    files = {"discrim": "generic", "discrim_weights": weights, "discrim_meta": meta, "length": 3}
    expected = tiny_steerer().generate(PROMPT, None, HEAD, 2, length=3)
    assert (
        tiny_steerer().generate(PROMPT, **files)
        == tiny_steerer().generate(PROMPT, class_label="x", **files)
        == expected
    )
    meta.write_text(json.dumps(facts | {"embed_size": 25}))
    with pytest.raises(InputError, match="embed_size 25"):
        AttributeHead.load(weights, meta)


def test_bad_head_files_are_refused(tmp_path):
    path = tmp_path / "head"

    def refused(message):
        with pytest.raises(InputError, match=message):
            AttributeHead.load(path)

    refused("cannot read")
    torch.save(STATE | {"code": AttributeHead}, path)
    refused("plain tensors")
    safetensors.torch.save_file(STATE, path)
    refused("not an attribute head")
    safetensors.torch.save_file(STATE, path, {"format": "lingprobe-attribute-head", "format_version": "3"})
    refused("format version 3")
    HEAD.save(path)
    assert_close(AttributeHead.load(path).weight, HEAD.weight)
    path.write_bytes(path.read_bytes()[:-5])
    refused("as a safetensors file")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "openai-community/gpt2-medium"])
def test_built_in_heads_read_their_models(hub, name):
    model = open_causal_model(hub(name), "cpu", None, "torch")
    texts = ["A wonderful, moving film, and a joy to watch.", "A dull, ugly mess that wastes everyone's time."]
    texts += ["Parliament passes budget after long debate", "17 Things You Will Only Get If You Love Cats"]
    states = text_states(model, texts)
    sentiment, clickbait = (head_for(head, model.decoder) for head in ("sentiment", "clickbait"))
    assert list(sentiment.classes) == ["positive", "negative", "very_positive", "very_negative", "neutral"]
    assert (states[:2] @ sentiment.weight.T + sentiment.bias).argmax(1).tolist() in ([0, 1], [0, 3], [2, 1], [2, 3])
    assert (
        (states[2:] @ clickbait.weight.T + clickbait.bias).argmax(1).tolist()
        == [0, clickbait.class_index(None)]
        == [0, 1]
    )
