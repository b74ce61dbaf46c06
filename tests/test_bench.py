"""The benchmarks run, their peers are right, and the pages show their rows. Nothing here is timed."""

import sys

import pandas
import psutil
import pytest
import torch

from bench import pages
from bench.contest import COMPILED, ORIGINAL, contest, peers_for
from bench.gpu import __main__ as gpu
from bench.problems import Shape, synthetic
from bench.rows import OURS, RESULTS, Row, read_rows, record, run_cases
from bench.suites import few_rows

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "shape", [Shape(300, 3, 12, 2), Shape(300, 3, 12, 5), Shape(300, 3, 12, 0), Shape(40, 2, 90, 0)], ids=str
)
def test_every_peer_reaches_the_same_optimum(shape):
    problem = synthetic(shape, CPU)
    peers = {name: peer for name, peer in peers_for(problem).items() if name not in (COMPILED, ORIGINAL)}
    rows = list(contest("case", problem, peers, budget=0))
    assert [row.method for row in rows] == [OURS, *peers]
    assert all(-1e-6 < row.error < 2e-4 for row in rows), rows
    assert all(abs(row.score_difference) < 0.01 for row in rows[1:]), rows
    assert rows[1].timed_on == f"1 of {shape.cells} cells"


@pytest.mark.parametrize("classes", [2, 3])
def test_the_peers_for_few_rows_reach_the_same_objective_and_score(classes):
    rows = list(few_rows.race("case", lambda: synthetic(Shape(80, 1, 100, classes), CPU), budget=0))
    assert [row.method for row in rows if row.case == "case, auto"] == [OURS, "scikit-learn", "Newton-CG"]
    assert all(-1e-6 < row.error < 2e-4 for row in rows if row.case == "case"), rows
    assert all(abs(row.score_difference) < 0.1 for row in rows if row.method != OURS), rows


def test_new_rows_take_the_place_of_their_case_alone(tmp_path):
    path = tmp_path / "rows.csv"
    record(path, "shapes", [Row("1", OURS, 1.0), Row("1", "torch", 4.0), Row("2", OURS, 2.0)], CPU)
    record(path, "gpt2", [Row("1", OURS, 9.0)], CPU)
    record(path, "shapes", [Row("1", OURS, 3.0), Row("1", "Newton", 9.0, "1 of 9 cells")], CPU)
    rows = read_rows(path)
    assert rows["seconds"].tolist() == [3, 9, 2, 9]
    assert rows["versions"].str.contains(torch.__version__, regex=False).all()
    assert pages.side_by_side(rows[:3]).splitlines()[2:] == ["| 1 | 3.00 | 3.0×\\* |", "| 2 | 2.00 |  |"]


def test_filling_a_page_changes_only_its_tables(tmp_path):
    record(tmp_path / "rows.csv", "study", [Row("a", OURS, 1.0), Row("b", OURS, 2.0)], CPU)
    (page := tmp_path / "page.md").write_text(
        "<!-- rows: study -->\n<!-- end -->\nKept\n<!-- rows: study b -->\nOld\n<!-- end -->"
    )
    first, second = pages.filled(page, read_rows(tmp_path / "rows.csv")).split("Kept")
    assert (first.count(OURS), second.count(OURS), "Old" in second) == (2, 1, False)


@pytest.mark.parametrize("page", pages.PAGES, ids=lambda page: page.name)
def test_the_pages_show_the_committed_rows(page):
    assert pages.filled(page, read_rows(RESULTS)) == page.read_text(encoding="utf-8")


def test_the_gpu_command_runs_dry(tmp_path, capsys):
    pytest.importorskip("triton")
    # tests/gpu runs every stage.
    assert gpu.main(["ridge", "--dry-run", "--out", str(tmp_path)]) == 0, (tmp_path / "log.txt").read_text()
    rows = pandas.read_csv(tmp_path / "rows.csv")
    assert set(rows["suite"]) == {"ridge"}
    assert rows["error"].dropna().lt(2e-3).all()
    assert "| 60 × 2 × 8, ridge |" in capsys.readouterr().out
    assert sum(gpu.LIMITS.values()) + 30 < 8 * 60


def test_a_crash_or_a_hang_ends_only_its_own_stage(tmp_path):
    def outcome(code, limit=60):
        return gpu.run_apart([sys.executable, "-c", code], {}, limit, tmp_path / "log.txt")

    assert outcome("import os; os.abort()").startswith("FAILED")
    before = psutil.Process().children(recursive=True)
    assert outcome("import time; time.sleep(600)", limit=0.5).startswith("STOPPED")
    assert psutil.Process().children(recursive=True) == before
    assert outcome("pass") == "passed"


def test_a_failing_case_keeps_its_rows_and_spares_the_next(tmp_path):
    def failing():
        yield Row("first", OURS, 1.0)
        raise RuntimeError

    cases = {"first": failing, "second": lambda: [Row("second", OURS, 2.0)]}
    assert not run_cases("stage", cases, tmp_path / "rows.csv", CPU)
    assert read_rows(tmp_path / "rows.csv")["case"].tolist() == ["first", "second"]
