from dataclasses import replace

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import sample_sentences

from lingprobe import InputError
from lingprobe.data.sentence import Word
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.controls import baseline_scores
from lingprobe.probing.dataset import split, training_rows_of
from lingprobe.probing.registry import TaskOptions, UnfitTask, build_task
from lingprobe.probing.statistics import Bootstrap


def task_of(name, train, test, ambig_min=0.15, valence=None):
    """Rows are (form, tag, depth, ...), as in a Word, two to a sentence."""
    rows = enumerate(train + test)
    sources = [RowSource(Word(form, 0, 0, *tags), form, i % 2, i // 2) for i, (form, *tags) in rows]
    return build_task(name, sources[: len(train)], sources[len(train) :], TaskOptions(ambig_min, valence))


def tagged(form, **counts):
    return [(form, tag, 0) for tag, count in counts.items() for _ in range(count)]


def test_ambiguity_is_decided_on_the_training_rows_alone():
    train = tagged("run", N=17, V=3) + tagged("rare", N=4, V=3) + tagged("mostly", N=18, V=2) + tagged("late", N=9)
    test = tagged("late", N=9, V=9) + tagged("run", V=1)
    task = task_of("pos-ambiguous", train, test)
    assert {source.type for source in task.train.sources + task.test.sources} == {"run"}
    assert {source.type for source in task_of("pos-ambiguous", train, test, 0.1).train.sources} == {"run", "mostly"}


def test_identity_takes_the_sixty_commonest_training_types():
    train = [row for number in range(70) for row in tagged(f"w{number}", N=number + 1)]
    task = task_of("identity", train, tagged("w0", N=500) + tagged("w10", N=1))
    assert (len(task.classes), [source.type for source in task.test.sources]) == (60, ["w10"])


def test_depth_is_capped_and_unlabelled_words_are_left_out():
    task = task_of("depth", [("a", None, depth) for depth in range(20)], [("a", None, None), ("a", None, 40)])
    assert (task.train.targets.max(), task.test.targets.tolist()) == (15, [[15]])


def test_classification_baselines():
    test = tagged("b", V=2) + tagged("new", N=1) + tagged("a", UNSEEN=1)
    scores = baseline_scores(task_of("pos", tagged("a", N=8) + tagged("b", V=3, N=1), test), Bootstrap(2, 0, 0))
    values = {(score.condition, score.metric): score.value for score in scores}
    assert [values[name, "accuracy"] for name in ("majority", "lookup", "position")] == [0.25, 0.75, 0.25]
    assert [values[name, "balanced_accuracy"] for name in ("majority", "lookup")] == pytest.approx([1 / 3, 2 / 3])


def test_regression_baselines():
    task = task_of("depth", [("a", "N", 1), ("a", "N", 3)] * 6, [("a", "N", 1), ("new", "N", 3)])
    scores = baseline_scores(task, Bootstrap(1, 0, 0))
    values = {(score.condition, score.metric): score.value for score in scores}
    assert [values[name, "r2"] for name in ("majority", "lookup", "position")] == [0, 0, 1]
    assert [values[name, "spearman"] for name in ("majority", "position")] == pytest.approx([0, 1])


def test_tasks_that_cannot_run_say_why():
    with pytest.raises(UnfitTask, match="only one class"):
        task_of("pos", tagged("a", N=20), tagged("a", V=2))
    with pytest.raises(UnfitTask, match="which has N, V; the test has NOUN"):
        task_of("pos", tagged("a", N=9, V=9), tagged("a", NOUN=2))
    with pytest.raises(UnfitTask, match="4 to train on"):
        task_of("pos", tagged("a", N=2, V=2), tagged("a", V=2))


@pytest.mark.parametrize("documents", [True, False])
def test_the_split(documents):
    sentences = [replace(sentence, document=sentence.document * documents) for sentence in sample_sentences()]
    train, test = split(sentences, seed=0)
    words = [sum(len(sentence.words) for sentence in part) for part in (train, test)]
    assert len(train) + len(test) == len(sentences)
    assert words[1] / sum(words) == pytest.approx(0.25, abs=0.02)
    assert documents == {sentence.document for sentence in train}.isdisjoint(sentence.document for sentence in test)
    assert split(sentences, seed=0)[1] == test != split(sentences, seed=1)[1]


def test_columns_and_features():
    rows = [
        ("she", "PRON", 1, 1, "nsubj:pass", "PRP", "Case=Nom|Number=Sing"),
        ("cats", "NOUN", 1, 1, "obj", "NNS", "Number=Plur|Number[psor]=Sing"),
        ("his", "PRON", 1, 1, None, None, "Number[psor]=Plur"),
    ]
    found = {name: task_of(name, rows * 5, rows) for name in ("deprel", "xpos", "feat:Number", "feat:Number[psor]")}
    assert {name: [task.classes[n] for n in task.test.targets] for name, task in found.items()} == {
        "deprel": ["nsubj:pass", "obj"],
        "xpos": ["PRP", "NNS"],
        "feat:Number": ["Sing", "Plur"],
        "feat:Number[psor]": ["Sing", "Plur"],
    }
    assert found["feat:Number[psor]"].test.rows.tolist() == [1, 2]


def test_valence_with_the_built_in_lists_and_the_users(tmp_path):
    rows = [("Good",), ("table",), ("awful",), ("chair",)]
    built_in = task_of("valence", rows * 5, rows)
    assert (built_in.test.rows.tolist(), built_in.test.targets.tolist()) == ([0, 2], [1, 0])
    files = tmp_path / "plus.txt", tmp_path / "minus.txt"
    files[0].write_bytes("\ufeff; liked\r\n Chair \r\n".encode())
    files[1].write_text("table")
    own = task_of("valence", rows * 5, rows, valence=files)
    assert (own.classes, own.test.rows.tolist(), own.test.targets.tolist()) == (
        ["negative", "positive"],
        [1, 3],
        [0, 1],
    )
    files[1].write_text("table\nchair")
    with pytest.raises(InputError, match="'chair' is in both"):
        TaskOptions(0.15, files)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=20))
def test_sequences_split_at_the_third_quartile_of_their_rows(counts):
    sequences = numpy.arange(len(counts)).repeat(counts)
    trained = (sequences <= numpy.quantile(sequences, 0.75)) & (sequences < len(counts) - 1)
    assert training_rows_of(counts) == trained.sum()
