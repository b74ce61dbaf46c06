"""Heads, probes, best heads and the page's command go with the model that they were made on, and with no other."""

import html
import re
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from tiny_steering import PROMPT, WORDS

from lingprobe import AttributeHead, InputError, Probes, Steerer, best_heads, probe, train_head
from lingprobe.cli.main import main
from lingprobe.decoding.model import open_causal_model
from lingprobe.models import identity
from lingprobe.models.identity import Signature, decoder_signature, model_signatures
from lingprobe.models.loading import open_model

RELEASED = Path(__file__).parents[1] / "released"
QUICK = {"tasks": "depth", "l2": 0.1, "resamples": 0}


def changed(change, family="gpt2"):
    model = tiny_model(family)
    with torch.no_grad():
        change(model)
    return model, tiny_tokenizer()


def tuned_slightly(model):
    for weight in model.parameters():
        weight.mul_(1 + 0.01 * torch.randn_like(weight))


ALIKE = {
    "rounded": lambda model: model.bfloat16().float(),
    "resized": lambda model: model.resize_token_embeddings(5000, mean_resizing=False),
    "tuned slightly": tuned_slightly,
}
UNLIKE = {
    "another block": lambda model: model.transformer.h[1].load_state_dict(model.transformer.h[0].state_dict()),
    "hooked": lambda model: model.transformer.h[0].mlp.register_forward_hook(lambda _, inputs, output: -output),
    "shifted": lambda model: model.transformer.h[1].mlp.c_proj.bias.add_(torch.arange(24) / 8),
}


@pytest.fixture(scope="module")
def made(treebank, tmp_path_factory):
    """A head and a report, as files."""
    folder, pair = tmp_path_factory.mktemp("made"), (tiny_model("gpt2"), tiny_tokenizer())
    lines = (f"{number % 2}\t{sentence.text[:40].strip()}\n" for number, sentence in enumerate(sample_sentences()[:30]))
    (folder / "texts.tsv").write_text("".join(lines))
    train_head(pair, folder / "texts.tsv", l2=0.1, out=folder / "head")
    probe(pair, treebank[1], out=folder, **QUICK)
    return folder


def uses(folder, data, pair, **machine):
    steerer = Steerer(*pair, backend="torch", **machine)
    yield lambda: steerer.check(PROMPT, None, folder / "head", "1")
    yield lambda: steerer.check(PROMPT, [WORDS], steer_heads=best_heads(folder, 2), stepsize=0.1)
    yield lambda: Probes.load(folder).apply(data=data, model=pair, **machine)


@pytest.mark.parametrize(("change", "dtype"), [*((name, None) for name in ALIKE), ("rounded", "bf16")])
def test_the_same_model_is_recognised(made, treebank, change, dtype):
    *_, predictions = (use() for use in uses(made, treebank[1], changed(ALIKE[change]), dtype=dtype))
    assert len(predictions)


@pytest.mark.parametrize("dtype", [None, "bf16"])
@pytest.mark.parametrize("change", UNLIKE)
def test_other_blocks_on_the_same_embeddings_are_refused(made, treebank, change, dtype):
    for use in uses(made, treebank[1], changed(UNLIKE[change]), dtype=dtype):
        with pytest.raises(InputError, match=r"another model|not the model"):
            use()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_probing_and_steering_see_one_signature(family):
    pair = tiny_model(family), tiny_tokenizer()
    steered = decoder_signature(open_causal_model(pair, None, None, "torch").decoder)
    assert model_signatures(open_model(pair)).final.matches(steered, exactly=True)


@given(st.integers(0, 2**32 - 1), st.integers(8, 300), st.integers(-30, 30), st.sampled_from([0, 30]))
def test_signatures_follow_distances_at_any_scale(seed, width, exponent, common):
    random = torch.Generator().manual_seed(seed)
    states, noise = torch.randn(2, 16, width, generator=random)
    mean = common * torch.randn(width, generator=random)
    own, near, far = (
        Signature.of((states + share * noise + mean) * 10.0**exponent, 100, torch.float32) for share in (0, 0.03, 0.3)
    )
    assert Signature.parse(str(own)) == own
    assert (own.matches(near), own.matches(near, exactly=True), own.matches(far)) == (True, False, False)


def page_command(report):
    markup = re.search(r'<div class="command">(.*?)</div>', report._repr_html_())[1]
    return shlex.split(html.unescape(re.sub("<[^>]*>", "", markup)))[1:]


def test_a_run_is_never_repeated_on_other_weights(treebank, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer()
    for part in model, tokenizer:
        part.save_pretrained("base")
    from_folder, model = probe("base", treebank[1], **QUICK), type(model).from_pretrained("base")
    with torch.no_grad():
        tuned_slightly(model)
    in_memory = probe((model, tokenizer), treebank[1], **QUICK)
    assert "base" not in page_command(in_memory)
    for repeat in (lambda: probe(**in_memory.settings)), (lambda: in_memory.probes.apply(data=treebank[1])):
        with pytest.raises(InputError, match="is not the model"):
            repeat()
    model.save_pretrained("base")
    assert main(page_command(from_folder)) == 2
    assert "not the model with this signature" in capsys.readouterr().err
    assert probe(**in_memory.settings).table.equals(in_memory.table)
    with pytest.raises(InputError, match="not a model's signature"):
        probe("no such model", signature=in_memory.settings["signature"][:-1])


def test_released_files_know_their_model_under_any_name(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (kind.from_pretrained(RELEASED / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    model.name_or_path = "renamed"
    Probes.load(RELEASED / "report").save(tmp_path / "probes")
    AttributeHead.load(RELEASED / "head.safetensors").save(tmp_path / "head")
    options = {"steer_heads": best_heads(RELEASED / "report", 1, "pos"), "stepsize": 0.1, "length": 2}
    assert len(Probes.load(tmp_path / "probes").apply(data=RELEASED / "sentence.conllu", model=(model, tokenizer)))
    assert Steerer(model, tokenizer, backend="torch").generate("a", None, tmp_path / "head", **options)[0].steered
    model.resize_token_embeddings(model.config.vocab_size + 100, mean_resizing=False)
    Steerer(model, tokenizer, backend="torch").check("a", None, tmp_path / "head", **options)
    model = AutoModelForCausalLM.from_config(model.config)
    model.name_or_path = "model"
    for used in {"discrim": tmp_path / "head"}, {"bag_of_words": "space", **options}:
        with pytest.raises(InputError, match="another model"):
            Steerer(model, tokenizer, backend="torch").check("a", **used)


def test_a_run_reads_its_weights_once(treebank, tmp_path, monkeypatch):
    model = open_model((tiny_model("llama"), tiny_tokenizer()), with_loss=True)
    assert identity.run_digests(model) == list(map(identity.model_digest, (model.network, model.loss.network)))
    read, weights = [], identity._weights
    monkeypatch.setattr(identity, "_weights", lambda module: read.append(module) or weights(module))
    probe(
        (tiny_model("llama"), tiny_tokenizer()),
        treebank[1],
        ablate=(1, 1),
        controls="random-weights",
        cache=tmp_path,
        **QUICK,
    )
    assert len(read) == len(set(read)) > 0
