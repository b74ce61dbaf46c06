"""Large jobs through the command line: `python -m bench.scale`. The whole treebank needs 20 GB of memory and disk."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pandas
import psutil

from bench.timing import shared_folder

_RANKS = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brief", action="store_true", help="only a tenth of the treebank")
    brief, whole = (
        parser.parse_args().brief,
        [shared_folder() / f"data/ud/en_ewt-ud-{part}.conllu" for part in ("train", "test")],
    )
    print("| Training words | Options | Seconds | Peak anonymous memory, GB | Largest change in a score |")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        tenth, cache = [_every_tenth_sentence(path, Path(folder)) for path in whole], f"--cache {folder}/cache"
        _compare(tenth, Path(folder), ["--memory 3GB", "--memory 1GB", cache, cache, "two ranks"])
        if not brief:
            _compare(whole, Path(folder), ["--memory 3GB", "--memory 21GB"])


def _every_tenth_sentence(path: Path, folder: Path) -> Path:
    (folder / path.name).write_text("\n\n".join(path.read_text("utf-8").split("\n\n")[::10]), "utf-8")
    return folder / path.name


def _compare(files: list[Path], folder: Path, variants: list[str]) -> None:
    """Scores are compared with those of the first variant."""
    first = None
    for variant in variants:
        launcher, options = (_RANKS, []) if variant == "two ranks" else ([], variant.split())
        places = "--data", files[0], "--test", files[1], "--out", folder / "out"
        seconds, peak = _run(["-m", *launcher, "lingprobe", "probe", *map(str, places), *options])
        table = pandas.read_csv(folder / "out/results.csv")
        first = table if first is None else first
        change, words = (table["value"] - first["value"]).abs().max(), table["train_rows"].max()
        print(f"| {words:,} | {variant} | {seconds:.1f} | {peak / 1e9:.2f} | {change:.1g} |", flush=True)


def _run(arguments: list[str]) -> tuple[float, int]:
    """Seconds, and the most anonymous memory that the process and its children held."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                held = (own.memory_info() for own in [process, *process.children(recursive=True)])
                peak = max(peak, sum(own.rss - own.shared for own in held))
            time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    return time.perf_counter() - start, peak


if __name__ == "__main__":
    main()
