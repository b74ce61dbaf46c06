"""Run ling_probe.py itself beside lingprobe, on the example slot-stack model."""

import hashlib
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

from huggingface_hub import hf_hub_download
from pandas import DataFrame

from bench.timing import ROOT
from lingprobe import defaults, probe
from lingprobe.models.loading import open_model
from lingprobe.probing.dataset import Sequences

EXAMPLE = ROOT / "examples/slot_stack.py"
_TIKTOKEN_SOURCE = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/"


def prepare_example(folder: Path, steps: int) -> tuple[dict[str, str], Path]:
    """Train the example. Returns the environment that it needs, and its checkpoint.

    tiktoken's cache is filled from the hub's copies of the same files, so that one download source serves.
    """
    for own, theirs in (("merges.txt", "vocab.bpe"), ("vocab.json", "encoder.json")):
        key = hashlib.sha1((_TIKTOKEN_SOURCE + theirs).encode()).hexdigest()
        shutil.copyfile(hf_hub_download(defaults.MODEL, own), folder / key)
    environment = {"TIKTOKEN_CACHE_DIR": str(folder), "SLOT_STACK_DATA": str(folder)}
    command = [
        sys.executable,
        str(EXAMPLE),
        f"--steps={steps}",
        *map(str, sorted(ROOT.glob("examples/sample_text/*.txt"))),
    ]
    subprocess.run(command, env=os.environ | environment, check=True)
    return environment, folder / "latest.pt"


def run_original(script: Path, checkpoint: Path, sequences: int, *options: str) -> tuple[DataFrame, DataFrame]:
    """Its rows, and the pos and depth scores that it prints for each slot."""
    main, collected = runpy.run_path(str(script))["main"], list[Any]()
    collect = main.__globals__["collect"]

    def spy(*arguments: Any) -> Any:
        collected.extend(result := collect(*arguments))
        return result

    main.__globals__["collect"] = spy
    arguments = [str(script), "--model", str(EXAMPLE), "--ckpt", str(checkpoint), "--seqs", str(sequences), *options]
    with patch.object(sys, "argv", arguments), redirect_stdout(io.StringIO()) as printed:
        main()
    _, labels, _, tags = collected
    trained = int(re.findall(r"训练 ([\d,]+)", printed.getvalue())[0].replace(",", ""))
    rows = DataFrame(
        {"token": labels["tokid"], "pos": [list(tags)[n] for n in labels["pos"]], "depth": labels["depth"]}
    )
    # After the slot's name: pos, perhaps pos on ambiguous words, depth, identity.
    lines = [line.split() for line in re.findall(r"槽\d+\(.+?\)([-\d. ]+)", printed.getvalue())]
    scores = DataFrame({"pos": float(line[0]) / 100, "depth": float(line[-2])} for line in lines)
    return rows.assign(trains=rows.index < trained), scores


def own_rows(checkpoint: Path, sequences: int) -> DataFrame:
    model = open_model(EXAMPLE, checkpoint=checkpoint)
    dataset = Sequences(sequences, defaults.SPACY_MODEL).dataset(model, "every", 0)
    return DataFrame(
        {"token": int(source.type), "pos": source.word.upos, "depth": min(source.word.depth or 0, 15), "trains": trains}
        for trains, part in ((True, dataset.train), (False, dataset.test))
        for source in part
    )


def own_scores(checkpoint: Path, l2: float | str, *options: str) -> DataFrame:
    """The same scores from lingprobe, for the same `--ablate K,H` or none."""
    head = options[1] if options else None
    table = probe(EXAMPLE, tasks="pos,depth", ckpt=checkpoint, ablate=head, l2=l2, heads=False).table
    condition = f"ablate:{head}" if head else "probe"
    rows = table[(table["condition"] == condition) & table["metric"].isin(["accuracy", "r2"])]
    return rows.pivot(index="layer", columns="task", values="value")[["pos", "depth"]].reset_index(drop=True)


def scripts_penalty(rows: DataFrame) -> float:
    """That of its ridge probe. Its classifier's weight decay is as slight."""
    return 0.01 / rows["trains"].sum()
