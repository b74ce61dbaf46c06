"""`probe` and `extract`: the main jobs, each in one call."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from lingprobe import defaults
from lingprobe.activations.budget import parse_size
from lingprobe.activations.extraction import Activations, read_activations
from lingprobe.activations.loader import Resources
from lingprobe.data.sentence import POOLERS
from lingprobe.data.tables import Columns, Data, is_path, is_table, named_sets
from lingprobe.data.unlabelled import as_table, described_rows, read_unlabelled
from lingprobe.linear.grid import SolverSettings
from lingprobe.models.identity import Signature, model_signatures
from lingprobe.models.interventions import Heads, parse_heads
from lingprobe.models.loading import DeviceMap, ModelSource, device_for, open_model
from lingprobe.models.sites import require_layer_site
from lingprobe.models.slot_stack import is_model_file
from lingprobe.models.tokenization import encode
from lingprobe.probing.causal import LOSS_TASK, PATCHED_TASK
from lingprobe.probing.dataset import Files, Sequences
from lingprobe.probing.pipeline import run_study
from lingprobe.probing.registry import TaskOptions, is_column_task
from lingprobe.probing.sets import Sets
from lingprobe.probing.study import StudyConfig, readable_layers
from lingprobe.report.report import Report, require_report_folder
from lingprobe.utils.devices import operations_for
from lingprobe.utils.distributed import ProcessGroup, process_group
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.files import require_writable
from lingprobe.utils.terminal import hidden_progress, shown_progress
from lingprobe_kernels import fitting_device


def probe(
    model: ModelSource = defaults.MODEL,
    data: Data = None,
    test: Data = None,
    tasks: str | Sequence[str] | None = None,
    *,
    text_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    target_column: str | Sequence[str] | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    role: str = defaults.ROLE,
    transfer: Data = None,
    layers: int | Sequence[int] | None = None,
    heads: bool = True,
    site: str = defaults.SITE,
    struct: bool = False,
    controls: bool | str | Sequence[str] = False,
    ablate: Heads = None,
    ablate_mode: str = "zero",
    patch: Heads = None,
    l2: float | str = "auto",
    epochs: int = defaults.MAX_ITER,
    resamples: int = defaults.RESAMPLES,
    pool: str | None = None,
    ambig_min: float = defaults.AMBIG_MIN,
    valence: Sequence[str | Path] | None = None,
    spacy_model: str | Path = defaults.SPACY_MODEL,
    ckpt: str | Path | None = None,
    signature: str | None = None,
    seqs: int | None = None,
    out: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str = "auto",
    device_map: DeviceMap = None,
    memory: str | int | None = None,
    cache: str | Path | None = None,
    distributed: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Probe the layers and heads of `model`: a hub name, a folder, a (model, tokenizer) pair or a slot-stack FILE.py.

    `data` and `test` are CoNLL-U, plain text (.txt), or a table of labelled texts, chats or words: a file, a DataFrame,
    a `datasets.Dataset` or a list of dicts, whose columns the `*_column` keywords name. The probes are also scored on
    each table of `transfer`; a list or a dict of tables as `data` gives each its own task. docs/tables.md has more.

    Without `test` or `split_column`, a quarter of `data` is held out.
    Without `data`, a slot-stack model reads its own shards and any other the built-in sample.
    A whole-layer cell reads `site`: the "residual" stream, the "attention" output or the "mlp" hidden units.
    With `out`, the report is also saved to that folder. With a `signature` from an earlier report's page, any other
    weights than that report's are refused. docs/probing.md explains each option, and
    docs/scale.md `memory`, `cache`, `device_map` and `distributed`, with which every rank must make this call.
    """
    arguments = dict(locals())
    world = process_group(distributed)  # first, so that no rank waits for one that has given up
    # Whatever can be refused is refused before the model loads.
    (ablated, sweep), (patched, _) = parse_heads("ablate", ablate), parse_heads("patch", patch)
    columns, asked = (
        Columns.of(text_column, label_column, target_column, group_column, split_column, role),
        _names(() if tasks is None else tasks),
    )
    names_a_table = columns != Columns() or bool(named_sets(transfer, "transfer")) or any(map(is_column_task, asked))
    is_labelled = names_a_table or is_table(data, look_inside=tasks is None)
    if tasks is None:
        asked = [defaults.TEXT_TASK] if is_labelled else list(defaults.TASKS)
    implied = {"valence": valence, "structure": struct, PATCHED_TASK: patched}
    config = StudyConfig(
        tasks=_names(asked + [task for task, option in implied.items() if option]),
        options=TaskOptions(ambig_min, valence),
        layers=_listed_layers(layers),
        heads=heads,
        site=site,
        settings=SolverSettings(l2, backend, seed, epochs),
        resamples=resamples,
        controls=_names(defaults.CONTROLS if controls is True else controls or ()),
        ablated=ablated,
        sweep=sweep,
        ablation_mode=ablate_mode,
        patched=patched,
    )
    require_choice("pool", pool or defaults.POOL, POOLERS)
    resources = _resources(memory, cache, world)
    ranks = world if device_map is None else None  # a map may use every GPU
    operations_for(backend, fitting_device(device_for(model, device, ranks)))
    expected = None if signature is None else Signature.parse(signature)
    out, stages = out if world.rank == 0 else None, shown_progress if progress and world.rank == 0 else hidden_progress
    if seqs is not None and not (data is None and is_model_file(model)):
        raise InputError("seqs counts a slot-stack model's own sequences: give it with a FILE.py model and no data")
    tasks, corpus = config.tasks, Sets(data, test, transfer, columns, config.tasks) if is_labelled else None
    if corpus:
        config, pool = replace(config, tasks=list(corpus.tasks)), pool or corpus.pool
    pool = pool or ("every" if is_model_file(model) else defaults.POOL)
    if out is not None:
        require_report_folder(Path(out), [*config.tasks, *[LOSS_TASK] * sweep])
    source = corpus or _corpus(model, data, test, seqs, spacy_model)
    opened = open_model(
        model,
        device,
        dtype,
        checkpoint=ckpt,
        with_loss=bool(ablated or sweep),
        seed=int(seed),
        device_map=device_map,
        world=ranks,
    )
    probed_layers = config.layers_of(opened.spec)  # before any text is annotated
    if expected and not expected.matches(model_signatures(opened, like=expected).final, exactly=True):
        raise InputError(
            f"{opened.name} is not the model with this signature: give the weights that the report was made with, "
            "or leave the signature out"
        )
    dataset = source.dataset(opened, pool, seed)
    results = run_study(opened, dataset, config, resources, stages)
    used: dict[str, object] = {
        "tasks": tasks,
        "layers": probed_layers,
        "controls": config.controls,
        "pool": pool,
    }
    used |= {"device": opened.network.device, "dtype": opened.network.dtype}
    if isinstance(source, Sequences) and seqs is None:
        used["seqs"] = defaults.SEQUENCES
    ran_on = operations_for(backend, fitting_device(opened.network.device)).name
    report = Report(opened.name, dataset.name, results, arguments | used, ran_on)
    if out is not None:
        report.save(out)
    return report


