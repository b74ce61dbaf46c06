"""Steering through some attention heads only."""

import os
import re
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lingprobe import defaults
from lingprobe.errors import InputError, require_choice
from lingprobe.models.decoder import Decoder

HeadList = Iterable[tuple[int, int] | str]
_COLUMNS = {"task", "condition", "layer", "head", "validation"}


def head_mask(heads: HeadList, decoder: Decoder) -> Tensor:
    """[layers, kv heads]. Heads count from 1, as in a probe's results; each stands for its key/value group."""
    mask = torch.zeros(decoder.layers, decoder.kv_heads, dtype=torch.float32)
    for item in heads.split() if isinstance(heads, str) else heads:
        layer, head = _numbers(item)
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
    rows = table[table["condition"] == "probe"].dropna(subset=["head", "validation"])
    if not (tasks := list(dict.fromkeys(rows["task"]))):
        raise InputError("the probe's result has no heads; run it with --heads")
    if task is None and len(tasks) > 1:
        raise InputError(f"say which task ranks the heads: {', '.join(tasks)}")
    require_choice("task", task := task or tasks[0], tasks)
    rows = rows[rows["task"] == task].drop_duplicates(["layer", "head"])
    if not (isinstance(count, Integral) and 1 <= count <= len(rows)):
        raise InputError(f"the number of heads must be from 1 to {len(rows)}, not {count!r}")
    best = rows.nlargest(count, "validation")
    return [(int(layer), int(head)) for layer, head in zip(best["layer"], best["head"], strict=True)]


def _numbers(item: Any) -> tuple[int, int]:
    text = item if isinstance(item, str) or not isinstance(item, Iterable) else ",".join(map(str, item))
    if not (match := re.fullmatch(r"([0-9]{1,6}), ?([0-9]{1,6})", str(text))):
        raise InputError(f"{item!r} is neither a layer and a head, such as 4,2, nor the folder of a probe's result")
    return int(match[1]), int(match[2])


def _read_table(path: Path) -> Any:
    import pandas

    file = path / "results.csv" if path.is_dir() else path
    try:
        return pandas.read_csv(file, dtype={"layer": float, "head": float, "validation": float, "task": str})
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the probe's result {file}: {error}") from error
