import os
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import torch
from tiny_models import tiny_model, tiny_tokenizer

from lingprobe import InputError, probe
from lingprobe.cli.main import main
from lingprobe.data.conllu import SAMPLE_CORPUS
from lingprobe.probing.registry import TASKS, Labels
from lingprobe.report.tables import estimate, number
from lingprobe.utils.files import write_whole

KEY = ["task", "condition", "layer", "head", "metric"]
BLOCKS = SAMPLE_CORPUS.read_text(encoding="utf-8").split("\n\n")


@pytest.fixture(autouse=True)
def small_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, blocks in {"train": BLOCKS[:30], "test": BLOCKS[30:40], "other": BLOCKS[40:60]}.items():
        Path(f"{name}.conllu").write_text("\n\n".join(blocks), encoding="utf-8")


def test_the_default_job(tiny_folder, capsys):
    assert main(["probe", "--model", str(tiny_folder), "--full"]) == 0
    printed = capsys.readouterr()
    sections = ["model-labelled", "Baselines", "gain over layer 0", "Heads: pos-ambiguous", "syntax-specific"]
    sections += ["best baseline"]
    assert sorted(sections, key=printed.out.index) == sections
    assert "probing the text" in printed.err
    assert "--full" not in Path("lingprobe-results/report.html").read_text(encoding="utf-8")
    table = pandas.read_csv("lingprobe-results/results.csv")
    probes = table[table.condition == "probe"]
    assert not table.duplicated(KEY).any()
    assert set(table.condition) - {"ceiling"} == {"probe", "majority", "lookup", "position"}
    assert table[table.condition != "probe"][["layer", "head", "l2"]].isna().all(axis=None)
    assert len(probes) == (3 + 2 * 3) * 8
    assert (probes.converged.all(), probes.l2.gt(0).all(), set(probes["head"].dropna())) == (True, True, {1, 2, 3})
    layers = probes[probes["head"].isna() & (probes.task == "pos") & (probes.metric == "accuracy")]
    assert layers.gain.tolist() == pytest.approx((layers.value - layers.value.iloc[0]).tolist())
    assert ((table.ci_low <= table.value + 1e-9) & (table.value <= table.ci_high + 1e-9)).mean() > 0.95
    assert (layers.gain_ci_high - layers.gain_ci_low).gt(0).tolist() == [False, True, True]
    for task in ("pos", "pos-ambiguous", "depth", "identity"):
        assert Path(f"lingprobe-results/{task}.png").read_bytes().startswith(b"\x89PNG")


