"""The default study through memory, the disk, a cache and two ranks. The whole treebank needs 20 GB of disk."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas
import torch

from bench import ewt
from bench.rows import OURS, Cases, Row
from bench.timing import timed_python
from lingprobe.activations.store import scratch_folder

_KEY = ["task", "condition", "layer", "head", "metric"]
_TWO_RANKS = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 -m"
_SMALL = {
    "`--memory 3GB`, which holds it all": "lingprobe probe --memory 3GB",
    "`--memory 1GB`, through the disk": "lingprobe probe --memory 1GB",
    "`--cache`, empty": "lingprobe probe --cache {cache}",
    "`--cache`, filled": "lingprobe probe --cache {cache}",
    "two ranks of one thread": f"{_TWO_RANKS} lingprobe probe --device cpu",
}
_LARGE = {
    "`--memory 3GB`, through the disk": "lingprobe probe --memory 3GB",
    "`--layers 1-3`, in memory": "lingprobe probe --layers 1-3 --memory 8GB",
}


def cases(device: torch.device) -> Cases:
    jobs = {"20,455 words": (10, _SMALL), "204,577 words": (1, _LARGE)}
    return {case: partial(_variants, case, *job) for case, job in jobs.items()}


def _variants(case: str, every: int, commands: dict[str, str]) -> Iterator[Row]:
    """On one sentence in `every`. The error is the largest change in any score from the first command's."""
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        train, test, out, cache = (Path(folder, name) for name in ("train.conllu", "test.conllu", "out", "cache"))
        for path in (train, test):
            path.write_text("\n\n".join(ewt.treebank(path.stem).read_text("utf-8").split("\n\n")[::every]), "utf-8")
        first = None
        for method, command in commands.items():
            arguments = (word.format(cache=cache) for word in command.split())
            seconds, megabytes, _ = timed_python("-m", *arguments, "--data", train, "--test", test, "--out", out)
            scores = pandas.read_csv(out / "results.csv").fillna({"layer": -1, "head": -1}).set_index(_KEY)["value"]
            first, peak = scores if first is None else first, None if _TWO_RANKS in command else megabytes
            yield Row(case, f"{OURS}, {method}", seconds, megabytes=peak, error=(scores - first).abs().max())
