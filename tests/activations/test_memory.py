import re
import shutil
import tempfile
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from studies import EVERYTHING, assert_same_scores, watch_reading
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close

from lingprobe import InputError, probe
from lingprobe.activations import budget
from lingprobe.activations.budget import Budget, Needs, Overhead, parse_size
from lingprobe.activations.loader import ActivationLoader, Resources
from lingprobe.activations.store import ScratchStore
from lingprobe.data.sentence import whole_text
from lingprobe.models.capture import capture, hook_points
from lingprobe.models.loading import device_for, open_model
from lingprobe.models.tokenization import encode
from lingprobe.utils.devices import resolve_device, resolve_dtype
from lingprobe.utils.distributed import ProcessGroup
from lingprobe_kernels.memory import _room_in_control_groups

GB = 10**9


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


def test_a_study_through_the_disk_is_the_same_and_fetches_each_piece_once(tiny_folder, treebank, scratch, monkeypatch):
    fetched, get = Counter(), ScratchStore.get

    def counted(store, chunk, points):
        fetched.update((store, chunk, point) for point in points)
        return get(store, chunk, points)

    monkeypatch.setattr(ScratchStore, "get", counted)
    options = {"tasks": "depth,pos-ambiguous", "resamples": 100} | EVERYTHING
    in_memory = probe(tiny_folder, *treebank, **options)
    assert not fetched
    monkeypatch.setattr(budget, "_CPU_GROUP_POINTS", 1)  # as for a long text
    on_disk = probe(tiny_folder, *treebank, memory="100KB", **options)
    assert_same_scores(on_disk.table, in_memory.table)
    assert set(fetched.values()) == {1}
    assert len({store for store, _, _ in fetched}) == 3  # intact, ablated and untrained
    assert not [path for path in scratch.iterdir() if path.is_file()]
    labelled = (report.probes.apply(data=treebank[1], layer=2, head=2)["depth"] for report in (on_disk, in_memory))
    assert next(labelled).tolist() == pytest.approx(next(labelled).tolist(), abs=1e-3)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("keeping", ["memory", "scratch", "cache"])
def test_groups_hold_what_one_capture_does_even_for_rows_that_span_chunks(keeping, dtype, scratch, monkeypatch):
    monkeypatch.setattr("lingprobe.activations.store._BATCH_TOKENS", 128)
    model = open_model((tiny_model("qwen3"), tiny_tokenizer()), dtype=dtype)
    texts = [" ".join(sentence.text for sentence in sample_sentences()[:count]) for count in (1, 20, 2, 9)]
    text = encode(list(map(whole_text, texts)), model.tokenizer, model.spec, "mean")
    resources = Resources(1 if keeping == "scratch" else None, scratch if keeping == "cache" else None, ProcessGroup())
    loader, points = ActivationLoader(model, text, 2, resources), hook_points(model.spec, [0, 1, 2], True)
    assert sum(1 in chunk.rows for chunk in loader.chunks) > 1
    with loader.open_store(model, points, None) as store:
        loader.read(model, store, points, lambda spans: None)
        groups = []
        loader.serve(store, points, lambda _, values: groups.append(values.flatten(1).clone()))
    found = torch.cat(groups, dim=1)
    whole = capture(model.network, model.spec, text, [0, 1, 2])
    tolerance = {"atol": 0.1, "rtol": 0.05} if dtype == "bf16" else {}
    assert_close(found, torch.cat([whole.layers.flatten(1), whole.heads.flatten(1)], dim=1), **tolerance)