def test_the_default_output_fits_one_screen_and_ends_with_the_finding(tiny_folder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("lingprobe.report.report.heatmap_png", lambda *_: b"")  # slow, and tested above
    assert main(["probe", "--model", str(tiny_folder), "--layers", "1", "--l2", "1", "--resamples", "100"]) == 0
    printed = capsys.readouterr()
    lines = (printed.err + printed.out.replace(str(tiny_folder), "openai-community/gpt2")).splitlines()
    assert sum(max(-(-len(line) // 80), 1) for line in lines) <= 24
    table = pandas.read_csv("lingprobe-results/results.csv").query("metric in ['accuracy', 'r2']")
    for (task, rows), figures, captions in zip(
        table.groupby("task", sort=False), lines[-8::2], lines[-7::2], strict=True
    ):
        baseline = rows[rows.layer.isna() & (rows.condition != "ceiling")].nlargest(1, "value").iloc[0]
        layer, head = (own.nlargest(1, "validation").iloc[0] for _, own in rows.groupby(rows["head"].notna()))
        shown = [task, number(baseline.value, baseline.metric), estimate(layer), estimate(head)]
        assert " ".join(figures.split()) == " ".join(shown)
        cells = f"{baseline.condition} layer {layer.layer:.0f} head {head.layer:.0f},{head['head']:.0f}"
        assert " ".join(captions.split()).endswith(cells)


def test_the_summary_passes_over_the_ceiling_and_follows_the_notes_and_the_structure_metrics(tiny_folder, capsys):
    report = probe(
        tiny_folder, "train.conllu", tasks="pos", struct=True, layers=[1], heads=False, epochs=2, resamples=0
    )
    report.table.loc[report.table.condition == "position", ["condition", "value"]] = "ceiling", 1.0
    report.show()
    details, finding = capsys.readouterr().out.split("best baseline")
    assert all(part in details for part in ("root accuracy", "did not converge"))
    assert ("layers: pos" in details, "ceiling" in finding, "best head" in finding) == (False, False, False)
    assert all(part in finding for part in ("lookup", "chain", "UUAS"))


def test_a_new_task_is_one_function_and_one_line(tiny_folder, capsys, monkeypatch):
    def word_length(train, options):
        return lambda source: len(source.word.form)

    monkeypatch.setitem(TASKS, "word-length", Labels("How many characters a word has.", word_length))
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit):
        main(["probe", "--help"])
    assert "word-length" in capsys.readouterr().out
    checks = {"controls": "selectivity", "ablate": "1,1", "l2": 0.1, "resamples": 0}
    report = probe(tiny_folder, "train.conllu", tasks="word-length", layers=[1], **checks)
    conditions = set(report.table.query("task == 'word-length'").condition) - {"ceiling"}
    assert conditions == {"majority", "lookup", "position", "probe", "control-task", "selectivity", "ablate:1,1"}
    assert "How many characters a word has." in report._repr_html_()


def test_a_site_with_no_layer_0_is_named_and_has_no_gain(tiny_folder, capsys):
    options = "--data train.conllu --tasks pos --site mlp --layers 1 --l2 0.1 --controls random-projection --full"
    assert main(["probe", "--model", str(tiny_folder), *options.split(), "--no-heads", "--resamples", "0"]) == 0
    for text in capsys.readouterr().out, Path("lingprobe-results/report.html").read_text(encoding="utf-8"):
        assert ("(mlp)" in text, "random projection" in text, "layer 0" in text) == (True, True, False)


def test_options_and_a_second_run_that_keeps_the_first(tiny_folder):
    Path("lingprobe-results").mkdir()
    options = "--data train.conllu --test test.conllu --tasks depth --layers 2 --no-heads --l2 0.5 --pool mean"
    assert main(["probe", "--model", str(tiny_folder), *options.split(), "--dtype", "bf16", "--backend", "torch"]) == 0
    probes = pandas.read_csv("lingprobe-results-2/results.csv").query("condition == 'probe'")
    assert (set(probes.layer), set(probes.l2), probes["head"].notna().any()) == ({0, 2}, {0.5}, False)
    assert not list(Path("lingprobe-results").iterdir())


def test_test_rows_influence_no_choice(tiny_folder):
    chosen = [*KEY, "l2", "validation", "train_rows"]
    first, second = (probe(tiny_folder, "train.conllu", test).table for test in ("test.conllu", "other.conllu"))
    pandas.testing.assert_frame_equal(first[chosen], second[chosen])


def test_a_task_with_too_few_rows_is_skipped(capsys):
    Path("few.conllu").write_text("\n\n".join(BLOCKS[:4]), encoding="utf-8")
    report = probe((tiny_model("bert"), tiny_tokenizer("bert")), "few.conllu", "test.conllu", ["pos-ambiguous", "pos"])
    report.show()
    assert set(report.table.task) == {"pos"}
    assert report.grid("pos").shape == (2, 3)
    assert "pos-ambiguous was skipped: too few" in capsys.readouterr().out


def test_only_heads_above_the_majority_are_ranked(tiny_folder):
    report = probe(tiny_folder, tasks="pos-ambiguous,identity", l2=0.1)
    table = report.table
    heads = table[table.metric == "accuracy"].groupby(["layer", "head"]).groups
    table.loc[heads[1, 1], ["validation", "beats_baseline"]] = [[0.01, False], [0.0001, False]]
    table.loc[heads[2, 3], ["validation", "value", "beats_baseline"]] = [[0.9, 0.6, True], [0.1, 0.3, True]]
    table.loc[heads[2, 1], ["value", "beats_baseline"]] = [[0.99, True], [0.01, True]]
    ranking = report.specific_heads()
    assert ranking.iloc[0][["layer", "head", "specificity"]].tolist() == pytest.approx([2, 3, 2])
    assert not ((ranking.layer == 1) & (ranking["head"] == 1)).any()
    assert report.best_heads("pos-ambiguous").iloc[0][["layer", "head", "value"]].tolist() == [2, 3, 0.6]


def test_nan_activations():
    model = tiny_model("gpt2")
    torch.nn.init.constant_(model.transformer.h[1].mlp.c_fc.bias, torch.nan)
    with pytest.raises(InputError, match="NaN"):
        probe((model, tiny_tokenizer()), "train.conllu")


def test_names_stay_text(capsys):
    model = tiny_model("gpt2")
    model.name_or_path = "[bold]\x1b[2J$\\frac$"
    probe((model, tiny_tokenizer()), "train.conllu", tasks="depth", out="out").show()
    assert "[bold]\\x1b[2J$\\frac$" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--tasks pos,syntax", "unknown task 'syntax'"),
        ("--model ./no/such/model", "cannot load the model './no/such/model'"),
        ("--data absent.conllu", "cannot read absent.conllu"),
        ("--test test.conllu", "needs a training file"),
        ("--layers 3", "layers 0 to 2"),
        ("--layers 2-1", "'2-1' is not a layer"),
        ("--l2 -1", "l2 must be"),
        ("--l2 small", "l2 must be"),
        ("--pool max", "unknown pool"),
        ("--dtype int8", "unknown dtype"),
        ("--device cuda:99", "not available"),
        ("--backend jax", "unknown backend"),
        ("--ambig-min 2", "ambig_min"),
        ("--seed -1", "seed"),
        ("--out train.conllu", "cannot write to train.conllu"),
        ("--ablate 3,1", "no head 3,1: give K,H with layer K from 1 to 2 and head H from 1 to 3"),
        ("--ablate 1,0", "no head 1,0"),
        ("--patch 1,4", "no head 1,4"),
        ("--patch all", "patch takes a layer and a head, such as 4,2, not 'all'"),
        ("--ablate 4", "ablate takes a layer and a head"),
        ("--ablate 2,1 --layers 1", "comes after every probed layer"),
        ("--ablate all --layers 0", "no heads to ablate"),
        ("--ablate 1,1 --ablate-mode noise", "unknown ablation mode"),
        ("--controls luck", "unknown control 'luck'"),
        ("--resamples 5", "resamples must be"),
        ("--epochs 0", "iteration limit"),
        ("--tasks feat:../x", "unknown task"),
        ("--tasks feat:Evident", "no task can run"),
        ("--tasks label", "label<TAB>text"),
        ("--data absent.tsv --tasks pos", "only the label task"),
        ("--valence absent.txt absent.txt", "cannot read absent.txt"),
        ("--ckpt latest.pt", "ckpt goes with a slot-stack model"),
        ("--seqs 8", "slot-stack"),
        ("--frobnicate", "unrecognized"),
    ],
)
def test_user_errors(tiny_folder, capsys, arguments, message):
    assert main(["probe", "--model", str(tiny_folder), *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n"), Path("lingprobe-results").exists()) == ("", 1, False)


def test_a_failed_write_keeps_the_old_file(monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    write_whole(Path("out/results.csv"), b"old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(InputError, match="No space left"):
        write_whole(Path("out/results.csv"), b"new")
    assert [path.read_bytes() for path in Path("out").iterdir()] == [b"old"]


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "lingprobe", "probe", "--help"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True)
    assert "--no-heads" in run.stdout
    assert not {"torch", "numpy", "pandas", "rich"} & set(run.stderr.split())