def extract(
    model: ModelSource = defaults.MODEL,
    data: Data = None,
    *,
    layers: int | Sequence[int] | None = None,
    heads: bool = True,
    pool: str | None = None,
    role: str = defaults.ROLE,
    site: str = defaults.SITE,
    text_column: str | None = None,
    ckpt: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap = None,
    memory: str | int | None = None,
    cache: str | Path | None = None,
    distributed: bool = False,
    progress: bool = False,
) -> Activations:
    """The activations that `probe` would fit to, of just these `layers` (default: all), in the order of `data`.

    `data` is a table as `probe` takes it, though it needs no labels, or a list of strings or of chats. Each is one row,
    pooled by its mean unless `pool` says otherwise; lists of words have a row for each word. A result that would take
    over a third of `memory`, or of what is free, is mapped from a temporary file.
    """
    world = process_group(distributed)
    require_layer_site(site)
    if data is None:
        raise InputError("give data: a table of texts, or a list of them")
    are_sets = is_path(data) or (isinstance(data, list | tuple) and all(map(_is_a_set, data)))
    sets = read_unlabelled(data if are_sets else as_table(data), Columns.of(text_column, role=role))
    per_word = any(own.per_word for own in sets.values())
    require_choice("pool", pool := pool or (defaults.POOL if per_word else defaults.TEXT_POOL), POOLERS)
    resources = _resources(memory, cache, world)
    opened = open_model(
        model, device, dtype, checkpoint=ckpt, device_map=device_map, world=None if device_map else world
    )
    numbers = readable_layers(opened.spec, site, _listed_layers(layers))
    text = encode([own for part in sets.values() for own in part.sentences], opened.tokenizer, opened.spec, pool)
    places = [(source.sentence, source.position) for source in text.sources]
    rows = described_rows(sets, places, per_word, POOLERS[pool].per_token)
    stages = shown_progress if progress and world.rank == 0 else hidden_progress
    by_layer, by_head, with_heads = read_activations(opened, text, numbers, heads, site, resources, stages)
    return Activations(by_layer, by_head if heads else None, numbers, with_heads, rows)


def _listed_layers(layers: int | Iterable[int] | None) -> list[int] | None:
    return None if layers is None else list(layers) if isinstance(layers, Iterable) else [layers]


def _is_a_set(data: Data) -> bool:
    """In a list, a string is a text unless it names a table's file."""
    if isinstance(data, str):
        return os.path.isfile(data) and is_table(data)
    return is_path(data) or hasattr(data, "columns") or hasattr(data, "to_pandas")


def _resources(memory: str | int | None, cache: str | Path | None, world: ProcessGroup) -> Resources:
    if cache is not None:
        require_writable(Path(cache))
    return Resources(parse_size(memory), None if cache is None else Path(cache), world)


def _corpus(model: ModelSource, data: Data, test: Data, seqs: int | None, spacy_model: str | Path) -> Files | Sequences:
    if data is None and test is not None:
        raise InputError("a test file needs a training file too: give data")
    if is_table(test, look_inside=False):
        raise InputError("the test holds labelled texts, which serve only the label task, unlike data")
    return Sequences(seqs, spacy_model) if data is None and is_model_file(model) else Files(data, test, spacy_model)


def _names(listed: str | Iterable[str]) -> list[str]:
    """From a list, or from names joined by commas. Each comes once."""
    return list(dict.fromkeys(filter(None, map(str.strip, listed.split(","))) if isinstance(listed, str) else listed))
