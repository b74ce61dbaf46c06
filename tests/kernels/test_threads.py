"""What the work does to the process around it: other threads, forks, and the cache of compiled loops."""

import multiprocessing
import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy
import pytest
import torch
from numba.core import caching
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, PROMPT, WORDS

from lingprobe import RidgeProbe, SoftmaxProbe, Steerer, probe
from lingprobe_kernels import full_precision, one_thread
from lingprobe_kernels.cpu import loops
from lingprobe_kernels.devices import HOST

LOOP = """
import numba
from lingprobe_kernels.cpu.loops import parallel
'''
from lingprobe_kernels import helper
'''

@parallel
def fill(workers, out):
    for worker in numba.prange(workers):
        out[worker] = VALUE
"""


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_one_thread_holds_for_the_caller_alone(two_threads):
    with one_thread():
        assert (torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)) == (1, 2)
    assert (torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)) == (2, 2)


def test_lapack_rounds_as_it_does_on_one_thread(two_threads):
    columns = torch.randn(600, 256, generator=torch.Generator().manual_seed(0))
    square, before = columns.T @ columns, torch.__config__.parallel_info()
    with one_thread():
        found = torch.linalg.eigh(square).eigenvectors, torch.linalg.qr(columns).Q
    assert torch.__config__.parallel_info() == before
    torch.set_num_threads(1)
    assert all(map(torch.equal, found, (torch.linalg.eigh(square).eigenvectors, torch.linalg.qr(columns).Q)))


def test_full_precision_lasts_until_the_last_thread_leaves(request):
    settings, entered, may_leave = torch.backends.mkldnn.matmul, Event(), Event()
    settings.fp32_precision = "bf16"
    request.addfinalizer(lambda: setattr(settings, "fp32_precision", "none"))

    def later():
        with full_precision(HOST):
            entered.set()
            may_leave.wait()
            return settings.fp32_precision

    with ThreadPoolExecutor(1) as pool:
        with full_precision(HOST):
            inside = pool.submit(later)
            entered.wait()
        may_leave.set()
    assert (inside.result(), settings.fp32_precision) == ("ieee", "bf16")


def test_a_precision_that_was_inherited_still_is():
    with torch.backends.flags(fp32_precision="bf16"), full_precision(HOST):
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def every_job(treebank):
    rows = numpy.random.default_rng(0).normal(size=(600, 256)).astype("float32")
    pair = tiny_model("gpt2"), tiny_tokenizer()
    report = probe(pair, *treebank, ["pos"], heads=False, layers=[1], l2=0.01, resamples=0, device="cpu")
    sample = Steerer(*pair, device="cpu").generate(PROMPT, bag_of_words=[WORDS], length=3, **GREEDY)[0]
    fits = SoftmaxProbe(l2=0.01).fit(rows, rows[:, :4].argmax(1)), RidgeProbe().fit(rows, rows[:, 0] ** 3)
    return [*(fit.coef_ for fit in fits), report.table["value"].to_numpy(), sample.token_ids, torch.get_num_threads()]


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="needs fork, which CUDA forbids")
def test_a_forked_worker_gets_its_parents_results(two_threads, treebank):
    expected = every_job(treebank)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found = pool.apply_async(every_job, [treebank]).get(60)
    for ours, truth in zip(found, expected, strict=True):
        numpy.testing.assert_allclose(ours, truth, atol=1e-6)


@pytest.fixture
def run_loop(tmp_path, monkeypatch):
    """As a new process would, after a change to a module that the loop imports. Returns its result and cache hits."""
    monkeypatch.setattr(loops, "_PACKAGE", tmp_path / "package")
    monkeypatch.setattr(loops, "_text", Path.read_text)
    monkeypatch.setattr(caching.config, "CACHE_DIR", "")
    (tmp_path / "package").mkdir()
    (tmp_path / "loop.py").write_text(LOOP)

    def run(value):
        (tmp_path / "package" / "helper.py").write_text(f"VALUE = {value}")
        fill, out = runpy.run_path(str(tmp_path / "loop.py"), {"VALUE": value}, __name__)["fill"], numpy.zeros(1)
        fill(1, out)
        return out[0], len(fill.stats.cache_hits)

    return run


def test_compiled_loops_follow_their_imports_and_survive_a_full_disk(run_loop, monkeypatch, tmp_path):
    assert [run_loop(1), run_loop(1)] == [(1, 0), (1, 1)]
    with monkeypatch.context() as patch:
        patch.setattr(caching.IndexDataCacheFile, "_save_data", lambda *_: os.write(-1, b""))
        assert run_loop(2) == (2, 0)
    assert run_loop(2) == (2, 0)
    assert len(list(tmp_path.glob("__pycache__/*.nbc"))) == 1


def test_loops_run_with_nowhere_to_keep_them(run_loop, monkeypatch):
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", lambda _: os.write(-1, b""))
    assert run_loop(3) == (3, 0)


def test_every_loop_depends_on_the_simd_module():
    for loop in loops._PACKAGE.glob("*/numba_impl.py"):
        if "simd" in loop.read_text():
            assert loops._PACKAGE / "cpu" / "simd.py" in loops._with_imports(loop)
