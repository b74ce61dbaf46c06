"""Files that were joined, misnamed or stripped of their text are read rightly or refused."""

import json

import pytest
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer

from lingprobe import InputError, probe
from lingprobe.data.conllu import is_withheld, read_conllu
from lingprobe.data.labelled import read_labelled
from lingprobe.data.raw_text import read_paragraphs
from lingprobe.data.sentence import first_copies

ROWS = [(("calm", "wild")[number % 2], own.text) for number, own in enumerate(sample_sentences()[:40])]


@pytest.fixture
def written(tmp_path):
    def written(name, content):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return written


@pytest.mark.parametrize("header", ["", "label{0}text\n", "stars{0}review\n", '"Label"{0}"Text"\n'])
@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_joined_files_gain_no_class(written, header, name, delimiter):
    part = ("\ufeff" + header + "a{0}one\nb{0}two\n").format(delimiter)
    assert read_labelled(written(name, part * 3)) == [("a", "one"), ("b", "two")] * 3


@pytest.mark.parametrize(
    ("content", "layout"),
    [
        ("\n".join(json.dumps({"text": text, "label": label}) for label, text in ROWS), "JSON"),
        (json.dumps([{"text": text, "label": label} for label, text in ROWS], indent=2), "JSON"),
        ("(3 (2 It) (4 (2 is) (4 good)))\n" * 3, "bracketed trees"),
        ("( (S\n    (NP (DT The) (NN cat))\n    (VP (VBD sat))\n    (. .)))\n", "bracketed trees"),
        ("\n".join(f"{text};{label}" for label, text in ROWS), "a label beside each text"),
        ("label,text\n" + "\n".join(f'{len(label)}{label},"{text}"' for label, text in ROWS), "a label beside"),
        ("My texts\n" + "\n".join(map("\t".join, ROWS)), "tab-separated columns"),
    ],
    ids=range(7),
)
def test_data_does_not_pass_for_prose(written, content, layout):
    with pytest.raises(InputError, match=f"holds {layout}"):
        read_paragraphs(written("a.txt", content))


@pytest.mark.parametrize("line", ["{label}, {text}", "{text}, {label}", "({label}) {text}", '"{label}": {text}'])
def test_prose_from_a_template_is_prose(written, line):
    lines = [line.format(label=label, text=text) for label, text in ROWS]
    assert " ".join(*read_paragraphs(written("a.txt", "\n".join(lines)))) == " ".join(lines)


def test_a_treebank_with_an_underscore_for_each_letter(written):
    def sentence(*forms):
        return "".join(f"{n}\t{form}\t_\tX\t_\t_\t{n - 1}\tdep\t_\t_\n" for n, form in enumerate(forms, 1)) + "\n"

    hidden, rule, blank = sentence("___", "_", "____"), sentence("______"), sentence("Name", "____")
    assert list(map(is_withheld, read_conllu(written("a.conllu", hidden + rule + blank)))) == [True, False, False]
    with pytest.raises(InputError, match="has no text"):
        read_conllu(written("a.conllu", hidden + rule))


def test_a_tokenized_text_is_a_copy_of_the_original():
    assert first_copies(["Well, (it is).", "well , ( it is ) .", "Well it is", "1 23", "12 3"]) == [0, 0, 2, 3, 4]


def test_saved_probes_never_read_a_label_as_text(written):
    path, pair = written("a.txt", "\n".join(map("\t".join, ROWS))), (tiny_model("gpt2"), tiny_tokenizer())
    report = probe(pair, path, tasks="label", layers=[0], heads=False, l2=1, resamples=0, backend="torch")
    assert report.probes.apply(data=path, model=pair).text.tolist() == [text for _, text in ROWS]
