"""The command as a process: Ctrl-C, narrow encodings, and a machine without triton."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from subprocess import PIPE

import pytest

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "kernels")))}
STRUCK = """
import signal, time
from lingprobe.__main__ import exit_status

def press():
    signal.raise_signal(signal.SIGINT)

class Finalised:
    __del__ = lambda self: press()

def unraisable():
    Finalised()

def swallowed():
    try: press()
    except BaseException: pass

def turned_into_another_error():
    try: press()
    except KeyboardInterrupt: raise ImportError

def work():
    try:
        {}()
        for _ in range(600): time.sleep(0.1)
        print("went on")
    finally:
        press()
        print("cleaned up")

raise SystemExit(exit_status(work))
"""


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    # Tests that run as a shell's background job would hand down its deafness to Ctrl-C.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, env=ENVIRONMENT | variables, stdout=PIPE, stderr=PIPE, text=True, preexec_fn=listen
    )


@pytest.mark.parametrize("how", ["press", "unraisable", "swallowed", "turned_into_another_error"])
def test_ctrl_c_always_ends_the_work_and_a_second_spares_the_cleaning_up(how):
    process = python("-c", STRUCK.format(how))
    assert (*process.communicate(), process.returncode) == ("cleaned up\n", "", 130)


def test_ctrl_c_during_a_study(tiny_folder, tmp_path):
    process = python("-m", "lingprobe", "probe", "--model", tiny_folder, "--controls", "--out", tmp_path / "out")
    assert "reading" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    printed, errors = process.communicate()
    assert (process.returncode, printed, "Traceback" in errors, list(tmp_path.iterdir())) == (130, "", False, [])


def test_without_triton_and_with_an_ascii_pipe(tiny_folder, treebank, tmp_path):
    commands = [
        [
            "probe",
            "--model",
            str(tiny_folder),
            "--data",
            str(treebank[1]),
            "--out",
            str(tmp_path),
            "--tasks",
            "pos,depth",
        ],
        ["steer", "-M", str(tiny_folder), "-B", "space", "--length", "3", "--cond_text", "caf\xe9"],
    ]
    script = f"""
import sys
sys.modules["triton"] = None
from lingprobe.__main__ import run
for sys.argv[1:] in {commands!a}:
    assert run() == 0
"""
    process = python("-c", script, PYTHONIOENCODING="ascii")
    printed, errors = process.communicate()
    assert process.returncode == 0, errors
    assert ("R\\xb2" in printed, printed.count("caf\\xe9")) == (True, 2)


def test_a_program_that_calls_the_command_keeps_its_own_exit_status():
    script = "import sys, lingprobe.__main__ as own; own._command = lambda: 0; own.run(); sys.exit(7)"
    assert python("-c", script).wait() == 7