@pytest.mark.parametrize("options", [{"memory": 1}, {"cache": "kept"}])
def test_a_full_disk_is_reported_before_any_reading(options, tiny_folder, treebank, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    read = watch_reading(monkeypatch)
    with pytest.raises(InputError, match=r"need \d.\d MB of disk, but .* has 0.1 MB free"):
        probe(tiny_folder, *treebank, **options)
    assert not read


def test_a_disk_that_fills_later_is_named(tiny_folder, treebank, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(InputError, match=r"cannot keep activations in .*No space left"):
        probe(tiny_folder, *treebank, memory=1)


def test_a_layer_that_cannot_fit_is_refused(tiny_folder, treebank, monkeypatch):
    monkeypatch.setattr(budget, "_IN_ANY_RUN", 0)
    with pytest.raises(InputError, match="needs more than memory allows"):
        probe(tiny_folder, *treebank, memory="10KB")
    monkeypatch.setattr(budget, "free_bytes", lambda device: 1000)
    with pytest.raises(InputError, match=r"needs .* has 0.0 MB free"):
        probe(tiny_folder, *treebank)


def test_a_refusal_comes_before_any_reading_and_names_a_size_that_is_accepted(tiny_folder, treebank, monkeypatch):
    monkeypatch.setattr(budget, "_IN_ANY_RUN", 0)
    read, run = watch_reading(monkeypatch), partial(probe, tiny_folder, *treebank, "depth", layers=[1], device="cpu")

    def least(**options):
        with pytest.raises(InputError, match="raise memory to") as refusal:
            run(memory=1, **options)
        return parse_size(re.search(r"raise memory to (\w+),", str(refusal.value))[1])

    size = least()
    assert all(least(**more) > size for more in ({"resamples": 20_000}, {"struct": True}))
    with pytest.raises(InputError, match="raise memory to"):
        run(memory=size - 10**6)
    assert not read
    assert_same_scores(run(memory=size).table, run().table, 0)


@given(st.integers(1, 10**13))
def test_a_named_size_is_enough_and_little_more(size):
    assert size <= parse_size(budget._rounded_up(size)) <= 1.1 * size + 10**6


def test_the_logits_of_an_ablation_count(treebank):
    run = partial(probe, (tiny_model("gpt2", vocab_size=50_000), tiny_tokenizer()), *treebank, "depth", device="cpu")
    assert len(run(memory="100MB", heads=False).table)
    with pytest.raises(InputError, match="raise memory to"):
        run(memory="100MB", ablate="1,1")


def test_apples_gpu_is_used_only_when_named_and_has_no_fp64(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    mps = resolve_device("mps")
    assert (mps, resolve_device(None)) == (torch.device("mps", 0), torch.device("cpu"))
    assert resolve_dtype(None, mps, saved=torch.float64) == torch.float32
    with pytest.raises(InputError, match="mps has no fp64"):
        resolve_dtype("fp64", mps)
    with pytest.raises(InputError, match="not available"):
        resolve_device("mps:1")


def test_a_named_model_runs_on_its_ranks_own_gpu_and_a_loaded_one_where_it_is(monkeypatch):
    world, cpu = ProcessGroup(SimpleNamespace(rank=lambda: 1, size=lambda: 2)), torch.device("cpu")
    loaded = tiny_model("gpt2"), tiny_tokenizer()
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name, answer in {"is_available": True, "device_count": 2, "current_device": 0, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert device_for("name", None, world, default="cpu") == torch.device("cuda", 1)
    assert device_for("name", None) == torch.device("cuda", 0)
    assert device_for("name", "cpu", world) == device_for("name", None, default="cpu") == cpu
    assert device_for(loaded, None, world) == cpu


@pytest.mark.parametrize(("kept", "place", "points"), [(20, "cuda", 3), (50, "cpu", 5), (108, None, 5)])
def test_a_gpus_activations_move_to_the_host_and_then_to_the_disk(kept, place, points):
    limits = Budget(torch.device("cuda"), 80 * GB, 100 * GB, stated=None)
    needs = Needs(kept * GB, point=2 * GB, together=1, chunk=GB, overhead=Overhead(fitting=3 * GB))
    chosen = limits.place_for(needs)
    assert (chosen and chosen.type, limits.points_at_once(needs, chosen)) == (place, points)


@given(st.integers(1, 999), st.sampled_from("KMGT"), st.sampled_from(["", "B", "iB", "b"]), st.sampled_from(["", " "]))
def test_sizes(number, prefix, unit, gap):
    expected = number * (1024 if unit == "iB" else 1000) ** ("KMGT".index(prefix) + 1)
    assert parse_size(f"{number / 4}{prefix.lower()}{unit}") == expected // 4
    assert parse_size(f"{number}{gap}{prefix}{unit}") == parse_size(expected) == parse_size(f"{expected}B") == expected


@pytest.mark.parametrize("size", ["3", "", "GB", "-1GB", "0GB", "3 GBs", "1,5GB", 0, float("inf"), [3]])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(InputError, match="such as 3GB"):
        probe("no model is loaded", memory=size)


def test_a_containers_limit_counts(tmp_path):
    files = {
        "self": "4:memory:/old\n2:cpu:/\n0::/job/step\n",
        "job/step/memory.max": "max\n",
        "job/step/memory.stat": "anon 10\nfile 500\n",
        "job/memory.max": "1000\n",
        "job/memory.stat": "anon 100\nfile 500\n",
        "memory/old/memory.limit_in_bytes": "700\n",
        "memory/old/memory.stat": "total_cache 300\ntotal_rss 50\n",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(_room_in_control_groups(tmp_path / "self", tmp_path)) == [650, 900]


def test_a_full_disk_is_reported_before_the_fits_of_a_filled_cache(tiny_folder, treebank, tmp_path, monkeypatch):
    run = partial(probe, tiny_folder, *treebank, "depth", cache=tmp_path, controls="random-weights")
    run(seed=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    run(seed=0)
    monkeypatch.setattr(ActivationLoader, "serve", None)
    with pytest.raises(InputError, match="of disk"):
        run(seed=1)


def test_with_no_disk_all_the_free_memory_is_used(tiny_folder, treebank, monkeypatch):
    monkeypatch.setattr(budget, "_SAFE_SHARE", 1e-6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    monkeypatch.setattr(ScratchStore, "put", None)
    assert probe(tiny_folder, *treebank, "depth").grid("depth").shape == (2, 3)
