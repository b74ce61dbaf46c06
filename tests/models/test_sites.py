"""What a whole-layer cell reads is what a plain hook on the model gives, in every part of a study."""

import pytest
import torch
from studies import EVERYTHING, assert_same_scores, watch_reading
from tiny_models import CAUSAL, ENCODERS, sample_sentences, tiny_model, tiny_tokenizer
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel

from lingprobe import InputError, Probes, RidgeProbe, probe
from lingprobe.data.conllu import read_conllu
from lingprobe.data.sentence import POOLERS, WordPooler
from lingprobe.models.capture import HookPoint, capture
from lingprobe.models.interventions import Head, replacing, run_variants
from lingprobe.models.loading import open_model
from lingprobe.models.sites import SITES
from lingprobe.models.tokenization import encode
from lingprobe.utils.files import read_tensors

# Written out by hand, as a check on the general rule: the blocks, what gives attention's output, what takes the units.
LLAMA, BERT = ("layers", "self_attn", "mlp.down_proj"), ("encoder.layer", "attention.output.dense", "output.dense")
PATHS = {
    "gpt2": ("h", "attn", "mlp.c_proj"),
    "gpt_neox": ("layers", "attention", "mlp.dense_4h_to_h"),
    "bert": BERT,
    "roberta": BERT,
    "distilbert": ("transformer.layer", "attention", "ffn.lin2"),
    "opt": ("decoder.layers", "self_attn", "fc2"),
}
QUICK = {"l2": 0.1, "resamples": 0, "backend": "torch", "device": "cpu"}


def model_of(family, **options):
    if family in CAUSAL | ENCODERS:
        return tiny_model(family)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=600, pad_token_id=1, **sizes | options)
    return AutoModel.from_config(config).eval()


@torch.no_grad()
def hooked(model, text, site, layer):
    """[rows, width], from one window at a time."""
    blocks, attention, down = PATHS.get(model.config.model_type, LLAMA)
    module = model.base_model.get_submodule(f"{blocks}.{layer - 1}.{down if site == 'mlp' else attention}")
    seen, rows = [], {}
    with module.register_forward_hook(lambda _, args, output: seen.append(args if site == "mlp" else output)):
        for token_ids, own_rows, spans in text.windows:
            model(torch.tensor([token_ids]))
            states = (seen[-1][0] if isinstance(seen[-1], tuple) else seen[-1]).flatten(0, -2)
            rows |= {row: states[span].mean(0) for row, span in zip(own_rows, spans, strict=True)}
    return torch.stack([rows[row] for row in sorted(rows)])


