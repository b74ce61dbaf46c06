import textwrap
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close

from lingprobe import InputError, probe
from lingprobe.cli.main import main
from lingprobe.data import open_sentences
from lingprobe.data.raw_text import Annotator
from lingprobe.data.sentence import ROOT, decode_pieces, whole_text
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import encode

LINES = ["The ferry left the harbour before anyone woke.", "Nobody on the quay had noticed it go.", "It rained."]
CLEAN = f"{LINES[0]}\n{LINES[1]}\n\n{LINES[2]}\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory, toy_spacy):
    path, toy = tmp_path_factory.mktemp("raw") / "STORY.TXT", Annotator(toy_spacy)

    def read(content, annotator=toy):
        path.write_bytes(content.encode())
        return open_sentences(path, lambda: annotator)()

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n\n" + CLEAN.replace(" ", "  ").replace("\n", " \t\n").rstrip(),
        textwrap.fill(" ".join(LINES[:2]), 20) + "\n\n\n" + LINES[2],
    ],
)
def test_files_as_people_save_them(read, saved):
    assert [(sentence.text, sentence.document) for sentence in read(saved)] == list(zip(LINES, [0, 0, 1], strict=True))


def test_lines_without_a_full_stop_stay_apart(read):
    assert [sentence.text for sentence in read("Rain Stops Play\nMarkets Fall")] == ["Rain Stops Play", "Markets Fall"]


@pytest.mark.parametrize(
    "lines", ["I like it .\nA dog ran .\n", "IT RAINED\nWE LEFT\n", "It rained.\n\nIt snowed.\n\n"]
)
def test_short_lines_of_one_length_are_still_prose(read, lines):
    assert len(read(lines * 5)) == 10


def test_a_line_longer_than_spacy_takes(read, monkeypatch):
    monkeypatch.setattr("lingprobe.data.raw_text._MAX_PASSAGE_LENGTH", 50)
    assert " ".join(sentence.text for sentence in read("word " * 100)) == "word " * 99 + "word"


def test_the_english_pipeline(read, english_spacy):
    first, second = read("It rained. The dogs didn't bark.", Annotator(english_spacy))
    assert [second.text[word.start : word.end] for word in second.words] == ["The", "dogs", "did", "n't", "bark", "."]
    assert [(word.head, word.depth) for word in second.words] == [(1, 2), (4, 1), (4, 1), (4, 1), (ROOT, 0), (4, 1)]
    dogs = second.words[1]
    assert (dogs.upos, dogs.xpos, dogs.deprel, dogs.feats) == ("NOUN", "NNS", "nsubj", "Number=Plur")
    assert first.words[1].deprel == "root"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "holds no text"),
        ("a\tb\nc\td\n", "tab-separated columns"),
        ("-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG\n", "CoNLL-2003"),
        ("EU B-ORG\nrejects O\nit O\n. O\n" * 2, "CoNLL-2003"),
        ("the det\nferry noun\nleft verb\n\n" * 4, "CoNLL-2003"),
        ("The/DT ferry/NN left/VBD ./.\n" * 3, "joined to their tags"),
        ("__label__good Fine work\n", "fastText"),
    ],
)
def test_files_that_are_not_plain_text(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_probing_plain_text(tiny_folder, toy_spacy, tmp_path):
    (path := tmp_path / "story.txt").write_text("\n".join(s.text for s in sample_sentences()[:60]), encoding="utf-8")
    report = probe(tiny_folder, path, tasks="pos,xpos,feat:Number,depth", spacy_model=toy_spacy, out=tmp_path)
    assert "model-labelled by spaCy" in report.corpus
    assert report.table.query("task == 'feat:Number' and layer == 0 and metric == 'accuracy'").value.item() > 0.8
    assert (tmp_path / "feat-Number.png").exists()


def test_a_missing_pipeline_is_reported_before_the_model_loads(tmp_path, capsys):
    (path := tmp_path / "story.txt").write_text(CLEAN)
    assert main(["probe", "--model", "./no/model", "--data", str(path), "--spacy-model", "xx_absent_sm"]) == 2
    assert "python -m spacy download xx_absent_sm" in capsys.readouterr().err


def test_probing_labelled_texts(tiny_folder, tmp_path):
    texts = [sentence.text for sentence in sample_sentences()[:200]]
    lines = [f"loud\t{text.upper()}" if number % 2 else f"quiet\t{text}" for number, text in enumerate(texts)]
    (path := tmp_path / "volume.tsv").write_text("\n".join(lines), encoding="utf-8")
    report = probe(tiny_folder, path)
    scores = report.table.query("metric == 'accuracy'")
    assert (set(scores.task), set(scores.train_rows), set(scores.test_rows)) == ({"label"}, {150}, {50})
    assert set(scores.condition) == {"majority", "lookup", "length", "tf-idf", "probe", "mean-difference"}
    assert scores.query("layer == 0 and condition == 'probe'").value.item() > 0.9
    assert report.probes.apply(["WHO GOES THERE", "and then the rain stopped"], layer=0).label.tolist() == [
        "loud",
        "quiet",
    ]


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_text_longer_than_the_context_is_pooled_over_all_its_tokens(family):
    model = open_model((tiny_model(family), tiny_tokenizer(family)))
    long, short = whole_text(" ".join(s.text for s in sample_sentences()[:20])), whole_text("Short.")

    def rows(pool):
        text = encode([long, short], model.tokenizer, model.spec, pool)
        return capture(model.network, model.spec, text, [2]).heads, text

    (pooled, _), (tokens, text) = rows("mean"), rows("every")
    count = sum(source.sentence == 0 for source in text.sources)
    assert count > 3 * model.spec.positions
    assert_close(pooled, torch.stack([tokens[:count].mean(0), tokens[count:].mean(0)]))


@given(st.text("a 中é😀", max_size=12), st.lists(st.integers(0, 40)), st.binary(max_size=3))
def test_bytes_map_to_the_characters_that_they_belong_to(text, cuts, junk):
    data = (text.encode() + junk + text.encode())[1:-1]
    bounds = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    decoded, offsets = decode_pieces([data[start:stop] for start, stop in pairwise(bounds)])
    assert decoded == data.decode("utf-8", "replace")
    characters = [len(data[:stop].decode("utf-8", "replace")) for stop in range(len(data) + 1)]
    assert offsets == [(characters[a + 1] - 1, characters[b]) for a, b in pairwise(bounds)]
