import csv
import io
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lingprobe import InputError
from lingprobe.data.labelled import read_labelled, read_set, require_classes, require_like_classes
from lingprobe.data.tables import Columns

EXPECTED = [("good", '"Fine", she said'), ("very bad", "No; never"), ("good", "Yes")]
TSV = 'good\t"Fine", she said\nvery bad\tNo; never\ngood\tYes\n'
CSV = 'good,"""Fine"", she said"\nvery bad,No; never\ngood,Yes\n'


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")

    def read(name, content):
        (folder / name).write_bytes(content.encode())
        return read_labelled(folder / name)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", TSV),
        ("a.txt", TSV.rstrip()),
        ("a.tsv", "\ufeffLabel\tText\r\n" + TSV.replace("\n", "\r\n")),
        ("a.tsv", "# exported, by hand\n\n" + TSV.replace("\n", " \t\n\t\n").replace("good\t", " good \t ")),
        ("a.tsv", "stars\treview\n" + TSV),
        ("a.tsv", "id\tsentence\tlabel\n" + "".join(f"7\t{text}\t{label}\n" for label, text in EXPECTED)),
        ("a.tsv", TSV.replace("\t", "\t\t")),
        ("a.tsv", '"good"\t"""Fine"", she said"\n"very bad"\t"No; never"\n"good"\t"Yes"\n'),
        ("a.tsv", '# a note\n"good"\t"""Fine"", she said"\n\n"very bad"\t"No; never"\n"good"\t"Yes"\n'),
        ("a.CSV", CSV),
        ("a.csv", "Reviews;\n;\nLabel;Text\n" + 'good;"""Fine"", she said"\nvery bad;"No; never"\ngood;Yes\n'),
        ("a.csv", '"Reviews, 2024"\n\n,label,text\n' + "".join(f"7,{line}\n" for line in CSV.splitlines())),
        ("a.tsv", "".join(f"tr\t{line}\n" for line in TSV.splitlines())),
        ("a.csv", "sep=,\n" + CSV),
        ("a.csv", '# a comment, with "one quote\n' + CSV.replace("\n", '\n# and,"another\n', 1)),
        ("a.csv", '\ufeff"label","text"\r\n' + CSV.replace("\n", ",\r\n,,\r\n")),
        ("a.csv", 'good;"""Fine"", she said"\nvery bad;"No; never"\ngood;Yes\n'),
    ],
)
def test_files_as_people_save_them(read, name, content):
    assert read(name, content) == EXPECTED


def test_values_that_look_like_something_else(read):
    texts = [("topic", "a\tb"), ("topic", "c"), ("#tag", "d")]
    assert read("a.tsv", "".join(f"{label}\t{text}\n" for label, text in texts)) == texts


def test_a_label_is_one_class_however_its_accents_are_stored(read):
    assert read("a.tsv", 'mitig\xe9\ta\nmitige\u0301\t"b\tc"\n') == [("mitig\xe9", "a"), ("mitig\xe9", "b\tc")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", TSV + "\njust text\n", ":5: the text is missing"),
        ("a.tsv", TSV + "\ttext\n", ":4: .*label is missing"),
        ("a.tsv", "1\tgood\ta\n2\tbad\tb\n", " has no column of texts among 1, good, a; .*--text-column"),
        ("a.csv", 'a,"two\nlines"\nb,one, two\n', ":3: expected 2 columns, found 3; quote"),
        ("a.csv", CSV + 'bad,"open\ngood,x\n', ":4: not valid CSV"),
        ("a.tsv", "label\ttext\n", " holds no rows"),
        ("a.tsv", "Reviews, 2024\n" + TSV, ":1: .*if it is a title"),
        ("a.tsv", CSV, " has no column of labels.*name it .csv"),
        ("a.tsv", "polarity\tphrase\n" + TSV * 2, " seems to start with a header, 'polarity' and 'phrase'"),
        ("a.csv", "id,label\n1,good\n2,bad\n", " has no column of texts among id, label"),
        ("a.csv", "1,a\n0,b\n1.0,c\n", ":3: the label '1.0' is written '1'"),
        ("a.tsv", "DET\tthe\nNOUN\tcat\n\n" * 3, " seems to hold sentences with one tagged word"),
        ("a.csv", "text,tag\n" + "the,DET\ncat,NOUN\n,\n" * 3, " seems to hold sentences with one tagged word"),
        ("a.csv", "text,label\na,1\nb,1\nc,0\nTotal,2\n", ":5: this seems to be a spreadsheet's sum"),
        ("a.csv", "", " holds no rows"),
    ],
)
def test_malformed_files(read, name, content, message):
    with pytest.raises(InputError, match=name + message):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n# a note, to skip\n"# one",a\ntwo,a\n#three,b\n'),
        ("a.csv", "text,label\n# one,a\ntwo,a\n# a note, to skip\n#three,b\n"),
        ("a.tsv", "text\tlabel\n# one\ta\n# a note\ntwo\ta\n#three\tb\n"),
        ("a.tsv", "a\t# one\n# a\tleft out\na\ttwo\nb\t#three\n"),
    ],
)
def test_a_text_may_start_as_a_comment_does(read, name, content):
    assert read(name, content) == [("a", "# one"), ("a", "two"), ("b", "#three")]


def test_a_text_of_several_lines_keeps_its_last_line_break(read):
    assert read("a.csv", 'a,"user\nHi\nassistant\n"\n') == [("a", "user\nHi\nassistant\n")]


def test_a_word_list_may_have_blank_lines_between_its_classes(read):
    assert len(read("a.tsv", "\n".join(f"{label}\tx\n{label}\ty\n" for label in "abcd"))) == 8


@pytest.mark.parametrize(
    ("label_of", "kind"),
    [
        (str, "row numbers"),
        (lambda n: f"{n % 100 * 0.37:.2f}", "measurements"),
        (lambda n: f"{n % 40},5", "measurements"),
        (lambda n: str(1950 + n % 50), "measurements"),
        (lambda n: str(n // 2), "row numbers"),
        (lambda n: f"doc-{n}", "ids"),
        (lambda n: str(n % 77), None),
        (lambda n: str(n % 11 / 2), None),
        (lambda n: f"intent-{n % 150}", None),
    ],
)
def test_labels_that_are_no_classes(label_of, kind):
    labelled = [(label_of(n), f"text {n}") for n in range(600)] * 2
    with pytest.raises(InputError, match=f"a.tsv has .*{kind}") if kind else nullcontext():
        require_classes("a.tsv", labelled)


@pytest.mark.parametrize(
    ("test", "refused"),
    [(["no", "yes"], True), (["1", "2"], True), (["0"] * 9 + ["1.0"], True), (["0", "1", "2"], False), (["1"], False)],
)
def test_test_labels_that_name_the_classes_otherwise(test, refused):
    sets = (read_set({"text": own, "label": own}, "data", Columns()) for own in (test, ["0", "1"]))
    with pytest.raises(InputError, match=f"{test[-1]}, but data has 0, 1") if refused else nullcontext():
        require_like_classes(*sets, "label", strictly=False)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.text('x",;\t\n é').map(lambda text: f"({text})")), min_size=1))
def test_csv_round_trip(read, texts):
    saved = io.StringIO()
    csv.writer(saved).writerows(texts)
    assert read("a.csv", saved.getvalue()) == texts
