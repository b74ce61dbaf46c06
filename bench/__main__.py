"""Measure lingprobe beside its peers, keep the rows, and bring the performance pages up to date."""

import argparse
import re
import sys
from importlib import import_module
from pathlib import Path

from bench.rows import RESULTS, device_name, run_cases, versions
from lingprobe.utils.devices import resolve_device

SUITES = (
    "machine",
    "kernels",
    "shapes",
    "few_rows",
    "whole_job",
    "truth",
    "gpt2",
    "steering",
    "steering_rules",
    "families",
    "decoders",
    "commands",
    "study",
    "penalty",
    "scale",
)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--cases", default="", metavar="REGEX", help="only the cases whose names hold a match")
    parser.add_argument("--out", type=Path, default=RESULTS, help="another file of rows, which leaves the pages alone")
    parser.add_argument("--pages", action="store_true", help="measure nothing, and only write the pages")
    options, device = parser.parse_args(arguments), resolve_device(None)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}")
    print(f"{device_name(device)}; {versions()}")
    passed = True
    for suite in () if options.pages else options.suites or SUITES:
        cases = import_module(f"bench.suites.{suite}").cases(device)
        chosen = {name: measure for name, measure in cases.items() if re.search(options.cases, name)}
        passed &= run_cases(suite, chosen, options.out, device)
    if options.out == RESULTS:
        import_module("bench.pages").write_pages()
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
