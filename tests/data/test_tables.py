"""Every kind of source gives the same rows, and a bad one gets an error that names the place and the flag."""

import json

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingprobe import InputError
from lingprobe.data.labelled import read_set
from lingprobe.data.tables import Columns, is_table, named_sets
from lingprobe.data.unlabelled import read_unlabelled

TEXTS = ["NA", "None", "007", "1.0", 'Say "no", café', "two\nlines", "# a heading", "a\tb; c", "null", "2024-01-02"]
FRAME = pandas.DataFrame(
    {"claim": TEXTS, "truth": ["NA", "None"] * 5, "size": [n / 4 for n in range(10)], "part": ["train", "test"] * 5}
).assign(pair=[f"{n // 2:03}" for n in range(10)])
NAMED = Columns.of("claim", "truth", "size", "pair", "part")
CHAT = [{"role": "user", "content": "Hi, 'you'"}, {"role": "assistant", "content": "Hello"}]


class Dataset:
    """What is used of `datasets.Dataset`."""

    def __init__(self, frame):
        self.to_pandas = frame.copy


def saved(path, write, **options):
    write(path, **options)
    return path


SOURCES = {
    "frame": lambda frame, folder: frame.set_axis(range(len(frame), 0, -1)),
    "dataset": lambda frame, folder: Dataset(frame),
    "rows": lambda frame, folder: frame.to_dict("records"),
    "columns": lambda frame, folder: frame.to_dict("list"),
    "csv": lambda frame, folder: saved(folder / "a.csv", frame.to_csv, index=False),
    "quoted": lambda frame, folder: saved(folder / "a.csv", frame.to_csv, quoting=1),
    "tsv": lambda frame, folder: saved(folder / "a.tsv", frame.to_csv, sep="\t", index=False),
    "excel": lambda frame, folder: saved(
        folder / "A.CSV", frame.to_csv, index=False, sep=";", decimal=",", lineterminator="\r\n", encoding="utf-8-sig"
    ),
    "jsonl": lambda frame, folder: saved(folder / "a.jsonl", frame.to_json, orient="records", lines=True),
    "json": lambda frame, folder: saved(folder / "a.json", frame.to_json, orient="records"),
    "parquet": lambda frame, folder: saved(folder / "a.parquet", frame.to_parquet),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_keeps_text_as_it_was_written(kind, tmp_path):
    found = read_set(SOURCES[kind](FRAME, tmp_path), "data", NAMED)
    assert [own.text for own in found.sentences] == TEXTS
    assert found.labels == {"label": [["NA"], ["None"]] * 5, "target:size": [[n / 4] for n in range(10)]}
    assert (found.groups, found.held) == (FRAME.pair.tolist(), [False, True] * 5)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_holds_chats_and_words(kind, tmp_path):
    frame = pandas.DataFrame({"messages": [CHAT, CHAT[:1]], "label": [True, False]})
    found = read_set(SOURCES[kind](frame, tmp_path), "data", Columns())
    assert [own.chat.messages for own in found.sentences] == [CHAT, CHAT[:1]]
    assert found.classes("label") == ["True", "False"]
    frame = pandas.DataFrame({"tokens": [["Ann", "ran"], ['"']], "ner_tags": [[1, 0], [0]]})
    found = read_set(SOURCES[kind](frame, tmp_path), "data", Columns())
    assert [[word.form for word in own.words] for own in found.sentences] == frame.tokens.tolist()
    assert found.labels == {"label": [["1", "0"], ["0"]]}


@given(st.lists(st.text('x",;\t\n é#').map(lambda text: f"({text})"), min_size=1), st.sampled_from(",;\t"))
def test_what_pandas_writes_is_read_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / ("a.tsv" if delimiter == "\t" else "a.csv")
    pandas.DataFrame({"label": "a", "text": texts}).to_csv(path, sep=delimiter, index=False)
    assert [own.text for own in read_set(path, "data", Columns()).sentences] == texts


def test_plain_quotes_between_tabs_join_no_rows(tmp_path):
    (path := tmp_path / "a.tsv").write_text('a\t"Stop\nb\tsix feet 2"\n')
    assert [own.text for own in read_set(path, "data", Columns()).sentences] == ['"Stop', 'six feet 2"']


def test_columns_without_a_header_have_numbers(tmp_path):
    (path := tmp_path / "a.tsv").write_text("x\tgood\tid\nz\tbad\tid\n")
    found = read_set(path, "data", Columns.of("1", "2"))
    assert ([own.text for own in found.sentences], found.classes("label")) == (["x", "z"], ["good", "bad"])


CONLL = '-DOCSTART- -X- -X- O\n\nEU NNP B-NP B-ORG\n# # I-NP O\n\n# a note\nAnn NNP B-NP B-PER\n" " O O\n'


@pytest.mark.parametrize("name", ["eng.train", "a.txt", "a.conll", "a.tsv"])
@pytest.mark.parametrize("way", [str, lambda text: "\ufeff" + text.replace("\n", " \r\n"), str.rstrip])
def test_conll2003(name, way, tmp_path):
    (path := tmp_path / name).write_bytes(way(CONLL * 2).encode())
    found = read_set(path, "data", Columns.of(label=["label", "chunk"]))
    assert is_table(path)
    assert [(own.text, own.document) for own in found.sentences] == [
        ("EU #", 1),
        ('Ann "', 1),
        ("EU #", 2),
        ('Ann "', 2),
    ]
    assert found.labels["label:label"] == [["B-ORG", "O"], ["B-PER", "O"]] * 2
    assert found.labels["label:chunk"][0] == ["B-NP", "I-NP"]


@pytest.mark.parametrize("line", ["{word}\t{tag}", "{tag}\t{word}", "{word} {tag}"])
def test_a_word_and_a_tag_on_each_line(line, tmp_path):
    sentences = [[(f"Ann{n}", "B-PER"), ("ran", "O"), (f"far{n}", "O")] for n in range(4)]
    blocks = ("\n".join(line.format(word=word, tag=tag) for word, tag in own) for own in sentences)
    (path := tmp_path / "a.txt").write_text("\n\n".join(blocks))
    found = read_set(path, "data", Columns())
    assert (found.sentences[3].text, found.labels["label"][3]) == ("Ann3 ran far3", ["B-PER", "O", "O"])


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("text,label\na,1\n", {"text": "claim"}, " has no column 'claim' for --text-column; .* text, label"),
        ("text,prompt,label\na,b,1\n", {}, " has the columns 'text' and 'prompt'; choose one with --text-column"),
        ("text,label,label\na,1,0\n", {}, " has the columns 'label' and 'label'; rename one"),
        ("name,size,town\na,1,x\n", {}, " has no column of texts among name, size, town; .*--text-column"),
        ("text,size,town\na,1,x\n", {}, " has no column of labels among .*--label-column.*--target-column"),
        ('text,label\n"a\nb",1\n\n# note\nc,\n', {}, ":6: the label is missing from .*'label'.*--label-column"),
        ("text,label\na,1\n,0\n", {}, ":3: the text is missing"),
        ("text,size\na,1\nb,inf\n", {"target": "size"}, ":3: 'inf' in the column 'size' .*--target-column"),
        ('text,size\na,"1,234"\n', {"target": "size"}, ":2: '1,234' in the column 'size' is not a plain number"),
        ("text,label,part\na,1,dev\n", {"split": "part"}, ":2: .*--split-column must say train or test, not 'dev'"),
        ("text,label,town\na,1,\n", {"group": "town"}, ":2: the group is missing .*--group-column"),
        ("text,label\na,1\n", {"label": "text", "text": "text"}, ": the column 'text' cannot be both"),
    ],
)
def test_bad_files(content, columns, message, tmp_path):
    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match="a.csv" + message):
        read_set(path, "data", Columns.of(**columns))


