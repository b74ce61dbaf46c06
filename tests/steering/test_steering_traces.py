"""Tokens and losses recorded from Uber's unmodified run_pplm.py (commit e236b89, transformers 3.4.0)."""

import json
from functools import lru_cache
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lingprobe import AttributeHead, Steerer

TRACES = json.loads(Path(__file__).with_name("pplm-traces.json").read_text())
SINE = AttributeHead(0.05 * torch.sin(0.37 * torch.arange(1, 4).double().outer(torch.arange(1, 769))), torch.zeros(3))


@lru_cache(1)
def steerer(model, backend):
    return Steerer(model, device="cpu", backend=backend)


def check(steerer, trace, bags, head):
    options = trace["settings"] | {"sample": False, "stop_at_eos": False}
    # The steps of the "head" trace overshoot, which magnifies a change in the last bit to about 5e-3 in the final
    # losses. There the median of a few such roundings is compared, so that the result does not hang on the machine.
    nudges, losses = range(-2, 3) if trace["name"] == "head" else [0], []
    for nudge in nudges:
        stepsize = {"stepsize": options["stepsize"] * (1 + nudge * 1e-7)}
        (sample,) = steerer.generate(trace["prompt"], bags, head, trace.get("class_label"), **options | stepsize)
        assert sample.token_ids == trace["generated_ids"]
        assert sample.prompt + sample.text == trace["text"]
        losses.append(sample.loss)
    assert_close(torch.tensor(losses).median(0).values, torch.tensor(trace["loss"]), rtol=0, atol=1e-2)


@pytest.mark.parametrize(
    ("path", "trace"),
    [
        pytest.param(
            path,
            trace,
            id=f"{path}-{trace['name']}",
            marks=[pytest.mark.exhaustive]
            * (path == "reference" and trace["name"] not in ("window", "head-horizon-2")),
        )
        for path in ("reference", "auto")
        for trace in TRACES
    ],
)
def test_traces(hub, path, trace):
    check(steerer(hub(trace["model"]), path), trace, trace.get("bags"), SINE if "head" in trace else None)


# The reference takes minutes over the two longer traces.
@pytest.mark.parametrize(
    ("path", "number"),
    [
        ("auto", 2),
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in [("auto", 0), ("auto", 1), ("reference", 2)]),
    ],
)
def test_published_traces(hub, shared, path, number):
    trace = json.loads((shared / "expected/pplm-traces-published.json").read_text())[number]
    bags = [shared / name for name in trace["bags"]] if "bags" in trace else None
    check(steerer(hub(trace["model"]), path), trace, bags, shared / trace["head"] if "head" in trace else None)
