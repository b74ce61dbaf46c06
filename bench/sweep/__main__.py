"""Probe and steer a tiny random model of every text family, and compare the results with the model's own."""

import argparse
import copy
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas
import transformers

from bench.sweep.probing import runs_on_tokens
from bench.sweep.tiny import text_families, tiny_model, tiny_tokenizer
from lingprobe import InputError
from lingprobe.models.loading import open_model
from lingprobe.utils.files import drafted

RESULTS = Path(__file__).with_name("results.csv")
JOBS = "probing", "steering"
# A family counts toward a job unless the outcome is one of the last three.
WORKS, REFUSED, WRONG, NOT_BUILT, NEEDS_MORE, DOES_NOT_APPLY = (
    "works",
    "refused",
    "wrong",
    "not built",
    "needs more than tokens",
    "does not apply",
)


def outcome_of(check: Callable[[Any, Any], str], family: str, verbose: bool) -> tuple[str, str]:
    """With what worked, or why not. Any error but a refusal is wrong, even for a model that cannot work."""
    try:
        model = tiny_model(family)
    except Exception as error:
        return NOT_BUILT, _first_line(error)
    counts = runs_on_tokens(copy.deepcopy(model))  # a run may change it
    try:
        if not counts:  # it must be refused, unless a part of it runs on tokens
            return NEEDS_MORE, f"its {type(open_model((model, tiny_tokenizer()), 'cpu').network).__name__} is read"
        detail = check(model, tiny_tokenizer())
    except InputError as error:
        return REFUSED if counts else NEEDS_MORE, str(error)
    except Exception as error:
        if verbose:
            traceback.print_exc()
        return WRONG, _first_line(error)
    return WORKS if detail else DOES_NOT_APPLY, detail


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.sweep", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by model_type (default: all)")
    parser.add_argument("--only", choices=JOBS, help="one of the two jobs")
    parser.add_argument("--again", action="store_true", help="only those that the file has as wrong or refused")
    parser.add_argument("--dtype", help="what to probe in (default: fp32)")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the CSV file whose rows are brought up to date")
    parser.add_argument("--verbose", action="store_true", help="show where each wrong result arose")
    options = parser.parse_args(arguments)
    if unknown := set(options.families) - set(text_families()):
        parser.error(f"unknown family {unknown.pop()}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    known = pandas.read_csv(options.out, keep_default_na=False).itertuples(index=False) if options.out.exists() else ()
    rows = {(job, family): rest for job, family, *rest in known if family in text_families()}
    for job in [options.only] if options.only else JOBS:
        check = import_module(f"bench.sweep.{job}").check
        check = partial(check, dtype=options.dtype) if job == "probing" else check
        for family in options.families or text_families():
            if options.again and rows.get((job, family), [WRONG])[0] not in (WRONG, REFUSED):
                continue
            outcome, detail = outcome_of(check, family, options.verbose)
            rows[job, family] = [outcome, detail, transformers.__version__]
            print(f"{job} {family}: {outcome}. {detail}", flush=True)
            table = [[*key, *rest] for key, rest in sorted(rows.items())]
            with drafted(options.out) as draft:
                columns = ["job", "family", "outcome", "detail", "transformers"]
                pandas.DataFrame(table, columns=columns).to_csv(draft, index=False)
    for job in JOBS:
        counts = Counter(outcome for (own, _), (outcome, *_) in rows.items() if own == job)
        if total := counts[WORKS] + counts[REFUSED] + counts[WRONG]:
            print(f"{job}: {counts[WORKS]} of {total} work ({counts[WORKS] / total:.1%}); {dict(counts)}")
    return int(any(outcome == WRONG for outcome, *_ in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