@pytest.fixture(scope="module")
def files(treebank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    for path in treebank:
        (folder / path.name).write_text("\n\n".join(path.read_text("utf-8").split("\n\n")[:12]), "utf-8")
    return [folder / path.name for path in treebank]


@pytest.mark.parametrize("family", [*CAUSAL, *ENCODERS, "opt", "phi3"])
def test_each_site_is_what_a_plain_hook_gives(family):
    model, tokenizer = model_of(family), tiny_tokenizer(family)
    opened = open_model((model, tokenizer))
    text = encode(sample_sentences()[:2] * 2, tokenizer, opened.spec, "mean")  # copies share their work
    heads = capture(opened.network, opened.spec, text, [1, 2]).heads
    for site in "attention", "mlp":
        found = capture(opened.network, opened.spec, text, [1, 2], site=site)
        expected = torch.stack([hooked(model, text, site, layer) for layer in (1, 2)], 1)
        assert_close((found.layers, found.heads), (expected, heads), rtol=1e-4, atol=1e-4)


class Adapted(torch.nn.Module):
    """As peft wraps a linear map."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.update = torch.nn.Sequential(torch.nn.Linear(base.in_features, 2), torch.nn.Linear(2, base.out_features))

    def forward(self, x):
        return self.base(x) + self.update(x)


def test_an_adapter_counts_with_the_map_that_it_wraps():
    model = tiny_model("llama")
    for block in model.model.layers:
        for owner, name in (block.mlp, "up_proj"), (block.mlp, "down_proj"), (block.self_attn, "o_proj"):
            setattr(owner, name, Adapted(getattr(owner, name)))
    opened = open_model((model, tiny_tokenizer()))
    text = encode(sample_sentences()[:2], opened.tokenizer, opened.spec, "last")
    for site in "attention", "mlp":
        found = capture(opened.network, opened.spec, text, [2], site=site).layers[:, 0]
        assert_close(found, hooked(model, text, site, 2), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("site", ["attention", "mlp"])
def test_an_edited_head_reaches_the_site(site):
    model = tiny_model("llama")
    opened = open_model((model, tiny_tokenizer()))
    text = encode(sample_sentences()[:2], opened.tokenizer, opened.spec, "last")
    edits = [lambda batch, head=head: replacing(opened.spec, Head(2, head), torch.zeros(6)) for head in (1, 2)]
    found = run_variants(opened, text, edits, 2, [HookPoint(2, site)], None, lambda rows: None)
    model.model.layers[1].self_attn.o_proj.weight.data[:, 6:12] = 0
    assert_close(found.layers[:, 1, 0], hooked(model, text, site, 2), rtol=1e-4, atol=1e-4)


def test_saved_probes_read_their_site_and_an_older_reader_refuses_them(files, tmp_path):
    model, tokenizer = pair = tiny_model("llama"), tiny_tokenizer()
    probe(pair, *files, "depth", site="mlp", heads=False, **QUICK).probes.save(tmp_path / "mlp")
    train, test = (encode(read_conllu(file), tokenizer, open_model(pair).spec, "last") for file in files)
    depths = torch.tensor([float(source.word.depth) for source in train.sources])
    expected = RidgeProbe(0.1).fit(hooked(model, train, "mlp", 2), depths).predict(hooked(model, test, "mlp", 2))
    probes = Probes.load(tmp_path / "mlp")
    assert probes.apply(data=files[1], layer=2, model=pair)["depth"].tolist() == pytest.approx(
        expected.tolist(), abs=1e-3
    )
    with pytest.raises(InputError, match="no probe of layer 0"):
        probes.apply(data=files[1], layer=0, model=pair)
    with pytest.raises(InputError, match="version 3"):
        read_tensors(tmp_path / "mlp", "lingprobe-probes", "2", "")
    probe(pair, *files, "depth", heads=False, **QUICK).probes.save(tmp_path / "residual")
    assert "site" not in read_tensors(tmp_path / "residual", "lingprobe-probes", "2", "")[1]["facts"]


def test_sites_share_a_cache_without_colliding(files, tmp_path, monkeypatch):
    arguments, read = [(tiny_model("llama"), tiny_tokenizer()), *files, "depth"], watch_reading(monkeypatch)
    probe(*arguments, cache=tmp_path, **QUICK)
    for site in "attention", "mlp":
        expected = probe(*arguments, site=site, memory="1KB", **QUICK).table
        read.clear()
        for _ in range(2):
            assert_same_scores(probe(*arguments, site=site, cache=tmp_path, **QUICK).table, expected)
        assert read == [[f"{site}.1", f"{site}.2"]] * 2  # the training and the test text, once


def test_every_check_runs_on_a_site_without_layer_0(treebank):
    options = QUICK | EVERYTHING | {"controls": "selectivity,random-weights,random-projection", "l2": 10}
    report = probe((tiny_model("llama"), tiny_tokenizer()), *treebank, "depth", site="mlp", **options)
    rows = report.table.dropna(subset="layer")
    layers = rows.groupby("condition")["layer"].agg(set)
    assert layers.drop(["patch:2,3", "patch-control:2,3"]).tolist() == [{1, 2}] * 9
    assert rows["gain"].isna().all()
    assert ("--site mlp" in (page := report._repr_html_()), "--layers 1,2" in page) == (True, True)


@pytest.mark.parametrize(
    ("family", "config", "options", "message"),
    [
        ("llama", {}, {"site": "heads"}, "unknown site 'heads'; choose from residual, attention, mlp"),
        ("llama", {}, {"site": "mlp", "layers": [0]}, "mlp has no layer 0"),
        ("mixtral", {"num_key_value_heads": 2}, {"site": "mlp"}, "one dense MLP"),
        ("xlm", {}, {"site": "mlp"}, "one dense MLP"),
        (
            "lfm2",
            {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2},
            {"site": "attention"},
            "attention cannot",
        ),
    ],
)
def test_a_site_that_is_not_there_is_refused(family, config, options, message, files):
    with pytest.raises(InputError, match=message):
        probe((model_of(family, **config), tiny_tokenizer()), *files, **options)


class MlpOutput:
    first_layer = 1

    def width(self, spec):
        SITES["mlp"].width(spec)  # refuses a model whose MLPs were not found
        return spec.width

    def locate(self, spec, layer):
        return spec.down_projections[layer - 1], "output"


def test_a_new_site_or_pooler_takes_one_line(files, monkeypatch):
    monkeypatch.setitem(SITES, "mlp-output", MlpOutput())
    monkeypatch.setitem(POOLERS, "last-two", WordPooler(slice(-2, None)))
    pair = tiny_model("llama"), tiny_tokenizer()
    probes = probe(pair, *files, "depth", site="mlp-output", pool="last-two", **QUICK).probes
    opened = open_model(pair)
    text = encode(read_conllu(files[1]), opened.tokenizer, opened.spec, "last-two")
    assert len(probes.apply(data=files[1], model=pair)) == len(text.sources)
    assert {len(span) for window in text.windows for span in window.spans} == {1, 2}
    found = {
        own: capture(opened.network, opened.spec, text, [2], site=own).layers
        for own in ("residual", "attention", "mlp-output")
    }
    before = capture(opened.network, opened.spec, text, [1]).layers
    assert_close(before + found["attention"] + found["mlp-output"], found["residual"], rtol=1e-4, atol=1e-4)
    monkeypatch.undo()
    with pytest.raises(InputError, match="unknown site 'mlp-output'"):
        probes.apply(data=files[1], model=pair)
