import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from studies import assert_same_scores, environment, saved_table, watch_reading
from tiny_models import tiny_model, tiny_tokenizer

from lingprobe import InputError, probe
from lingprobe.models.capture import HookPoint
from lingprobe.models.identity import digest
from lingprobe.models.interventions import Head
from lingprobe.models.tokenization import Window
from lingprobe.probing import causal

QUICK = {"tasks": "depth", "resamples": 0}
# Dies at the worst moment: with its fourth chunk half written.
KILLED = """
import os, signal, sys
from pathlib import Path
from lingprobe.cli.main import main
write, chunks = Path.write_bytes, []
def write_and_die(path, content):
    chunks.extend([path] * (len(content) > 10_000))
    write(path, content if len(chunks) < 4 else content[: len(content) // 2])
    if len(chunks) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
Path.write_bytes = write_and_die
main(sys.argv[1:])
"""


def chunk_files(cache):
    return sorted(cache.rglob("*-*.safetensors"))


def pair():
    return tiny_model("gpt2"), tiny_tokenizer()


def test_another_task_penalty_or_layer_needs_no_reading(tiny_folder, treebank, tmp_path, monkeypatch):
    read, cache = watch_reading(monkeypatch), tmp_path / "cache"
    probe(tiny_folder, *treebank, layers=[1], cache=cache, **QUICK)
    read.clear()
    probe(tiny_folder, *treebank, cache=cache, **QUICK)
    assert {tuple(sites) for sites in read} == {("heads.2", "layer.2")}
    read.clear()
    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    cached = probe(moved, *treebank, "pos", layers=[2], l2=0.1, cache=cache, memory="1MB")
    assert not read
    assert_same_scores(cached.table, probe(moved, *treebank, "pos", layers=[2], l2=0.1).table)
    with safe_open(chunk_files(cache)[0], "np") as file:
        assert file.metadata() == {"format": "lingprobe-activations", "format_version": "1"}


def test_ablations_and_random_weights_are_kept_apart(tiny_folder, treebank, tmp_path, monkeypatch):
    variants = [{"ablate": "1,1"}, {"ablate": "1,2"}, {"ablate": "1,2", "ablate_mode": "mean"}, {"seed": 1}]
    for options in ({"controls": "random-weights"} | QUICK | own for own in variants):
        expected = probe(tiny_folder, *treebank, **options).table
        assert_same_scores(probe(tiny_folder, *treebank, cache=tmp_path, **options).table, expected, 1e-6)
        with monkeypatch.context() as patch:
            read = watch_reading(patch)
            patch.setattr(causal, "run_variants", None)
            patch.setattr(causal, "summed_outputs", None)
            assert_same_scores(probe(tiny_folder, *treebank, cache=tmp_path, **options).table, expected, 1e-6)
        assert not read


def one_weight(model, tokenizer):
    model.transformer.h[1].mlp.c_fc.weight.data[3, 5] += 1e-6


def one_embedding(model, tokenizer):
    model.transformer.wte.weight.data[500, 0] += 1e-6


def configuration(model, tokenizer):
    model.config.layer_norm_epsilon *= 2


def a_hook(model, tokenizer):
    model.transformer.h[0].mlp.register_forward_hook(lambda module, inputs, output: output * 1.01)


def a_hook_on_late_positions(model, tokenizer):
    late = 1 + (torch.arange(128)[:, None] > 20) / 100
    model.transformer.h[0].mlp.register_forward_hook(lambda module, inputs, output: output * late[: output.shape[1]])


def new_tokens(model, tokenizer):
    tokenizer.backend_tokenizer.normalizer = tiny_tokenizer("bert").backend_tokenizer.normalizer


@pytest.mark.parametrize(
    "change",
    [
        one_weight,
        one_embedding,
        configuration,
        a_hook,
        a_hook_on_late_positions,
        new_tokens,
        {"pool": "first"},
        {"dtype": "bf16"},
    ],
)
def test_no_change_meets_a_stale_file(change, treebank, tmp_path, monkeypatch):
    read, changed = watch_reading(monkeypatch), pair()
    options = QUICK | (change if isinstance(change, dict) else change(*changed) or {})
    probe(pair(), *treebank, cache=tmp_path, **QUICK)
    read.clear()
    probe(changed, *treebank, **options)
    chunks = len(read)
    probe(changed, *treebank, cache=tmp_path, **options)
    assert len(read) == 2 * chunks
    probe(pair(), *treebank, cache=tmp_path, **QUICK)
    assert len(read) == 2 * chunks


