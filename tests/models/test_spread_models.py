"""Offloading to the disk takes the same hooks as a second GPU, and runs anywhere."""

import pytest
import torch
from studies import EVERYTHING, assert_same_scores, watch_reading
from tiny_models import tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM

from lingprobe import InputError, probe
from lingprobe.cli.main import main

FIRST, SECOND = (0, 1) if torch.cuda.device_count() > 1 else (0 if torch.cuda.is_available() else "cpu", "disk")
PLACES = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], FIRST) | dict.fromkeys(
    ["model.layers.1", "model.norm", "lm_head"], SECOND
)


def spread(model, folder):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, device_map=PLACES, offload_folder=folder / "offloaded")


def test_a_spread_model_scores_the_same_and_stays_spread(treebank, tmp_path):
    whole = tiny_model("llama")
    parts = spread(whole, tmp_path)
    before = [weight.device for weight in parts.parameters()]
    options = {"tasks": "depth", "resamples": 0} | EVERYTHING
    found, expected = (probe((model, tiny_tokenizer()), *treebank, **options).table for model in (parts, whole))
    assert_same_scores(found, expected)
    assert ([weight.device for weight in parts.parameters()], len(set(before))) == (before, 2)


def test_offloaded_weights_count_in_the_cache(treebank, tmp_path, monkeypatch):
    model, read, counts = tiny_model("llama"), watch_reading(monkeypatch), []
    for number, nudge in enumerate([0, 0, 1e-6]):
        model.model.layers[1].mlp.up_proj.weight.data[0, 0] += nudge
        probe((spread(model, tmp_path / str(number)), tiny_tokenizer()), *treebank, "depth", cache=tmp_path / "cache")
        counts.append(len(read))
    assert counts == [counts[0], counts[0], 2 * counts[0]]


def test_the_flag_and_what_it_excludes(tiny_folder, treebank, tmp_path):
    files = ["--model", str(tiny_folder), "--data", str(treebank[1]), "--out", str(tmp_path / "out")]
    assert main(["probe", *files, "--tasks", "depth", "--device-map", "auto"]) == 0
    places = {"transformer": FIRST, "lm_head": FIRST}
    assert probe(tiny_folder, treebank[1], tasks="depth", device_map=places).grid("depth").shape == (2, 3)
    with pytest.raises(InputError, match="and no device"):
        probe(tiny_folder, device_map="auto", device="cpu")
    with pytest.raises(InputError, match="load it in its dtype"):
        probe((spread(tiny_model("llama"), tmp_path), tiny_tokenizer()), dtype="bf16")
