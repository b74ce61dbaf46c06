import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from test_tasks import tagged, task_of
from tiny_models import tiny_model, tiny_tokenizer

from lingprobe import probe
from lingprobe.linear.grid import VALIDATION_SHARE, SolverSettings, hold_out
from lingprobe.probing.controls import online_code
from lingprobe.probing.statistics import Bootstrap


def test_a_control_task_labels_each_type_once_at_the_real_frequencies():
    words = [row for number in range(1000) for row in tagged(f"w{number}", **{"N" if number % 5 else "V": 2})]
    task = task_of("pos", words, words[:200] + tagged("new", N=2))
    control = task.control_task(torch.Generator().manual_seed(0))
    labels = control.train.targets
    assert torch.equal(labels[::2], labels[1::2])
    assert torch.equal(labels[:200], control.test.targets[:200])
    assert labels.double().mean() == pytest.approx(0.2, abs=0.04)
    assert (labels == task.train.targets).double().mean() == pytest.approx(0.8**2 + 0.2**2, abs=0.04)


def test_the_online_code_is_that_of_scikit_learns_probes():
    torch.manual_seed(0)
    labels, count, l2 = torch.arange(3000) % 3, 3000, 1e-3
    labels[:6] = 0
    values = torch.randn(count, 1, 5).double() + torch.eye(3, 5)[labels, None]
    task = task_of("pos", [("w", "abc"[label]) for label in labels], tagged("w", a=1))
    bits, converged = online_code(task, values, torch.tensor([l2]).double(), SolverSettings())
    expected = 3 * math.log2(3) - 3 * math.log2(4 / 6) - 2 * math.log2(7 / 9) - 4 * math.log2(1 / 9)
    ends = [12, 24, 48, 96, 188, 375, 750, 1500, 3000]
    for start, stop in pairwise(ends):
        X = StandardScaler().fit(values[:start, 0]).transform(values[:stop, 0])
        fitted = LogisticRegression(C=1 / (count * l2), tol=1e-8).fit(X[:start], labels[:start])
        chances = torch.tensor(fitted.predict_proba(X[start:]))[torch.arange(stop - start), labels[start:stop]]
        expected -= ((start * chances + 1) / (start + 3)).log2().sum()
    assert (bits.item(), converged.item()) == (pytest.approx(float(expected), rel=2e-3), True)


@pytest.mark.parametrize("name", ["pos", "depth"])
@pytest.mark.parametrize("l2", [0.01, "auto"])
def test_validation_is_the_held_out_score_of_a_fit_to_the_other_rows(name, l2):
    torch.manual_seed(0)
    labels = torch.randint(3, (3000,))
    values = torch.randn(3000, 2, 5) + torch.eye(3, 5)[labels, None] * torch.tensor([[1.0], [2.0]])
    task = task_of(name, [("w", "abc"[label], int(label)) for label in labels], tagged("w", a=1))
    probes = task.fit(values, SolverSettings(l2, validate=True))
    kept, held = map(task.train.take, hold_out(task.train.sentences, VALIDATION_SHARE, 0))
    inner = replace(task, train=kept, test=held)
    expected, _ = inner.evaluate(inner.fit(values, SolverSettings(), probes.l2), values, Bootstrap(1500, 0, 0)).values()
    # Not exact: the study's fit is standardised on all training rows, and for classes is not run to convergence.
    assert probes.validation.tolist() == pytest.approx(expected[0].tolist(), abs=0.005 if name == "pos" else 1e-4)


def test_every_control_in_one_run(treebank):
    model = tiny_model("gpt2")
    table = probe((model, tiny_tokenizer()), *treebank, "pos,depth", controls=True).table.fillna({"head": 0})
    rows = {name: own.set_index(["task", "metric", "layer", "head"]) for name, own in table.groupby("condition")}
    real, control = rows["probe"], rows["control-task"]
    assert control.l2.tolist() == real.l2.tolist()
    assert rows["selectivity"].value.tolist() == pytest.approx((real.value - control.value).tolist())
    assert rows["selectivity"].ci_low.tolist() == pytest.approx((-control.change_ci_high).tolist())
    assert rows["random-weights"].index.equals(real.index)
    assert rows["random-weights"].change.ne(0).mean() > 0.9
    narrow = rows["random-projection"]
    assert narrow.index.equals(real.query("head == 0").index)
    assert (narrow.query("metric == 'accuracy'").change < 0).all()
    assert set(rows["online-code"].index.droplevel([2, 3])) == {("pos", "code_length"), ("pos", "compression")}
    assert table.converged.all()
    alone = probe((model, tiny_tokenizer()), *treebank, "depth", controls="random-projection").table
    assert alone.query("condition == 'random-projection'").value.tolist() == narrow.value["depth"].tolist()