def test_a_changed_next_token_head_changes_the_loss(treebank, tmp_path):
    model, options = tiny_model("llama", tie_word_embeddings=False), QUICK | {"ablate": "1,1"}
    probe((model, tiny_tokenizer()), *treebank, cache=tmp_path, **options)
    model.lm_head.weight.data *= 3
    tables = (probe((model, tiny_tokenizer()), *treebank, cache=cache, **options).table for cache in (tmp_path, None))
    assert_same_scores(*tables, 1e-6)


def test_changed_test_text_is_read_again_and_the_training_text_is_not(treebank, tmp_path, monkeypatch):
    read, (train, test), edited = watch_reading(monkeypatch), treebank, tmp_path / "edited.conllu"
    edited.write_text(test.read_text("utf-8").replace("\tthe\t", "\tthy\t"), "utf-8")
    expected = probe(pair(), train, edited, **QUICK).table
    chunks = len(read)
    probe(pair(), train, test, cache=tmp_path, **QUICK)
    read.clear()
    assert_same_scores(probe(pair(), train, edited, cache=tmp_path, **QUICK).table, expected, 1e-9)
    assert 0 < len(read) < chunks / 2


def another_version(path):
    zeros = {name: torch.zeros_like(tensor) for name, tensor in load_file(path).items()}
    save_file(zeros, path, {"format": "lingprobe-activations", "format_version": "2"})


@pytest.mark.parametrize("damage", [0, 20, 0.5, -1, another_version])
def test_a_damaged_file_is_made_again(damage, treebank, tmp_path, monkeypatch):
    expected = probe(pair(), *treebank, cache=tmp_path, **QUICK).table
    read, path = watch_reading(monkeypatch), chunk_files(tmp_path)[1]
    size = path.stat().st_size
    damage(path) if callable(damage) else os.truncate(path, int(size * damage) if 0 < damage < 1 else damage % size)
    for _ in range(2):
        assert_same_scores(probe(pair(), *treebank, cache=tmp_path, **QUICK).table, expected, 1e-9)
    assert len(read) == 1


def test_files_that_nothing_vouches_for_are_left_unread(treebank, tmp_path, monkeypatch):
    read = watch_reading(monkeypatch)
    probe(pair(), *treebank, cache=tmp_path, **QUICK)
    chunks = len(read)
    os.truncate(next(tmp_path.rglob("trial.safetensors")), 30)
    probe(pair(), *treebank, cache=tmp_path, **QUICK)
    assert len(read) == 2 * chunks


def test_a_killed_run_resumes(tiny_folder, treebank, tmp_path, monkeypatch):
    read, cache = watch_reading(monkeypatch), tmp_path / "cache"
    expected = probe(tiny_folder, *treebank, **QUICK).table
    chunks, files = len(read), ["--model", tiny_folder, "--data", treebank[0], "--test", treebank[1]]
    command = [sys.executable, "-c", KILLED, "probe", *files, "--cache", cache, "--out", tmp_path / "out"]
    same_threads = environment(OMP_NUM_THREADS=str(torch.get_num_threads()))
    assert subprocess.run(command, env=same_threads, capture_output=True).returncode == -signal.SIGKILL
    (draft,) = cache.rglob(".*.part")
    os.utime(draft, (0, 0))
    probe(tiny_folder, *treebank, cache=cache, out=tmp_path / "out", **QUICK)
    assert_same_scores(saved_table(tmp_path / "out"), expected, 1e-6)
    assert (len(read), draft.exists()) == (2 * chunks - 3, False)


def test_two_runs_share_a_folder(tiny_folder, treebank, tmp_path):
    def run(name):
        options = ["--data", treebank[0], "--test", treebank[1], "--tasks", "depth", "--resamples", "0"]
        places = ["--model", tiny_folder, "--cache", tmp_path / "cache", "--out", tmp_path / name]
        command = [sys.executable, "-m", "lingprobe", "probe", *options, *places]
        subprocess.run(command, env=environment(), check=True, capture_output=True)
        return saved_table(tmp_path / name)

    with ThreadPoolExecutor() as pool:
        tables = list(pool.map(run, "ab"))
    expected = probe(tiny_folder, *treebank, **QUICK).table
    for table in [*tables, probe(tiny_folder, *treebank, cache=tmp_path / "cache", **QUICK).table]:
        assert_same_scores(table, expected, 1e-4)


def test_a_cache_that_cannot_be_written_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write to"):
        probe("no model is loaded", cache=tmp_path / "file")


def test_the_keys_of_a_released_cache_stay_the_same():
    facts = [HookPoint(0), HookPoint(2, "heads")], f"{[Head(1, 2)]}", [Window([5, 6], [0], [range(1, 2)])]
    assert digest(*facts) == "eb381fae21c9beae7a0ade972af58ff0"
