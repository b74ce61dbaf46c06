"""The checks of docs/performance.md, which time nothing: `python -m bench.study [CASE ...]`."""

import argparse
import os
import tempfile
from pathlib import Path

from bench import original_script, simulations
from bench.rows import device_name, versions
from bench.timing import shared_folder
from lingprobe import defaults
from lingprobe.utils.devices import resolve_device


def original() -> None:
    """Rows, labels and scores beside ling_probe.py's."""
    script = shared_folder() / "originals/ling_probe.py"
    with tempfile.TemporaryDirectory() as folder:
        environment, checkpoint = original_script.prepare_example(Path(folder), steps=150)
        os.environ.update(environment)
        rows = original_script.own_rows(checkpoint, defaults.SEQUENCES)
        print("| Options | l2 | Same rows, labels and split | pos, less the script's | depth |\n|---|---|---|---|---|")
        for options in ((), ("--ablate", "2,1")):
            theirs, scores = original_script.run_original(script, checkpoint, defaults.SEQUENCES, *options)
            for l2 in (original_script.scripts_penalty(rows), "auto"):
                gaps = original_script.own_scores(checkpoint, l2, *options) - scores
                spans = (f"{gaps[task].min():+z.3f} to {gaps[task].max():+z.3f} |" for task in gaps)
                print(f"| {' '.join(options)} | {l2:.4} | {rows.equals(theirs)}, {len(rows):,} |", *spans)


def statistics() -> None:
    """Coverage of the 95% intervals on 2,000 simulated test sets of each size, and false alarms on shuffled labels."""
    print("| Test sentences |", *(f"{metric} |" for metric in simulations.METRICS), "\n|---|---|---|---|---|---|")
    for sentences in (50, 200, 1000):
        covered = simulations.times_covered(2000, sentences, defaults.RESAMPLES)
        print(f"| {sentences} |", *(f"{count / 2000:.1%} |" for count in covered.tolist()))
    print(f"Some head beat the baseline in {simulations.false_alarms(500)} of 500 studies")


CASES = {"original": original, "statistics": statistics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()}")
    print(device_name(resolve_device(None)), versions(), sep="; ")
    for name in cases:
        print(f"\n{name}: {CASES[name].__doc__}")
        CASES[name]()


if __name__ == "__main__":
    main()
