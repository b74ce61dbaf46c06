import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_corpora import line
from tiny_models import sample_sentences

from lingprobe import InputError
from lingprobe.data.conllu import read_conllu
from lingprobe.data.sentence import POOLERS, word_tokens

CLEAN = (
    "# newdoc id = a\n"
    + line(1, "I", 4, "PRON")
    + line("2-3", "don't")
    + line(2, "do", 4)
    + line(3, "n't", 2)
    + line(4, "go", 0)
    + line("4.1", "ghost")
    + line("5-6", "du", misc="Gloss=x|SpaceAfter=No")
    + line(5, "de", 6)
    + line(6, "le", 4)
    + line(7, "#", 4, "_")
    + "\n# newdoc\n"
    + line(1, "10 000", 2)
    + line(2, "_")
    + "\n"
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "tree.conllu"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_conllu(path)

    return read


def test_text_spans_and_labels(read):
    first, second = read(CLEAN)
    assert first.text == "I don't go du#"
    assert [first.text[word.start : word.end] for word in first.words] == ["I", "do", "n't", "go", "du", "du", "#"]
    assert [word.depth for word in first.words] == [1, 1, 2, 0, 2, 1, 1]
    assert (first.words[0].upos, first.words[-1].upos) == ("PRON", None)
    assert (second.text, [word.depth for word in second.words]) == ("10 000 _", [None, None])
    assert first.document != second.document


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        "\n\n" + CLEAN.replace("\n\n", "\n \t\n\n"),
        CLEAN.replace("\n", " \t\n"),
    ],
)
def test_files_as_people_save_them(read, saved):
    assert read(saved) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (line(1, "a", 0) + line(2, "b", 3) + line(3, "c", 2), ":2: .*cycle"),
        (line(1, "a", 1), ":1: .*cycle"),
        (line(1, "a", 0) + line(2, "b", 0), ":2: .*second root"),
        (line(1, "a", 0) + line(2, "b", 9), ":2: HEAD '9'"),
        (line(1, "a", "-1"), ":1: HEAD '-1'"),
        (line(1, "a", 0) + line(1, "b", 0), ":2: .*blank line missing"),
        (line("x", "a", 0), ":1: 'x' is not a word ID"),
        (line("1-3", "ab") + line(1, "a", 0) + line(2, "b", 1), ":1: .*runs past"),
        (line("1-2", "ab") + line(1, "a", 0) + line("2-3", "bc"), ":3: .*overlaps"),
        (line("0.1", "a"), ":1: .*no words"),
        (line(1, "", 0), ":1: column 2 is empty"),
        ("# text\nJust a sentence.\n", ":2: expected 10 tab-separated"),
        (b"# a\n" + line(1, "café", 0).encode("latin-1"), ":2: not UTF-8"),
        ("# nothing\n", " holds no sentences"),
    ],
)
def test_malformed_files(read, content, message):
    with pytest.raises(InputError, match=r"tree\.conllu" + message):
        read(content)


FORMS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\t\r\n "), min_size=1, max_size=4)


@given(st.lists(st.tuples(FORMS, st.booleans()), min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_random_trees_round_trip(read, words, random):
    order = random.sample(range(1, len(words) + 1), len(words))
    heads, depths = {order[0]: 0}, {order[0]: 0}
    for word in order[1:]:
        heads[word] = random.choice(list(heads))
        depths[word] = depths[heads[word]] + 1
    lines = [
        line(i, form, heads[i], misc="SpaceAfter=No" if tight else "_") for i, (form, tight) in enumerate(words, 1)
    ]
    (sentence,) = read("".join(lines))
    assert [sentence.text[word.start : word.end] for word in sentence.words] == [form for form, _ in words]
    assert [word.depth for word in sentence.words] == [depths[i] for i in sorted(depths)]


@given(st.integers(0, len(CLEAN) - 1), st.text("0123456789-._#\t\n x²", max_size=3))
def test_damage_gives_sentences_or_a_clear_error(read, place, junk):
    try:
        outcome = all(sentence.words for sentence in read(CLEAN[:place] + junk + CLEAN[place + 1 :]))
    except InputError as error:
        outcome = "tree.conllu:" in str(error)
    assert outcome


def test_a_very_deep_tree(read):
    (sentence,) = read("".join(line(i, "a", (i + 1) % 5001) for i in range(1, 5001)))
    assert sentence.words[0].depth == 4999


def test_pools(read):
    sentence = read(CLEAN)[0]
    offsets = [(0, 1), (1, 5), (5, 7), (7, 9), (9, 10), (11, 13)]  # I| don|'t| g|o|du, and nothing for "#"
    spans = [(0, 0, 1), (1, 1, 2), (2, 1, 3), (3, 3, 5), (4, 5, 6), (5, 5, 6)]
    rows = {name: pooler.rows(sentence, offsets, word_tokens(sentence, offsets)) for name, pooler in POOLERS.items()}
    assert rows["mean"] == spans
    assert rows["first"] == [(word, start, start + 1) for word, start, _ in spans]
    assert rows["last"] == [(word, stop - 1, stop) for word, _, stop in spans]
    assert [row.word for row in rows["every"]] == [0, 1, 2, 3, 3, 4]


def test_the_sample_is_big_enough_and_fully_labelled():
    words = [word for sentence in sample_sentences() for word in sentence.words]
    assert len(words) >= 15_000
    assert all(word.upos and word.depth is not None for word in words)


@given(st.permutations(range(10)), st.booleans())
def test_columns_in_the_order_that_the_file_declares(read, order, with_lemmas):
    def rewritten(cells, extra):
        return [cells[column] for column in order if with_lemmas or column != 2] + [extra]

    names = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
    plain = CLEAN.replace("\t#\t", "\t+\t")  # in the first column, it would open a comment
    rows = ["\t".join(rewritten(row.split("\t"), "*")) if "\t" in row else row for row in plain.split("\n")]
    header = f"# global.columns = {' '.join(rewritten(names, 'PARSEME:MWE'))}"
    assert read("\n".join([header, *rows])) == read(plain)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# global.columns = FORM UPOS\na\tX\n", ":1: global.columns must name ID and FORM"),
        ((line(1, "_", 0) + line(2, "_", 1) + "\n") * 2, " has no text"),
    ],
)
def test_treebanks_without_their_words(read, content, message):
    with pytest.raises(InputError, match=rf"tree\.conllu{message}"):
        read(content)
