"""The structural probes, with their activations on a card."""

import pytest
import torch
from tiny_corpora import corpus, embedded

from lingprobe.linear.grid import SolverSettings
from lingprobe.probing.statistics import Bootstrap
from lingprobe.probing.structure import build_tree_task


@pytest.fixture(scope="module")
def planted():
    torch.manual_seed(0)
    sentences, sources = corpus(40, 0, shortest=11)
    values = embedded(sentences)
    return build_tree_task(sources, sources, 0), torch.stack([values, torch.randn_like(values)], 1)


@pytest.mark.every_card
def test_the_scores_are_the_hosts(planted):
    (task, values), found = planted, []
    for own in values, values.cuda():
        probes = task.fit(own, SolverSettings(max_iter=8))
        found.append(torch.cat(list(task.evaluate(probes, own, Bootstrap(40, 0, 0)).values())))
    assert found[0][0, 0] > 0.7 > 0.5 > found[0][0, 1]
    torch.testing.assert_close(found[1][:2], found[0][:2], rtol=0, atol=0.05)


def test_an_epoch_waits_for_the_card_at_most_once_for_each_probe(planted, pretend):
    (task, values), syncs = planted, []
    for epochs in 1, 4:
        with pretend.counting() as counts:
            task.fit(values.cuda(), SolverSettings(max_iter=epochs))
        syncs.append(counts.syncs)
    assert syncs[1] - syncs[0] <= 2 * 3
