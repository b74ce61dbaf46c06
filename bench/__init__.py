"""Benchmarks. Run them from the repository's root, with nothing else running."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if not find_spec("lingprobe_kernels"):  # a checkout that is not installed, as on a borrowed GPU machine
    sys.path.append(str(Path(__file__).parents[1] / "kernels"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), sys.path[-1]]))
