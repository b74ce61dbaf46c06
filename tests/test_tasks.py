from dataclasses import replace

import pytest
from tiny_models import sample_sentences

from lingprobe.corpus.sentence import Word
from lingprobe.models.encoding import RowSource
from lingprobe.probing.baselines import baseline_scores
from lingprobe.probing.splits import split
from lingprobe.probing.tasks import TaskOptions, UnfitTask, build_task


def task_of(name, train, test, ambig_min=0.15):
    """Rows are (form, tag, depth), two to a sentence."""
    rows = enumerate(train + test)
    sources = [RowSource(Word(form, 0, 0, tag, depth), form, i % 2, i // 2) for i, (form, tag, depth) in rows]
    return build_task(name, sources, len(train), TaskOptions(ambig_min))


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
    assert (task.classes, [source.type for source in task.test.sources]) == (60, ["w10"])


def test_depth_is_capped_and_unlabelled_words_are_left_out():
    task = task_of("depth", [("a", None, depth) for depth in range(20)], [("a", None, None), ("a", None, 40)])
    assert (task.train.targets.max(), task.test.targets.tolist()) == (15, [[15]])


def test_classification_baselines():
    test = tagged("b", V=2) + tagged("new", N=1) + tagged("a", UNSEEN=1)
    scores = baseline_scores(task_of("pos", tagged("a", N=8) + tagged("b", V=3, N=1), test))
    assert {score.condition: score.value for score in scores} == {"majority": 0.25, "lookup": 0.75, "position": 0.25}


def test_regression_baselines():
    scores = baseline_scores(task_of("depth", [("a", "N", 1), ("a", "N", 3)] * 6, [("a", "N", 1), ("new", "N", 3)]))
    values = {(score.condition, score.metric): score.value for score in scores}
    assert [values[name, "r2"] for name in ("majority", "lookup", "position")] == [0, 0, 1]
    assert [values[name, "spearman"] for name in ("majority", "position")] == pytest.approx([0, 1])


def test_tasks_that_cannot_run_say_why():
    with pytest.raises(UnfitTask, match="only one class"):
        task_of("pos", tagged("a", N=20), tagged("a", V=2))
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
