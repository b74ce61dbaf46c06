"""Count a whole job's launches on the pretend H100: `python tests/count_launches.py probe`, with any of its flags.

Triton's interpreter would take hours. So each operation launches its kernels, which are counted but not run, and torch
then works out their result on the host.
"""

import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

from pretend_cuda import pretend_cuda
from torch.utils._pytree import tree_leaves, tree_map

from lingprobe_kernels import backends
from lingprobe_kernels.design.reference import Design

BY_CELL = "softmax_xent", "doubt_moments"
OTHERS = "moments", "variances", "standardise", "project", "ridge_solve", "margins", "lbfgs_record", "lbfgs_propose"


def on_host(value):
    return replace(value, values=value.values.host) if isinstance(value, Design) else getattr(value, "host", value)


def fill(outputs, name, arguments):
    wanted = slice(None)
    if name in BY_CELL:  # finished cells are skipped, as the kernels skip them
        wanted = arguments[3] >= 0
        arguments = *arguments[:2], arguments[2][wanted], arguments[3][wanted], *arguments[4:]
    for output, found in zip(
        outputs, tree_leaves(getattr(backends._assembled("torch"), name)(*arguments)), strict=True
    ):
        if output is not None:
            output[wanted] = found


@contextmanager
def torch_standing_in(gpu):
    assembled = backends._assembled
    kernels = assembled("triton")

    def operation(name, *arguments):
        with patch.object(gpu, "run_kernels", False):
            result = getattr(kernels, name)(*arguments)
        gpu.uncounted(partial(fill, tree_leaves(tree_map(on_host, result)), name, tree_map(on_host, arguments)))
        return result

    standing_in = replace(kernels, **{name: partial(operation, name) for name in BY_CELL + OTHERS})
    with patch.object(backends, "_assembled", lambda name: standing_in if name == "triton" else assembled(name)):
        yield


if __name__ == "__main__":
    with pretend_cuda("h100") as gpu, torch_standing_in(gpu):
        from lingprobe.cli.main import main

        status = main(sys.argv[1:])
    counts = gpu.counts
    print(f"{counts.launches + counts.graph_replays:,} launches, {counts.graph_replays:,} of them graph replays")
    print(f"{counts.syncs:,} syncs: {dict(counts.sync_sites.most_common())}")
    sys.exit(status)
