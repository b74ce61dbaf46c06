"""Files that version 0.1.0 wrote keep their meaning.

tests/released holds what its commands made of a tiny random model, and that model. Never write them again.
"""

import shutil
from pathlib import Path

import pandas
import pytest
from torch.testing import assert_close

from lingprobe import AttributeHead, SamplePage, Steerer, best_heads, probe
from lingprobe.cli.main import main
from lingprobe.steering.samples import load_samples


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("released"), tmp_path / "released"))


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("apply report --data sentence.conllu", "applied.csv"),
        ("evaluate --samples samples.jsonl --judge model -B space", "evaluation.csv"),
    ],
)
def test_probes_and_samples_give_the_same_tables(command, result):
    assert main([*command.split(), "--out", "now.csv"]) == 0
    then = pandas.read_csv(result)  # later columns may follow
    pandas.testing.assert_frame_equal(pandas.read_csv("now.csv").iloc[:, : then.shape[1]], then, rtol=1e-4)


def test_a_head_steers_to_the_same_sample():
    head, (_, then) = AttributeHead.load("head.safetensors"), load_samples("samples.jsonl")
    (now,) = Steerer("model").generate(then.prompt, discrim=head, stepsize=0.5, length=6, sample=False)
    assert (head.classes, head.class_index(None), now.token_ids) == ({"early": 0, "late": 1}, 1, then.token_ids)
    assert_close(now.loss, then.loss, rtol=1e-3, atol=1e-4)
    assert then.prompt in SamplePage([then])._repr_html_()


def test_a_report_names_its_best_heads_and_takes_a_rerun(treebank):
    then = pandas.read_csv("report/results.csv")
    assert best_heads("report", 1, "pos") == [
        (1, then.query("task == 'pos' and head > 0").set_index("head").validation.idxmax())
    ]
    Path("report/depth.png").write_bytes(b"its pictures named no maker")
    now = probe("model", treebank[1], tasks="depth", out="report")
    assert list(now.table)[: then.shape[1]] == list(then)
    assert Path("report/depth.png").read_bytes().startswith(b"\x89PNG")
