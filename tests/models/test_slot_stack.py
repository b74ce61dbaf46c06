"""The documented example, and variations on it. Tokens are single bytes here, which needs no download."""

import argparse
from pathlib import Path

import numpy
import pandas
import pytest
import tiktoken
import torch
from tiny_models import sample_sentences
from torch.testing import assert_close

from lingprobe import InputError, probe
from lingprobe.cli.main import main
from lingprobe.data.raw_text import Annotator
from lingprobe.models.capture import capture
from lingprobe.models.interventions import Head, replacing
from lingprobe.models.loading import open_model
from lingprobe.models.slot_stack import import_model_file, read_shards

EXAMPLE = (Path(__file__).parents[2] / "examples/slot_stack.py").read_text(encoding="utf-8")
TEXT = " ".join(sentence.text for sentence in sample_sentences()[:100])


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding(
        "gpt2", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
    monkeypatch.delenv("SLOT_STACK_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    write_shard(TEXT.encode())
    torch.manual_seed(3)
    torch.save({"model": import_model_file(model_file()).DeltaLM().state_dict(), "step": 7}, "latest.pt")


@pytest.fixture
def command(toy_spacy, capsys):
    def command(options, path=None):
        arguments = f"probe --model {path or model_file()} --spacy-model {toy_spacy} --out out {options}"
        return main(arguments.split()), capsys.readouterr()

    return command


def write_shard(tokens):
    Path("slot-stack-data").mkdir(exist_ok=True)
    numpy.save("slot-stack-data/val.npy", numpy.array(list(tokens)))


def model_file(addition=""):
    path = Path(f"model{len(addition)}.py")
    path.write_text(EXAMPLE.replace("VOCABULARY = 50257", "VOCABULARY = 257") + addition, encoding="utf-8")
    return path


def shards(toy_spacy, addition="", count=4, pool="every"):
    model = open_model(model_file(addition), checkpoint="latest.pt")
    return model, read_shards(model.network, model.tokenizer, count, Annotator(toy_spacy), pool)


def test_layers_are_slots_and_an_ablation_reaches_the_later_ones(toy_spacy):
    model, (text, _, _) = shards(toy_spacy)
    file = import_model_file(model_file())
    own, x = file.DeltaLM(), torch.tensor(list(TEXT.encode()[:512])).view(4, 128)
    own.load_state_dict(torch.load("latest.pt")["model"])
    kept = [128 * number + span[0] for number, window in enumerate(text.windows) for span in window.spans]

    def slots():
        return torch.stack(own.run(x, keep_slots=True)[1], dim=2).flatten(0, 1)[kept].detach()

    found = capture(model.network, model.spec, text, range(4))
    assert_close((found.layers, found.heads[:, 1, 2]), (slots(), slots()[:, 2, 32:48]))
    own.atts[0].inputs.weight.data[128 + 16 : 128 + 32] = own.atts[0].inputs.bias.data[128 + 16 : 128 + 32] = 0
    with replacing(model.spec, Head(1, 2), torch.zeros(())):
        assert_close(capture(model.network, model.spec, text, range(4)).layers, slots())
    assert not torch.allclose(found.layers[:, 3], slots()[:, 3], atol=1e-3)


def test_sequences_that_begin_and_end_inside_a_character(toy_spacy):
    data = ("中文 naïve 😀 words " * 40).encode()[1:]
    write_shard(data)
    _, (text, _, _) = shards(toy_spacy)
    for number, window in enumerate(text.windows):
        for row, span in zip(window.rows, window.spans, strict=True):
            byte, form = data[128 * number + span[0]], text.sources[row].word.form
            assert byte == 32 or byte in form.encode() or ("\ufffd" in form and not 3 <= span[0] < 125)
    assert text.sources[0].word.form.startswith("\ufffd")
    assert (len(text.sources) >= 4 * 127, text.words_without_tokens) == (True, 0)


def test_a_ling_probe_command_line(command):
    status, printed = command("--ckpt latest.pt --seqs 12 --heads --ablate 2,3 --ambig-min 0.1 --epochs 3 --struct")
    assert status == 0
    assert all(part in printed.out for part in ("latest.pt, step 7", "Ablating 2,3: lm-loss", "did not converge"))
    assert "random" not in printed.out
    table = pandas.read_csv("out/results.csv")
    assert set(table.task) == {"pos", "pos-ambiguous", "depth", "identity", "structure", "lm-loss"}
    assert table.query("task == 'pos'").train_rows.iloc[0] in range(9 * 127, 10 * 128 + 1)


def test_without_a_checkpoint_the_weights_are_said_to_be_random(command):
    status, printed = command("--seqs 4 --tasks depth --no-heads")
    assert (status, "(random weights)" in printed.out, "the weights are random" in printed.out) == (0, True, True)


def test_a_loader_that_starts_over_is_pointed_out(command):
    write_shard(TEXT.encode()[:600])
    assert "2 sequences repeat" in command("--seqs 6 --tasks depth")[1].out


VARIATIONS = {
    "insert_p": """
plain = ShardLoader.__init__
def init(self, data_dir, split, batch, length, insert_p=0.5):
    assert insert_p == 0
    plain(self, data_dir, split, batch, length)
ShardLoader.__init__ = init""",
    "fixed length": "\ndef probe_positions(x):\n    return torch.arange(SEQ_LEN)",
    "its own loss": """
logits = DeltaLM.forward
def forward(self, x, y=None):
    if y is None:
        return logits(self, x)[:, -1:], None
    return None, functional.cross_entropy(logits(self, x).flatten(0, 1), y.flatten(), ignore_index=-1)
DeltaLM.forward = forward""",
    "a script's habits": "\nimport neighbour\nargparse.ArgumentParser().parse_args()",
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_variations_on_the_protocol_give_the_same_results(toy_spacy, variation):
    Path("neighbour.py").touch()
    options = {"ckpt": "latest.pt", "seqs": 6, "spacy_model": toy_spacy, "ablate": ["all", "1,1"], "heads": False}
    plain, varied = (probe(model_file(end), tasks="depth", **options).table for end in ("", VARIATIONS[variation]))
    assert "lm-loss" in set(plain.task)
    pandas.testing.assert_frame_equal(plain, varied, atol=1e-4)


@pytest.mark.parametrize("addition", ["\ndel DeltaLM.forward", VARIATIONS["fixed length"]])
def test_a_treebank_with_every_check_and_saved_probes(treebank, addition):
    path, options = model_file(addition), {"ckpt": "latest.pt"}
    checks = {"ablate": "2,1", "ablate_mode": "mean", "patch": "1,1", "controls": "random-weights"}
    report = probe(path, *treebank, "pos-ambiguous", layers=[2], heads=False, pool="last", **options, **checks)
    assert {"ablate:2,1", "patch:1,1", "random-weights"} < set(report.table.condition)
    assert ("lm-loss" in set(report.table.task)) == ("del" not in addition)
    assert len(report.probes.apply(data=treebank[1], model=path, **options)) > 500
    with pytest.raises(InputError, match="give model"):
        report.probes.apply(data=treebank[1])
    with pytest.raises(InputError, match="not the model"):
        report.probes.apply(data=treebank[1], model=path)


@pytest.mark.parametrize("site", ["attention", "mlp"])
def test_only_the_slots_are_read(treebank, site):
    with pytest.raises(InputError, match=f"only at its slots, not at the site {site}"):
        probe(model_file(), *treebank, site=site)


def test_checkpoints_as_training_scripts_save_them():
    weights = torch.load("latest.pt")["model"]
    extras = {"args": argparse.Namespace(out=Path("x")), "best": numpy.float64(1), "rng": numpy.random.get_state()}
    for saved in (weights, {"model": {f"module._orig_mod.{name}": own for name, own in weights.items()}, **extras}):
        torch.save(saved, "other.pt")
        assert_close(open_model(model_file(), checkpoint="other.pt").network.model.state_dict(), weights)


@pytest.mark.parametrize(
    ("addition", "options", "message"),
    [
        ("\ndel amp_ctx, probe_positions", "", "the file lacks amp_ctx, probe_positions, which the slot-stack"),
        ("\ndel DeltaLM", "", "lacks DeltaLM"),
        ("\ndel ShardLoader", "", "lacks ShardLoader"),
        ("\ndel ShardLoader.next_batch", "", "ShardLoader lacks next_batch"),
        ("\ndel DeltaLM.run", "", "DeltaLM lacks run"),
        ("\nDeltaLM.run = lambda self, x: x", "", "run(x, keep_slots=True) failed: TypeError"),
        ("\nDeltaLM.run = lambda self, x, keep_slots: (x, [self.embed(x)])", "", "with 4 slots of one shape"),
        ("\nDeltaLM.run = lambda self, x, keep_slots: (x, [self.embed(x)] * 4)", "--ablate 1,1", "each of `atts`"),
        ("\nimport absent_package", "", f".py:{EXAMPLE.count(chr(10)) + 2}: importing it failed: ModuleNotFoundError"),
        ("\nDATA_DIR = 'absent'", "", "reading the val shards in absent failed: FileNotFoundError"),
        ("\nENCODING = 'morse'", "", "tiktoken has no encoding 'morse'"),
        ("\nDeltaLM.d = 32", "--ckpt latest.pt", "its embed.weight has shape [257, 64], but the model's has [257, 32]"),
        ("\nDeltaLM.L = 4", "--ckpt latest.pt", "does not fit the model: it lacks atts.3"),
        ("\nDeltaLM.L = 2", "--ckpt latest.pt", "the model has no atts.2"),
        ("", "--ckpt absent.pt", "cannot read absent.pt"),
        ("", "--ckpt model0.py", "not a checkpoint of plain tensors"),
        ("", "--ablate 4,1", "layer K from 1 to 3 and head H from 1 to 4"),
        ("", "--seqs 1", "seqs must be at least 2"),
        ("", "--spacy-model xx_absent_sm", "python -m spacy download xx_absent_sm"),
        ("", "--model absent.py", "cannot read the model file absent.py"),
    ],
)
def test_user_errors(command, addition, options, message):
    status, printed = command(options, model_file(addition))
    assert message in printed.err
    assert (status, printed.err.count("\n"), Path("out").exists()) == (2, 1, False)


@pytest.mark.parametrize(("tokens", "message"), [([300] * 600, "set ENCODING"), (b" " * 600, "enough text")])
def test_shards_that_spell_no_text(command, tokens, message):
    write_shard(tokens)
    assert message in command("--seqs 2")[1].err
