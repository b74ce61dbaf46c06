"""Real processes on gloo, over the loopback interface."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from studies import EVERYTHING, assert_same_scores, environment, saved_table, watch_reading
from tiny_models import tiny_model

from lingprobe import SoftmaxProbe, probe
from lingprobe.cli.main import main
from lingprobe.steering.samples import load_samples
from lingprobe_kernels import one_thread

# Each rank has its own cache and its own output folder, as if on its own machine, and says how much it did.
STUDY = f"""
import os, sys
from lingprobe import probe
from lingprobe.activations import loader
from lingprobe.probing.study import Study
work, rank = [], os.environ["RANK"]
capture, fit = loader.capture_into, Study.probe
loader.capture_into = lambda *arguments: work.append("read") or capture(*arguments)
Study.probe = lambda *arguments: work.append("fit") or fit(*arguments)
for _ in range(2):
    probe(*sys.argv[1:], cache="cache" + rank, out="out" + rank, resamples=100, distributed=True, **{EVERYTHING})
    print(work.count("read"), work.count("fit"))
    work.clear()
"""
DYING = """
import os, signal, sys
from lingprobe.activations import loader
from lingprobe.cli.main import main
if os.environ["RANK"] == "1":
    loader.capture_into = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
sys.exit(main(sys.argv[1:]))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def ranks(*commands):
    """With no launcher, which would clear up after a rank that dies. Returns each one's status and output."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": str(len(commands))}
    shared["CUDA_VISIBLE_DEVICES"] = ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([sys.executable, *command], env=environment(RANK=str(rank), **shared), **pipes)
        for rank, command in enumerate(commands)
    ]
    try:
        outputs = [process.communicate(timeout=300) for process in started]
        return [(process.returncode, *output) for process, output in zip(started, outputs, strict=True)]
    finally:
        for process in started:
            process.kill()


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, "--master-port", free_port(), "-m", "lingprobe", *arguments]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_two_ranks_share_the_work_and_give_the_scores_of_one(tiny_folder, treebank, tmp_path, monkeypatch):
    read, arguments = watch_reading(monkeypatch), [tiny_folder, *treebank, "depth,pos-ambiguous"]
    expected = probe(*arguments, resamples=100, device="cpu", **EVERYTHING).table
    outcomes = ranks(*[["-c", STUDY, *arguments]] * 2)
    assert [status for status, _, _ in outcomes] == [0, 0], outcomes
    assert_same_scores(saved_table(tmp_path / "out0"), expected)
    assert not (tmp_path / "out1").exists()
    reads, fits, rereads, _ = zip(*(map(int, printed.split()) for _, printed, _ in outcomes), strict=True)
    assert (sum(reads), rereads) == (len(read), (0, 0))
    assert min(reads) >= len(read) / 3
    assert min(fits) > 0


TABLES = """
import sys, torch
from lingprobe import extract, probe
options = {"group_column": "group", "transfer": "negated-capitals", "l2": 1, "resamples": 0, "backend": "torch"}
for distributed in True, False:
    report = probe(sys.argv[1], ["capitals", "elements"], **options, memory="300MB", distributed=distributed)
    found = extract(sys.argv[1], "elements", distributed=distributed)
    results = found.layers, found.heads, report.probes.direction(1, "label@elements").vector
    results += (torch.tensor(report.transfer(layer=2).to_numpy()),)
    first = results if distributed else first
torch.testing.assert_close(first, results, atol=1e-3, rtol=0)
"""


def test_two_ranks_probe_and_extract_tables_as_one_does(tiny_folder):
    for status, _, errors in ranks(*[["-c", TABLES, tiny_folder]] * 2):
        assert status == 0, errors


def test_torchrun_probes_and_reports_once(tiny_folder, treebank, tmp_path):
    files = ["--model", tiny_folder, "--data", treebank[0], "--test", treebank[1]]
    printed = torchrun("probe", *files, "--tasks", "pos", "--struct", "--memory", "300MB", "--device", "cpu")
    assert (printed.count("Wrote"), os.listdir()) == (1, ["lingprobe-results"])
    expected = probe(tiny_folder, *treebank, "pos", struct=True, device="cpu").table
    assert_same_scores(saved_table(tmp_path / "lingprobe-results"), expected)


def test_torchrun_gives_the_same_greedy_text(tiny_folder, tmp_path, capsys):
    (tmp_path / "prompts").write_text("The lake\nA much longer prompt than that\nWe\n")
    (tmp_path / "bag").write_text("the\nand\n")
    options = ["steer", "-M", str(tiny_folder), "-B", "bag", "--prompts", "prompts", "--length", "12", "--no_cuda"]
    assert main([*options, "--out", "one.jsonl"]) == 0
    assert torchrun(*options, "--out", "two.jsonl") == capsys.readouterr().out
    one, two = ([(s.prompt, s.steered, s.token_ids) for s in load_samples(f"{name}.jsonl")] for name in ("one", "two"))
    assert (two, len(two)) == (one, 6)


def test_a_dead_rank_ends_the_job(tiny_folder):
    (status, _, message), _ = ranks(*[["-c", DYING, "probe", "--model", tiny_folder]] * 2)
    assert (status, "lost contact with another rank" in message, "Traceback" in message) == (2, True, False)
    assert not os.listdir()


def test_ranks_with_different_labels_or_weights_are_refused(tiny_folder, treebank, tmp_path):
    (tmp_path / "other.conllu").write_text(treebank[1].read_text("utf-8").replace("\tADJ\t", "\tNOUN\t"), "utf-8")
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    tiny_model("gpt2", initializer_range=0.1).save_pretrained(other)
    script = "import sys; from lingprobe.cli.main import main; print(main(sys.argv[1:8]), main(sys.argv[8:]))"
    commands = (
        ["-c", script, "probe", "--model", tiny_folder, "--data", treebank[0], "--test", test, "steer", "-M", model]
        for test, model in [(treebank[1], tiny_folder), ("other.conllu", other)]
    )
    for _, printed, message in ranks(*commands):
        assert (printed, re.findall(r"0 and 1 differ in their (\w+)", message)) == ("2 2\n", ["labels", "model"])


@pytest.mark.parametrize(("cells", "width", "classes"), [(1, 768, 50), (3, 64, 17)])
def test_a_softmax_fit_does_not_depend_on_the_threads_which_torchrun_limits(cells, width, classes):
    random = torch.Generator().manual_seed(0)
    X = torch.randn(2500, cells, width, generator=random).cumsum(2)
    y = (X[:, 0, :classes] + torch.randn(2500, classes, generator=random)).argmax(1)
    with one_thread():
        alone = SoftmaxProbe().fit(X, y)
    assert torch.equal(SoftmaxProbe().fit(X, y).coef_, alone.coef_)
