"""Which of SmolLM2's layers read truth, and does that transfer? Each method is a new process, from start to end."""

import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pandas
import torch

from bench.peers.statements import MODEL, SHOWN_LAYER
from bench.rows import OURS, Cases, Row
from bench.timing import shared_folder, timed_python

_SETS, _L2 = ("cities", "neg_cities", "sp_en_trans"), 0.01


def cases(device: torch.device) -> Cases:
    sizes = {"300 statements of each set": 300, "all 3,346 statements": None}
    return {case: partial(truth, case, rows) for case, rows in sizes.items()}


def truth(case: str, rows: int | None) -> Iterator[Row]:
    """Every fourth city tests. The score is the AUROC on those at one layer."""
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.csv") for name in _SETS]
        for file in files:
            table = pandas.read_csv(shared_folder() / "data/truth" / file.name, nrows=rows)
            table.assign(split=["train" if row % 8 > 1 else "test" for row in table.index]).to_csv(file, index=False)
        job = "-m", "lingprobe", "probe", "--model", MODEL, "--pool", "last", "--no-heads", "--out", Path(folder, "out")
        timed_python(*job, "--data", "elements", "--layers", "1", "--l2", _L2)  # fills the caches
        sets = "--data", files[0], "--transfer", *files[1:], "--group-column", "city", "--split-column", "split"
        seconds, megabytes, _ = timed_python(*job, *sets, "--l2", _L2)
        scores = pandas.read_csv(Path(folder, "out/results.csv")).set_index(["condition", "metric", "layer"])["value"]
        note = "with intervals, baselines and the page"
        yield Row(case, OURS, seconds, megabytes=megabytes, score=scores["probe", "auroc", SHOWN_LAYER], note=note)
        peers = ({"lmprobe": "lmprobe"} if find_spec("lmprobe") else {}) | {"plain": "transformers and scikit-learn"}
        for peer, method in peers.items():
            command, fresh = ("-m", "bench.peers.statements", peer, _L2, *files), {"LMPROBE_CACHE_DIR": folder}
            seconds, megabytes, printed = timed_python(*command, variables=fresh)
            yield Row(
                case, method, seconds, megabytes=megabytes, score=float(printed.rpartition("AUROC")[2].split()[0])
            )