@pytest.mark.parametrize(
    ("row", "role", "message"),
    [
        ({"text": "a"}, "last", "the label is missing"),
        ({"text": {"a": 1}, "label": 1}, "last", "must hold a string, a list of words or a list of messages"),
        ({"text": "a b", "label": [1, 0]}, "last", "holds a list, but the text is no list"),
        ({"text": [{"from": "human", "value": "Hi"}], "label": 1}, "last", 'needs a "role" and a "content"'),
        ({"text": CHAT[:1], "label": 1}, "assistant", "no assistant message .*--role"),
    ],
)
def test_bad_rows(row, role, message, tmp_path):
    rows = [{"text": CHAT, "label": 0}, row]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source, place in (path, "a.jsonl:2"), (rows, "data, row 1"):
        with pytest.raises(InputError, match=f"{place}: .*{message}"):
            read_set(source, "data", Columns.of(role=role))


def test_a_label_for_each_word():
    with pytest.raises(InputError, match=r"row 0: .* has 1 labels for 2 words"):
        read_set([{"tokens": ["a", "b"], "label": ["O"]}], "data", Columns())


def test_the_names_of_sets():
    rows = FRAME.to_dict("records")
    assert list(named_sets(["x/a.csv", FRAME, rows], "transfer")) == ["a", "transfer2", "transfer3"]
    assert list(named_sets({"own": rows, "other": "a.csv"}, "data")) == ["own", "other"]
    with pytest.raises(InputError, match=r"called 'a'.*NAME=FILE"):
        named_sets(["x/a.csv", "y/a.csv"], "data")


@pytest.mark.parametrize("cell", [json.dumps(CHAT)[:-9], repr(CHAT).replace("}, ", "}\n "), "plain text"])
def test_one_broken_chat_does_not_turn_the_others_into_strings(cell):
    cells = [json.dumps(CHAT, indent=1) + "\n", repr(CHAT).replace(": ", ":")]
    assert all(own.chat for own in read_set({"text": cells, "label": [0, 1]}, "data", Columns()).sentences)
    with pytest.raises(InputError, match="row 2: the column 'text' holds lists of messages, but"):
        read_set({"text": [*cells, cell], "label": [0, 1, 0]}, "data", Columns())


def test_half_an_emoji_is_refused(tmp_path):
    (tmp_path / "cut.jsonl").write_text('{"text": "so \\ud83d", "label": 1}')
    with pytest.raises(InputError, match=r"cut.jsonl:1: the text holds half of a character, '\\ud83d'"):
        read_set(tmp_path / "cut.jsonl", "data", Columns())


def test_an_unknown_header_of_one_column_is_no_row(tmp_path):
    (file := tmp_path / "new.csv").write_text("question\nIs it so?\nWhy not?\n")
    with pytest.raises(InputError, match="a header, 'question'; name it with --text-column"):
        read_unlabelled(file, Columns())
    for columns in Columns("question"), Columns(likely="question"):
        assert [own.text for own in read_unlabelled(file, columns)["new"].sentences] == ["Is it so?", "Why not?"]
