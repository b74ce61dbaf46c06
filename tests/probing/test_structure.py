import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path
from scipy.stats import spearmanr
from tiny_corpora import LONGEST, corpus, embedded
from torch.testing import assert_close

from lingprobe import InputError
from lingprobe.data.sentence import ROOT, Word
from lingprobe.linear.grid import SolverSettings
from lingprobe.linear.structural import DEPTH, DISTANCE
from lingprobe.models.tokenization import RowSource
from lingprobe.probing.statistics import Bootstrap
from lingprobe.probing.structure import TreeProbes, build_tree_task, chain, example_trees, gather_parses


def path_lengths(words):
    edges = numpy.array([[word.head == other for other in range(len(words))] for word in words])
    return shortest_path(edges, directed=False)


@given(st.integers(0, 1000))
def test_gold_distances_run_through_words_that_have_no_row(seed):
    (words,), sources = corpus(1, seed, shortest=4)
    kept = sources[::2]
    (parses,) = gather_parses([source for source in kept for _ in range(2)])
    assert parses.trees.rows.tolist() == [list(range(1, 2 * len(kept), 2))]
    assert parses.trees.distances[0].tolist() == path_lengths(words)[::2, ::2].tolist()
    assert parses.trees.depths[0].tolist() == [word.depth for word in words[::2]]


@pytest.mark.parametrize("objective", [DISTANCE, DEPTH])
def test_the_gradients_are_autograds(objective):
    trees = gather_parses(corpus(30, 0, shortest=LONGEST)[1])[0].trees
    points = torch.randn(2, 30, LONGEST, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    errors = objective.errors(points, trees)
    errors.abs().flatten(2).mean(2).sum().backward()
    assert_close(objective.gradient(points.detach(), errors.detach().sign()), points.grad)


@pytest.mark.parametrize("seed", range(3))
def test_the_metrics_are_scipys(seed):
    torch.manual_seed(seed)
    sentences, sources = corpus(60, seed)
    values = (embedded(sentences) + 0.3 * torch.randn(len(sources), LONGEST)).double()
    identity = torch.eye(LONGEST).double()[None]
    probes = TreeProbes(identity, identity, torch.ones(1), torch.ones(1))
    found = build_tree_task(sources, sources, 0).evaluate(probes, values[:, None], Bootstrap(60, 0, 0))
    hits, roots, by_length = [], [], {}
    for words, points in zip(sentences, values.split([len(words) for words in sentences]), strict=True):
        if len(words) == 1:
            continue
        distances, gold, norms = torch.cdist(points, points).numpy(), path_lengths(words), points.norm(dim=1).numpy()
        scored = numpy.flatnonzero([word.upos == "X" for word in words])
        hits += list(
            gold[numpy.ix_(scored, scored)][minimum_spanning_tree(distances[numpy.ix_(scored, scored)]).nonzero()] == 1
        )
        roots.append(words[scored[norms[scored].argmin()]].head == ROOT)
        if len(words) >= 5:
            order = numpy.mean([spearmanr(*pair).statistic for pair in zip(distances, gold, strict=True)])
            by_length.setdefault(len(words), []).append([order, spearmanr(norms, [w.depth for w in words]).statistic])
    orders = numpy.mean([numpy.mean(own, axis=0) for own in by_length.values()], axis=0)
    expected = [numpy.mean(hits), orders[0], numpy.mean(roots), orders[1]]
    assert [draws.item() for draws in found.values()] == pytest.approx(expected, abs=1e-6)


def test_example_trees_are_gold_where_the_geometry_is():
    torch.manual_seed(0)
    sentences, sources = corpus(60, 0)
    values = torch.stack([embedded(sentences), torch.randn(len(sources), LONGEST)], 1)
    identity = torch.eye(LONGEST).expand(2, -1, -1)
    probes = TreeProbes(identity, identity, torch.ones(2), torch.ones(2))
    exact, noise = example_trees(build_tree_task(sources, sources, 0), probes, values, sources)
    assert [len(tree.words) for tree in exact] == [8, 10, 12]
    words = next(words for words in sentences if len(words) == 8)
    edges = [tuple(sorted((i, word.head))) for i, word in enumerate(words) if word.upos == "X" and word.head != ROOT]
    assert exact[0].gold == sorted(edges)
    for right, wrong in zip(exact, noise, strict=True):
        assert right.predicted == right.gold == wrong.gold != wrong.predicted
        assert len(wrong.predicted) == len(wrong.gold)


def test_the_chain_baseline():
    words = [Word("", 0, 0, tag, 1, head) for tag, head in [("X", 2), ("PUNCT", 2), ("X", ROOT), ("X", 4), ("X", 2)]]
    sources = [RowSource(word, "", i, number, words) for number in range(3) for i, word in enumerate(words)]
    scores = build_tree_task(sources, sources, 0).measure(chain, Bootstrap(3, 0, 0))
    assert (scores["uuas"].item(), scores["root_accuracy"].item()) == (pytest.approx(2 / 3), 0)


def test_planted_trees_are_found_in_their_cell_alone():
    torch.manual_seed(0)
    sentences, sources = corpus(500, 0)
    values = torch.randn(len(sources), 3, 24)
    values[:, 1, :LONGEST], values[:, 2] = embedded(sentences), 7
    values[:, 1] = values[:, 1] @ torch.linalg.qr(torch.randn(24, 24)).Q * torch.logspace(-2, 3, 24)
    split = sum(map(len, sentences[:400]))
    task = build_tree_task(sources[:split], sources[split:], 0)
    probes = task.fit(values[:split], SolverSettings())
    scores = task.evaluate(probes, values[split:], Bootstrap(100, 0, 0))
    assert probes.converged.all()
    assert probes.validation.argmax() == 1
    assert all(draws[0, 1] > 0.9 for draws in scores.values())
    assert scores["uuas"][0, 1] > 0.99
    assert scores["uuas"][0, [0, 2]].max() < 0.45
    assert not task.fit(values[:split], SolverSettings(max_iter=2)).converged[1]
    alone = task.fit(values[:split, 1:2], SolverSettings())
    assert alone.validation.item() == pytest.approx(probes.validation[1].item(), abs=0.01)


def test_sentences_too_short_for_a_rank_correlation_and_activations_that_are_not_numbers():
    words = [Word("", 0, 0, "X", 0, ROOT), Word("", 0, 0, "X", 1, 0)]
    sources = [RowSource(word, "", i, number, words) for number in range(10) for i, word in enumerate(words)]
    task, values = build_tree_task(sources, sources, 0), torch.rand(20, 1, 3)
    probes = task.fit(values, SolverSettings())
    scores = task.evaluate(probes, values, Bootstrap(10, 100, 0))
    assert (scores["uuas"].eq(1).all(), scores["distance_spearman"].isnan().all()) == (True, True)
    values[7] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        task.evaluate(probes, values, Bootstrap(10, 0, 0))
