"""Labels that are independent of the features score at chance, also where texts are repeated."""

import math
import random
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_corpora import corpus
from tiny_models import tiny_model, tiny_tokenizer

from lingprobe import InputError, probe, train_head
from lingprobe.data.sentence import Sentence, Word
from lingprobe.linear.grid import SolverSettings
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.controls import online_code
from lingprobe.probing.dataset import split
from lingprobe.probing.registry import TaskOptions, build_task
from lingprobe.probing.statistics import Bootstrap
from lingprobe.probing.structure import build_tree_task


def sentence(text, document):
    return Sentence(text, [Word(text, 0, len(text))] * 3, document)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 30)), min_size=40, max_size=90), st.integers(0, 9))
def test_copies_stay_on_one_side(drawn, seed):
    pairs = [*drawn, (61, 0)]
    sentences = [sentence(f"{['a ', 'A  '][n % 2]}{text}", document) for n, (text, document) in enumerate(pairs)]
    train, test = ([own.text.split()[1] for own in part] for part in split(sentences, seed))
    assert min(len(train), len(test)) > 0
    assert (len(train) + len(test), set(train) & set(test)) == (len(sentences), set())


def test_documents_stay_whole_with_their_copies_and_but_for_a_stock_phrase():
    twice = [sentence(f"{document // 2} {n}", document) for document in range(80) for n in range(5)]
    signed = [sentence(f"{document} {n}" if n else "Thanks.", document) for document in range(40) for n in range(10)]
    for sentences in twice, signed:
        train, test = split(sentences, 0)
        assert {own.text for own in train}.isdisjoint(own.text for own in test)
        assert {own.document for own in train if own.text != "Thanks."}.isdisjoint(own.document for own in test)
        assert len(test) / len(sentences) == pytest.approx(0.25, abs=0.05)


def coin_flips(path, count, copies, seed):
    draw = random.Random(seed)
    lines = [f"{n % 2}\t{''.join(draw.choices('bcdfghjklmnpqrstvwxz', k=6))}\n" for n in range(count)] * copies
    draw.shuffle(lines)
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="module")
def wide():
    return tiny_model("gpt2", n_embd=192, n_layer=1), tiny_tokenizer()


def assert_chance(scores, independent_rows):
    """Within three standard errors. A probe that has seen the labels scores near 1."""
    assert sum(scores) / len(scores) < 0.5 + 1.5 / math.sqrt(independent_rows), scores


@pytest.mark.parametrize(("count", "seeds"), [(60, 8), (600, 1)])
def test_repeated_texts_with_random_labels(wide, tmp_path, count, seeds):
    found = defaultdict(list)
    for seed in range(seeds):
        path = coin_flips(tmp_path / "texts.tsv", count, 3, seed)
        options = {"heads": False, "controls": "code-length", "resamples": 0, "seed": seed}
        table = probe(wide, path, **options).table.query("layer == 1 and condition != 'mean-difference'")
        table = table.set_index("metric")
        found["test"].append(table.value["accuracy"])
        found["validation"].append(table.validation["accuracy"])
        found["head"].append(train_head(wide, path, l2=1e-3 if seed else "auto", seed=seed).accuracy)
        assert table.value["compression"] < 1.02
    for scores in found.values():
        assert_chance(scores, 0.15 * count * seeds)


def test_copies_add_no_confidence(wide, tmp_path):
    train, widths = coin_flips(tmp_path / "train.tsv", 40, 1, 0), []
    for copies in 1, 9:
        report = probe(wide, train, coin_flips(tmp_path / "test.tsv", 30, copies, 1), layers=[0], l2=1)
        score = report.table.query("condition == 'probe'").iloc[0]
        widths.append(score.ci_high - score.ci_low)
    assert widths[1] == pytest.approx(widths[0], rel=0.2)


def test_test_texts_that_occur_in_training_are_counted(wide, tmp_path):
    train, test = coin_flips(tmp_path / "train.tsv", 20, 1, 0), coin_flips(tmp_path / "test.tsv", 30, 1, 0)
    assert probe(wide, train, test, layers=[0], l2=1, resamples=0).notes[0].startswith("20 of 30 test texts also")
    with pytest.warns(UserWarning, match="20 of 30 test texts also occur in training"):
        train_head(wide, train, test, l2=1)
    train.write_text("a\tsame\nb\tSame\n" * 9)
    with pytest.raises(InputError, match="too few to split"):
        probe(wide, train)


def test_no_text_is_coded_by_a_probe_of_its_copy():
    torch.manual_seed(0)
    labels, copies = torch.randint(2, (12,)).tolist(), 50
    rows = [RowSource(Word("", 0, 0, str(labels[n // copies])), "", 0, n, (), n // copies) for n in range(12 * copies)]
    task, values = build_task("pos", rows, rows, TaskOptions(0.15)), torch.randn(12, 8, 64).repeat_interleave(copies, 0)
    bits, _ = online_code(task, values, torch.full((8,), 0.1).double(), SolverSettings(backend="torch"))
    assert bits.mean() > len(rows)


@pytest.mark.parametrize(("count", "cells"), [(30, 48), (300, 6)])
def test_structural_probes_of_noise_score_as_random_trees_do(count, cells):
    torch.manual_seed(0)
    _, once = corpus(count, 0, shortest=9)
    train = [own._replace(sentence=own.sentence + n * count, first_copy=own.sentence) for n in (0, 1) for own in once]
    task, values = build_tree_task(train, once, 0), torch.randn(len(once), cells, 48)
    parts = [{n for own in part for n in own.sentences.tolist()} for part in (task.kept, task.stopping, task.held)]
    assert sum(map(len, parts)) == len(set.union(*parts)) == count
    probes = task.fit(values.repeat(2, 1, 1), SolverSettings(max_iter=20))
    tested = task.evaluate(probes, torch.randn_like(values), Bootstrap(count, 0, 0))["uuas"]
    # Of the n (n - 1) / 2 pairs of words, a tree holds n - 1.
    for found, forest in (probes.validation, task.held), (tested, task.test):
        words = torch.cat([parses.scored.sum(1) for parses in forest])
        chance = (2 * (words - 1) / words).sum() / (words - 1).sum()
        assert found.mean().item() == pytest.approx(chance.item(), abs=0.04)
    # Other trees in the validation sentences change the score, and nothing in the probes.
    for parses in task.held:
        parses.trees.distances.mul_(2)
    again = task.fit(values.repeat(2, 1, 1), SolverSettings(max_iter=20))
    assert (again.distance.equal(probes.distance), again.validation.equal(probes.validation)) == (True, False)
