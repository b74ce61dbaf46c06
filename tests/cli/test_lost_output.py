"""No result is lost to a closed pipe or to another run, and failures reach the user as one line."""

import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from tiny_models import sample_sentences

from lingprobe import api, probe
from lingprobe.cli.main import main
from lingprobe.utils.files import new_folder

PROBE = "probe --model model --data words.conllu --tasks depth --layers 0 --l2 1 --resamples 0"
STEER = "-M model -B space --length 3 --stepsize 0.1 --backend torch"


@pytest.fixture(autouse=True)
def files(tiny_folder, treebank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(tiny_folder)
    Path("words.conllu").symlink_to(treebank[1])
    Path("texts.tsv").write_text("".join(f"{n % 2}\t{s.text[:40]}\n" for n, s in enumerate(sample_sentences()[:30])))


@contextmanager
def closed_pipes():
    """Closing them fails, as Python's exit would, if anything is left that cannot be written."""
    ends = [os.pipe() for _ in range(2)]
    for reader, _ in ends:
        os.close(reader)
    with open(ends[0][1], "w") as out, open(ends[1][1], "w") as errors, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", errors)
        yield


def test_every_command_writes_its_files_with_no_reader():
    for command, file in {
        PROBE: "lingprobe-results/results.csv",
        "apply lingprobe-results --data words.conllu --out words.csv": "words.csv",
        f"steer {STEER} --html page.html": "page.html",
        f"evaluate {STEER} --num_samples 2 --judge model --out table.csv": "table.csv",
        "train-head -M model --data texts.tsv --l2 1 --out head": "head",
    }.items():
        with closed_pipes():
            assert (main(command.split()), Path(file).is_file()) == (0, True)


def test_with_nothing_to_write_a_command_ends_with_its_reader():
    with closed_pipes(), pytest.raises(SystemExit, match="1"):
        sys.exit(main(f"steer {STEER}".split()))


def test_progress_that_no_one_reads_costs_no_report():
    with closed_pipes():
        assert len(probe("model", "words.conllu", tasks="depth", layers=[0], l2=1, resamples=0, progress=True).table)


def test_a_run_that_ends_first_keeps_its_default_folder(monkeypatch):
    def overtaken(**options):
        monkeypatch.setattr(api, "probe", probe)
        assert main([*PROBE.split(), "--tasks", "pos"]) == 0
        return probe(**options)

    monkeypatch.setattr(api, "probe", overtaken)
    assert main(PROBE.split()) == 0
    pictures = sorted(map(str, Path().glob("*/*.png")))
    assert pictures == ["lingprobe-results-2/depth.png", "lingprobe-results/pos.png"]


def test_a_new_folder_is_taken_at_once_and_kept_only_if_used():
    names = [Path("model"), Path("first"), Path("second")]
    with new_folder(names) as first, new_folder(names) as second:
        (second / "file").touch()
    assert (first, second, first.exists(), second.exists()) == (*names[1:], False, True)


@pytest.mark.parametrize(("error", "place"), [(torch.OutOfMemoryError("CUDA\n..."), "GPU"), (MemoryError(), "machine")])
def test_running_out_of_memory_is_one_line(monkeypatch, capsys, error, place):
    monkeypatch.setattr(api, "run_study", Mock(side_effect=error))
    assert main(PROBE.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"lingprobe: error: the {place} ran out of memory")


def test_a_warning_is_one_line(monkeypatch, capsys):
    monkeypatch.setattr("lingprobe.cli.steer.run_train_head", lambda **_: warnings.warn("mind \x1b this", stacklevel=1))
    assert main(["train-head", "--data", "texts.tsv", "--out", "head"]) == 0
    assert capsys.readouterr().err == "lingprobe: warning: mind \\x1b this\n"
