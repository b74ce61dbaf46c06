"""`probe` on a GPU agrees with the CPU, however little memory the GPU has."""

import gc
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import tiktoken
import torch
from studies import assert_same_scores, watch_reading
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from lingprobe import InputError, probe
from lingprobe.activations import budget
from lingprobe.activations.loader import ActivationLoader
from lingprobe.activations.store import MemoryStore, ScratchStore
from lingprobe.data.sentence import whole_text
from lingprobe.linear.grid import ProbeGrid
from lingprobe.models.capture import capture
from lingprobe.models.loading import open_model
from lingprobe.models.tokenization import encode
from lingprobe.probing import pipeline
from lingprobe.probing.study import Study
from lingprobe.probing.tasks import RowTask
from lingprobe_kernels import devices

# Ridge takes few operations, each of which is slow on the pretend card.
QUICK = {"tasks": "depth", "l2": 1.0, "resamples": 0, "backend": "torch"}
CAUSAL_CHECKS = {"ablate": ["1,2", "all"], "ablate_mode": "mean", "patch": "1,1", "controls": "random-weights"}
CAUSAL_CHECKS |= {"layers": [1]}


@pytest.fixture(scope="module")
def run(tiny_folder, treebank, tmp_path_factory):
    files = [tmp_path_factory.mktemp("short") / "text.conllu" for _ in treebank]
    for short, whole, sentences in zip(files, treebank, (70, 10), strict=True):
        short.write_text("\n\n".join(whole.read_text("utf-8").split("\n\n")[:sentences]), "utf-8")
    return lambda model=tiny_folder, **options: probe(model, *files, **QUICK | options)


@pytest.fixture(scope="module")
def on_cpu(run):
    return cache(lambda checked=False: run(device="cpu", **CAUSAL_CHECKS if checked else {}).table)


@pytest.fixture
def leave(pretend, monkeypatch):
    """Another program takes all of the card's memory but so many bytes. Unless that is `known`, only errors tell."""

    def leave(free, known=False):
        size = pretend.allocated + free
        monkeypatch.setattr(pretend, "card", pretend.card._replace(memory=size))
        reported = size if known else 2**35
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (reported - pretend.allocated, reported))

    gc.collect()
    return leave


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def preceded(*arguments, **options):
        action(*arguments)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, preceded)


def test_every_check_agrees_with_the_cpu_even_as_torchs_default_device(run):
    options = CAUSAL_CHECKS | {"controls": True, "resamples": 100}
    expected = run(device="cpu", **options)
    with torch.device("cuda"):
        found = run(**options)
    assert_same_scores(found.table, expected.table, 0.01)
    assert found.notes == expected.notes


def test_the_mlps_hidden_units_agree_with_the_cpu(run):
    options = {"site": "mlp", "layers": [1], "heads": False, "ablate": "all"}
    assert_same_scores(run(**options).table, run(device="cpu", **options).table, 0.01)


def test_a_cache_serves_every_device(run, on_cpu, tmp_path, monkeypatch):
    expected, read = on_cpu(), watch_reading(monkeypatch)
    for first, second in (("cpu", "cuda"), ("cuda", "cpu")):
        run(device=first, cache=tmp_path / first, layers=[1])
        read.clear()
        assert_same_scores(run(device=second, cache=tmp_path / first).table, expected)
        assert {tuple(sites) for sites in read} == {("heads.2", "layer.2")}
        read.clear()
        assert_same_scores(run(device=first, cache=tmp_path / first).table, expected)
        assert not read


def test_a_device_map_asks_the_hub_for_no_kernels(run, on_cpu, monkeypatch):
    asked, expected = [], on_cpu()
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, use, *_, **__: asked.append(use))
    assert_same_scores(run(device_map={"": 0}).table, expected)
    assert asked == [False]


def test_a_spread_model_is_on_the_device_that_cuda_names(run, on_cpu, tiny_folder, tmp_path):
    places = dict.fromkeys(["transformer.wte", "transformer.wpe", "transformer.h.0", "transformer.ln_f", "lm_head"], 0)
    places["transformer.h.1"] = "cpu"
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, device_map=places, use_kernels=False)
    assert_same_scores(run((model, tiny_tokenizer()), device="cuda").table, on_cpu())


