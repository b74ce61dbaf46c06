"""Every reader gives the clean file's result for a file as people save it."""

import json
from pathlib import Path

import pytest
import torch

from lingprobe import AttributeHead, InputError
from lingprobe.data import open_sentences
from lingprobe.data.labelled import read_labelled
from lingprobe.data.raw_text import read_paragraphs
from lingprobe.data.text_files import read_lines
from lingprobe.probing.registry import _poles
from lingprobe.steering.bags import read_bags
from lingprobe.steering.samples import load_samples


def words(path):
    return [[word.upos, word.form] for own in open_sentences(path, None)() for word in own.words]


def texts(path):
    return list(map(list, read_labelled(path)))


def valence(path):
    Path("negative").write_text("; a lexicon's heading\nbad")
    return _poles([path, "negative"])


def default_class(path):
    torch.save({"mlp.weight": torch.ones(2, 3), "mlp.bias": torch.ones(2)}, "head.pt")
    head = AttributeHead.load("head.pt", path)
    return head.classes, head.class_index(None)


META = {"class_size": 2, "class_vocab": {"froid": 0, "tiède": 1.0}, "default_class": "tiède"}
LABELLED = [["a", 'Say "no", café'], ["b", "#hash"]]
READERS = {
    "tree.conllu": (words, "1\tcafé\t_\tNOUN\t_\t_\t0\troot\t_\t_\n", [["NOUN", "café"]]),
    "texts.tsv": (texts, 'a\tSay "no", café\nb\t#hash\n', LABELLED),
    "texts.csv": (texts, 'label,text\na,"Say ""no"", café"\nb,#hash\n', LABELLED),
    "texts.jsonl": (texts, "".join(f'{{"label": "{a}", "text": {json.dumps(b)}}}\n' for a, b in LABELLED), LABELLED),
    "story.txt": (
        lambda path: [line.strip() for own in read_paragraphs(path) for line in own],
        "A café.\n#1 won.\n",
        ["A café.", "#1 won."],
    ),
    "prompts.txt": (read_lines, "A café\n\\# Heading\n#tag\n", ["A café", "# Heading", "#tag"]),
    "bag.txt": (read_bags, "café\n#tag\t2\n", [{"café": 1, "#tag": 2}]),
    "positive.txt": (valence, "Nai\u0308ve\ngood\n", {"naïve": "positive", "good": "positive", "bad": "negative"}),
    "meta.json": (default_class, json.dumps(META, indent=1, ensure_ascii=False) + "\n", (META["class_vocab"], 1)),
    "samples.jsonl": (
        lambda path: [sample.text for sample in load_samples(path)],
        '{"prompt": "", "text": " café", "token_ids": [], "steered": true}\n' * 2,
        [" café"] * 2,
    ),
}
WAYS = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "no final newline": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n \t\n"),
    "padded lines": lambda text: "  " + text.replace("\n", " \n  "),
    "comments": lambda text: "# Saved by hand\n" + text.replace("\n", "\n#\n# a note\n"),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", READERS)
def test_the_result_is_the_clean_files(name, way):
    read, content, expected = READERS[name]
    for saved in name, name.upper():
        Path(saved).write_bytes(WAYS[way](content).encode())
        assert read(saved) == expected


@pytest.mark.parametrize("name", READERS)
def test_another_encoding_is_named(name):
    read, content, _ = READERS[name]
    Path(name).write_bytes(content.encode("utf-16"))
    with pytest.raises(InputError, match=f"{name}:1: not UTF-8"):
        read(name)


def test_a_markdown_heading_is_text():
    Path("story.MD").write_text("# Rain\n\nIt fell.\n")
    assert read_paragraphs("story.MD") == [["# Rain"], ["It fell."]]


def test_broken_json_is_quoted():
    Path("meta.json").write_text('// by hand\n{\n"class_size": two\n}')
    with pytest.raises(InputError, match=r"meta\.json:3: not JSON: Expecting value, at 'two'"):
        default_class("meta.json")
