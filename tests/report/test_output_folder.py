"""A report appears whole, and replaces nothing but an earlier report."""

import pathlib
from unittest.mock import Mock

import pytest

from lingprobe import InputError, probe

NAMES = ["depth.png", "probes.safetensors", "report.html", "results.csv"]


@pytest.fixture(scope="module")
def reports(tiny_folder, treebank):
    return [probe(tiny_folder, *treebank, "depth", l2=l2, resamples=0) for l2 in (0.1, 10)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_rerun_replaces_its_own_files_and_keeps_the_others(reports, tmp_path):
    others = {"notes.txt": b"mine", "pos.png": b"mine too"}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    reports[0].save(tmp_path)
    first = contents(tmp_path)
    reports[1].save(tmp_path)
    assert sorted(name for name, content in contents(tmp_path).items() if content != first[name]) == NAMES
    assert contents(tmp_path).items() >= others.items()


@pytest.mark.parametrize("name", NAMES)
def test_another_programs_file_of_the_same_name_is_kept(reports, tmp_path, name):
    (tmp_path / name).write_bytes(b"label,text")
    with pytest.raises(InputError, match=f"its {name} is not from a report"):
        reports[0].save(tmp_path)
    assert contents(tmp_path) == {name: b"label,text"}


@pytest.mark.parametrize("moves", [2, 6])
def test_ctrl_c_leaves_the_old_report_or_the_new(reports, tmp_path, monkeypatch, moves):
    """Each of the four files is moved twice: out of its draft, and into the folder."""
    reports[0].save(tmp_path)
    old, replace, calls = contents(tmp_path), pathlib.Path.replace, []

    def interrupted(source, target):
        calls.append(source)
        if len(calls) == moves:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(pathlib.Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reports[1].save(tmp_path)
    assert sorted(contents(tmp_path)) == NAMES
    assert [content == old[name] for name, content in contents(tmp_path).items()] == [moves < 4] * 4


def test_an_unfinished_report_leaves_no_folder(reports, tmp_path, monkeypatch):
    monkeypatch.setattr("lingprobe.report.report.heatmap_png", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        reports[0].save(tmp_path / "new")
    assert contents(tmp_path) == {}


def test_a_taken_name_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "report.html").write_text("<p>mine</p>")
    with pytest.raises(InputError, match="is not from a report"):
        probe("./no/such/model", out=tmp_path)
