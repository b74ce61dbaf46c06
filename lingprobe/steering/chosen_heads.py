"""Steering through some attention heads only."""

import os
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.errors import InputError, require_choice
from lingprobe.models.decoder import Decoder
from lingprobe.models.signature import decoder_signature, matches_first_probes
from lingprobe.probing.plan import parse_heads
from lingprobe.probing.probe_file import FILE_NAME, StoredProbes, read_probes
from lingprobe.probing.scores import ranked_heads
from lingprobe_kernels import HOST

HeadList = Iterable[tuple[int, int] | str]
_COLUMNS = {"task", "condition", "layer", "head", "validation"}


class ProbedHeads(list[tuple[int, int]]):
    """Heads that remember whose they are, since their numbers mean nothing in another model."""

    probed: StoredProbes | None = None


def head_mask(heads: HeadList, decoder: Decoder) -> Tensor:
    """[layers, kv heads]. Heads count from 1, as in a probe's results; each stands for its key/value group."""
    if isinstance(heads, ProbedHeads) and heads.probed and not _was_probed(decoder, heads.probed):
        other = heads.probed.model or "one with no name"
        raise InputError(f"these heads are from a probe of another model, {other}; probe the model that you steer")
    mask = torch.zeros(decoder.layers, decoder.kv_heads, dtype=torch.float32, device=HOST)
    for layer, head in parse_heads("steer_heads", heads.split() if isinstance(heads, str) else list(heads))[0]:
        if not (1 <= layer <= decoder.layers and 1 <= head <= decoder.heads):
            extent = f"layers 1 to {decoder.layers} and heads 1 to {decoder.heads}"
            raise InputError(f"there is no head {layer},{head}: the model has {extent}")
        mask[layer - 1, (head - 1) * decoder.kv_heads // decoder.heads] = 1
    if not mask.any():
        raise InputError("steer_heads is empty")
    return mask.to(decoder.device)


def best_heads(result: Any, count: int = defaults.TOP_HEADS, task: str | None = None) -> list[tuple[int, int]]:
    """The heads that did best on held-out training rows. `result` is a probe's report, its folder or results.csv."""
    table = _read_table(Path(result)) if isinstance(result, str | os.PathLike) else getattr(result, "table", result)
    if missing := sorted(_COLUMNS - set(table.columns)):
        raise InputError(f"this is not the result of a probe: it has no column {missing[0]}")
    rows = ranked_heads(table.dropna(subset="validation"))
    if not (tasks := list(rows["task"].sort_index().unique())):
        raise InputError("the probe's result has no heads; run it with --heads")
    if task is None and len(tasks) > 1:
        raise InputError(f"say which task ranks the heads: {', '.join(tasks)}")
    require_choice("task", task := task or tasks[0], tasks)
    rows = rows[rows["task"] == task].drop_duplicates(["layer", "head"])
    if not (isinstance(count, Integral) and 1 <= count <= len(rows)):
        raise InputError(f"the number of heads must be from 1 to {len(rows)}, not {count!r}")
    best = rows.head(count)
    heads = ProbedHeads((int(layer), int(head)) for layer, head in zip(best["layer"], best["head"], strict=True))
    if stored := _stored_probes(result):
        heads.probed = replace(stored, grids={})
    return heads


def _stored_probes(result: Any) -> StoredProbes | None:
    if not isinstance(result, str | os.PathLike):
        return result.probes.stored if hasattr(result, "probes") else None
    file = Path(result if os.path.isdir(result) else Path(result).parent, FILE_NAME)
    return read_probes(file) if file.exists() else None


def _was_probed(decoder: Decoder, stored: StoredProbes) -> bool:
    if isinstance(known := stored.signatures, Tensor):
        return stored.deepest <= decoder.layers and matches_first_probes(known, decoder, stored.deepest)
    return known.final.matches(decoder_signature(decoder, known.final))


def _read_table(path: Path) -> Any:
    import pandas

    file = path / "results.csv" if path.is_dir() else path
    try:
        return pandas.read_csv(file, dtype={"layer": float, "head": float, "validation": float, "task": str})
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the probe's result {file}: {error}") from error