def test_a_slot_stack_agrees_with_the_cpu(run, tmp_path, monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)}
    bytewise = tiktoken.Encoding(
        "gpt2", pat_str=r"[\s\S]", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256}
    )
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: bytewise)
    source = (Path(__file__).parents[2] / "examples/slot_stack.py").read_text(encoding="utf-8")
    (path := tmp_path / "model.py").write_text(f"{source}\nVOCABULARY = 257\namp_ctx = torch.no_grad\n", "utf-8")
    options = {"ablate": "1,1", "layers": [1], "pool": "last"}
    expected = run(path, device="cpu", **options).table
    with torch.device("cuda"):
        assert_same_scores(run(path, **options).table, expected)


@pytest.mark.every_card
@pytest.mark.parametrize("source", ["folder", "map", "pair"])
def test_a_bf16_checkpoint_runs_in_fp32_on_a_card_without_bf16(source, tmp_path):
    pair = tiny_model("llama").bfloat16(), tiny_tokenizer()
    for part in pair:
        part.save_pretrained(tmp_path)
    where = {"device_map": {"": 0}} if source == "map" else {"device": "cuda"}
    network = open_model(pair if source == "pair" else tmp_path, **where).network
    assert network.dtype == (torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float32)


def test_the_default_job_makes_few_launches_outside_the_solvers(pretend, monkeypatch):
    in_solvers, fit = [], RowTask.fit
    # The pretend card is slow, and the fits are not what is counted.
    monkeypatch.setattr(RowTask, "fit", lambda task, values, *more: fit(task, values.cpu(), *more).to(values.device))

    def count(owner, name):
        original = getattr(owner, name)

        def counted(*arguments):
            with pretend.counting() as counts:
                in_solvers.append(counts)
                return original(*arguments)

        monkeypatch.setattr(owner, name, counted)

    for owner, name in ((RowTask, "fit"), (ProbeGrid, "top_classes"), (ProbeGrid, "outputs")):
        count(owner, name)
    # A token for each word, which is about what GPT-2's own tokenizer makes of the sample.
    forms = dict.fromkeys(["?", "<|endoftext|>", *(word.form for own in sample_sentences() for word in own.words)])
    by_word = Tokenizer(models.WordLevel({form: number for number, form in enumerate(forms)}, "?"))
    by_word.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<|endoftext|>")
    model = tiny_model("gpt2", n_layer=12, n_head=12, n_embd=12, n_inner=12, vocab_size=len(forms))
    with pretend.counting() as total:
        probe((model, tokenizer), device="cuda", backend="torch", l2=1.0, epochs=1, resamples=0)
    assert total.launches - sum(counts.launches for counts in in_solvers) <= 1200
    assert total.syncs - sum(counts.syncs for counts in in_solvers) <= 15


def test_a_gpu_without_fp64_like_apples_only_runs_the_model(pretend, run, on_cpu, monkeypatch):
    expected, dtypes, fitted_on, widest = on_cpu(checked=True), set(), set(), devices.widest_float

    def as_on_mps(device):
        return widest(torch.device("mps") if device.type == "cuda" else device)

    for name, module in list(sys.modules.items()):
        if name.startswith("lingprobe") and vars(module).get("widest_float") is widest:
            monkeypatch.setattr(module, "widest_float", as_on_mps)
    before(monkeypatch, type(torch.ones(1, device="cuda")), "__new__", lambda _, host, *__: dtypes.add(host.dtype))
    before(monkeypatch, RowTask, "fit", lambda _, values, *__: fitted_on.add(values.device.type))
    report = run(device="cuda", **CAUSAL_CHECKS)
    assert_same_scores(report.table, expected, 0.01)
    assert (torch.float32 in dtypes, torch.float64 in dtypes, fitted_on) == (True, False, {"cpu"})
    assert not [note for note in report.notes if "CPU" in note]


def test_attention_is_not_left_to_cudnn():
    model, allowed = open_model((tiny_model("llama"), tiny_tokenizer()), "cuda"), []
    model.spec.blocks[0].register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    capture(model.network, model.spec, encode(sample_sentences()[:3], model.tokenizer, model.spec, "last"), [1])
    assert (allowed, torch.backends.cuda.cudnn_sdp_enabled()) == ([False], True)


