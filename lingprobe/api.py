"""`probe`: the main job in one call."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from lingprobe import defaults
from lingprobe.activations.budget import parse_size
from lingprobe.activations.loader import Resources
from lingprobe.data import is_labelled
from lingprobe.data.sentence import POOLERS
from lingprobe.linear.grid import SolverSettings
from lingprobe.models.identity import Signature, model_signatures
from lingprobe.models.interventions import Heads, parse_heads
from lingprobe.models.loading import DeviceMap, ModelSource, device_for, open_model
from lingprobe.models.slot_stack import is_model_file
from lingprobe.probing.causal import LOSS_TASK, PATCHED_TASK
from lingprobe.probing.dataset import Files, Sequences
from lingprobe.probing.pipeline import run_study
from lingprobe.probing.registry import TEXT_TASK, TaskOptions
from lingprobe.probing.study import StudyConfig
from lingprobe.report.report import Report, require_report_folder
from lingprobe.utils.devices import operations_for
from lingprobe.utils.distributed import process_group
from lingprobe.utils.errors import InputError, require_choice
from lingprobe.utils.files import require_writable
from lingprobe.utils.terminal import hidden_progress, shown_progress
from lingprobe_kernels import fitting_device


def probe(
    model: ModelSource = defaults.MODEL,
    data: str | Path | None = None,
    test: str | Path | None = None,
    tasks: str | Sequence[str] | None = None,
    *,
    layers: Sequence[int] | None = None,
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

    `data` and `test` are CoNLL-U, plain text (.txt) or labelled texts (.tsv, .csv). Without `test`, a quarter of
    `data` is held out. Without `data`, a slot-stack model reads its own shards and any other the built-in sample.
    A whole-layer cell reads `site`: the "residual" stream, the "attention" output or the "mlp" hidden units.
    With `out`, the report is also saved to that folder. With a `signature` from an earlier report's page, any other
    weights than that report's are refused. docs/probing.md explains each option, and
    docs/scale.md `memory`, `cache`, `device_map` and `distributed`, with which every rank must make this call.
    """
    arguments = dict(locals())
    world = process_group(distributed)  # first, so that no rank waits for one that has given up
    # Whatever can be refused is refused before the model loads.
    (ablated, sweep), (patched, _) = parse_heads("ablate", ablate), parse_heads("patch", patch)
    asked = _names(([TEXT_TASK] if is_labelled(data) else defaults.TASKS) if tasks is None else tasks)
    implied = {"valence": valence, "structure": struct, PATCHED_TASK: patched}
    config = StudyConfig(
        tasks=_names(asked + [task for task, option in implied.items() if option]),
        options=TaskOptions(ambig_min, valence),
        layers=layers,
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
    pool = pool or ("mean" if TEXT_TASK in config.tasks else "every" if is_model_file(model) else defaults.POOL)
    require_choice("pool", pool, POOLERS)
    resources = Resources(parse_size(memory), None if cache is None else Path(cache), world)
    ranks = world if device_map is None else None  # a map may use every GPU
    operations_for(backend, fitting_device(device_for(model, device, ranks)))
    expected = None if signature is None else Signature.parse(signature)
    out, stages = out if world.rank == 0 else None, shown_progress if progress and world.rank == 0 else hidden_progress
    if out is not None:
        require_report_folder(Path(out), [*config.tasks, *[LOSS_TASK] * sweep])
    if cache is not None:
        require_writable(Path(cache))
    corpus = _corpus(model, data, test, seqs, config, spacy_model)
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
    dataset = corpus.dataset(opened, pool, seed)
    results = run_study(opened, dataset, config, resources, stages)
    used: dict[str, object] = {
        "tasks": config.tasks,
        "layers": probed_layers,
        "controls": config.controls,
        "pool": pool,
    }
    used |= {"device": opened.network.device, "dtype": opened.network.dtype}
    if isinstance(corpus, Sequences) and seqs is None:
        used["seqs"] = defaults.SEQUENCES
    ran_on = operations_for(backend, fitting_device(opened.network.device)).name
    report = Report(opened.name, dataset.name, results, arguments | used, ran_on)
    if out is not None:
        report.save(out)
    return report


def _corpus(
    model: ModelSource,
    data: str | Path | None,
    test: str | Path | None,
    seqs: int | None,
    config: StudyConfig,
    spacy_model: str | Path,
) -> Files | Sequences:
    if data is None and test is not None:
        raise InputError("a test file needs a training file too: give data")
    if data is None and is_model_file(model):
        return Sequences(seqs, config.tasks, spacy_model)
    if seqs is not None:
        raise InputError("seqs counts a slot-stack model's own sequences: give it with a FILE.py model and no data")
    return Files(data, test, config.tasks, spacy_model)


def _names(listed: str | Iterable[str]) -> list[str]:
    """From a list, or from names joined by commas. Each comes once."""
    return list(dict.fromkeys(filter(None, map(str.strip, listed.split(","))) if isinstance(listed, str) else listed))
