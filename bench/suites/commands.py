"""Each command's cold start: a new process, and next to no work, on GPT-2."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.rows import OURS, Cases, Row
from bench.timing import timed_python
from lingprobe import defaults
from lingprobe.data.conllu import SAMPLE_CORPUS

_LOADING = "import transformers as t; t.AutoTokenizer.from_pretrained({0!r}); t.AutoModel.from_pretrained({0!r})"


def cases(device: torch.device) -> Cases:
    return {"cold starts": cold_starts}


def cold_starts() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), defaults.MODEL
        sentences = SAMPLE_CORPUS.read_text(encoding="utf-8").split("\n\n")[:12]
        (data := folder / "few.conllu").write_text("\n\n".join(sentences), encoding="utf-8")
        (texts := folder / "few.tsv").write_text("".join(f"{'ab'[n % 2]}\tNumber {n}.\n" for n in range(20)))
        report, samples = folder / "report", folder / "samples.jsonl"
        commands: dict[str, list[object]] = {
            "--help": [],
            "probe": ["--data", data, "--layers", "0", "--out", report],
            "apply": [report, "--data", data],
            "steer": ["-M", model, "-B", "space", "--length", "2", "--stepsize", "0.02", "--out", samples],
            "evaluate": ["--samples", samples, "--judge", model],
            "train-head": ["-M", model, "--data", texts, "--out", folder / "head.safetensors"],
        }
        for command, arguments in commands.items():
            # The first run of each job compiles its loops, and later ones find them on disk.
            for method in [f"{OURS}, first run"] * (command in ("probe", "steer")) + [OURS]:
                variables = {"NUMBA_CACHE_DIR": str(folder / "compiled")}
                seconds, megabytes, _ = timed_python("-m", "lingprobe", command, *arguments, variables=variables)
                yield Row(command, method, seconds, megabytes=megabytes)
        seconds, megabytes, _ = timed_python("-c", _LOADING.format(model))
        yield Row("loading GPT-2, and nothing else", "transformers", seconds, megabytes=megabytes)