def test_a_batch_that_fails_halfway_adds_nothing_to_rows_longer_than_a_window():
    model = open_model((tiny_model("gpt2"), tiny_tokenizer()), "cuda")
    texts = [" ".join(sentence.text for sentence in sample_sentences()[:count]) for count in (9, 1)]
    text = encode(list(map(whole_text, texts)), model.tokenizer, model.spec, "mean")
    expected = capture(model.network, model.spec, text, [0, 2], with_heads=False).layers

    def fail(module, arguments):
        if len(arguments[0]) > 2:
            raise torch.OutOfMemoryError

    model.spec.blocks[1].register_forward_pre_hook(fail)
    assert_close(capture(model.network, model.spec, text, [0, 2], with_heads=False).layers, expected)


def test_a_budget_holds_the_logits_of_an_ablation(pretend, run):
    model = tiny_model("gpt2", vocab_size=40_000)
    with pretend.counting() as counts:
        found = run((model, tiny_tokenizer()), device="cuda", ablate="1,1", heads=False, memory="100MB")
    assert "lm-loss" in set(found.table.task)
    assert counts.peak_bytes - pretend.allocated < 100e6


def test_a_small_card_keeps_the_activations_on_the_host(run, on_cpu, leave, monkeypatch):
    places, expected = set(), on_cpu()
    before(monkeypatch, MemoryStore, "put", lambda store, *_: places.add(store.device.type))
    leave(1_000_000, known=True)
    assert_same_scores(run().table, expected)
    assert places == {"cpu"}


@pytest.mark.parametrize("store", [MemoryStore, ScratchStore])
def test_memory_lost_among_the_fits_costs_no_finished_one(store, run, on_cpu, leave, monkeypatch):
    fitted, spilled, probe_grid = [], [], Study.probe

    def probe_and_lose_memory(study, task, grid):
        fit = probe_grid(study, task, grid)
        fitted.extend(grid.cells)
        if len(fitted) == len(grid.cells):
            leave(-grid.values.nbytes)
        return fit

    expected = on_cpu()
    monkeypatch.setattr(Study, "probe", probe_and_lose_memory)
    monkeypatch.setattr(budget.Budget, "fits_on_host", lambda *_: store is MemoryStore)
    before(monkeypatch, store, "put", lambda own, *_: spilled.append(own.device.type == "cpu"))
    assert_same_scores(run().table, expected)
    assert (len(fitted), len(set(fitted)), any(spilled)) == (9, 9, True)


def test_memory_lost_before_the_text_is_read_makes_the_batches_smaller(run, on_cpu, leave, monkeypatch):
    expected = on_cpu()
    once = cache(partial(leave, 1_200_000))
    before(monkeypatch, MemoryStore, "holds", lambda *_: once())
    assert_same_scores(run().table, expected)


def test_a_layer_that_the_card_has_no_room_for_is_fitted_on_the_host(run, on_cpu, leave, monkeypatch):
    expected = on_cpu()
    monkeypatch.setattr(budget.Budget, "place_for", lambda *_: None)
    before(monkeypatch, ActivationLoader, "serve", lambda *_: leave(100_000))
    report = run(backend="triton")
    assert_same_scores(report.table, expected)
    assert any("fitted on the CPU, at layers: 0, 1, 2" in note for note in report.notes)


def test_causal_checks_go_on_in_little_memory(run, on_cpu, leave, monkeypatch):
    expected = on_cpu(checked=True)
    before(monkeypatch, pipeline, "patching_scores", lambda *_: leave(1_000_000))
    assert_same_scores(run(**CAUSAL_CHECKS).table, expected, 0.01)


def test_checks_with_no_memory_at_all_lose_no_finished_result(run, on_cpu, leave, monkeypatch, tmp_path):
    expected = on_cpu(checked=True).query("task != 'lm-loss' and not condition.str.match('ablate|patch')")
    before(monkeypatch, pipeline, "patching_scores", lambda *_: leave(30_000))
    report = run(**CAUSAL_CHECKS, out=tmp_path)
    report.show()
    assert_same_scores(report.table, expected.reset_index(drop=True), 0.01)
    for words in ("Patching was not finished", "ablation was not finished", "untrained model ran on the CPU"):
        assert any(words in note for note in report.notes)


@pytest.mark.parametrize(("free", "message"), [(10_000, "model does not fit"), (230_000, "on one sentence")])
def test_a_card_too_small_for_the_model_is_named(free, message, run, leave):
    leave(free)
    with pytest.raises(InputError, match=message):
        run()
