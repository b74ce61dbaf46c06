"""Comparing studies, and watching how much of the text they read."""

import os
import sys

import pandas

from lingprobe.activations import loader

KEY = ["task", "condition", "layer", "head", "metric"]
EVERYTHING = {"controls": True, "ablate": ["1,2", "all"], "ablate_mode": "mean", "patch": ["1,1", "2,3"]}


def assert_same_scores(found, expected, within=0.002):
    """Code lengths are thousands of bits, so they are held to the same share of themselves."""
    pandas.testing.assert_frame_equal(found[KEY], expected[KEY])
    apart = (found.value - expected.value).abs() > within * expected.value.abs().clip(lower=1)
    apart |= found.value.isna() != expected.value.isna()
    assert not apart.any(), found.assign(expected=expected.value)[[*KEY, "value", "expected"]][apart].to_string()


def saved_table(folder):
    return pandas.read_csv(folder / "results.csv", dtype={"layer": "Int64", "head": "Int64"})


def environment(**more):
    """For a process that shares the machine with another."""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths} | more


def watch_reading(monkeypatch):
    """A list that gets the sites of each chunk that goes through the model."""
    calls, capture = [], loader.capture_into

    def watched(model, spec, windows, stores, *more):
        calls.append(sorted(map(str, stores)))
        capture(model, spec, windows, stores, *more)

    monkeypatch.setattr(loader, "capture_into", watched)
    return calls
