"""Probes, heads and judges go between a card and the host, whichever is torch's default device."""

import pandas
import pytest
import torch
from tiny_models import sample_sentences, tiny_model, tiny_tokenizer
from tiny_steering import PROMPT, WORDS
from transformers import AutoModelForSequenceClassification

from lingprobe import AttributeHead, Evaluator, Probes, Sample, Steerer, best_heads, probe, train_head
from lingprobe.data.conllu import SAMPLE_CORPUS


@pytest.fixture(scope="module")
def pair():
    return tiny_model("gpt2"), tiny_tokenizer()


@pytest.fixture(params=["cpu", "cuda"])
def default_device(request, pair):
    torch.set_default_device(request.param)
    yield
    torch.set_default_device(None)


@pytest.fixture(scope="module")
def made(pair, tmp_path_factory):
    """On the host: a report, a head, and what the probes say of their text."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "words.conllu").write_text("\n\n".join(SAMPLE_CORPUS.read_text("utf-8").split("\n\n")[:16]), "utf-8")
    (folder / "texts.tsv").write_text(
        "".join(f"{n % 2}\t{s.text[:30]}\n" for n, s in enumerate(sample_sentences()[:20]))
    )
    options = {"struct": True, "layers": [1], "l2": 0.1, "resamples": 0, "backend": "torch", "out": folder}
    report = probe(pair, folder / "words.conllu", tasks="pos,depth", **options)
    head = train_head(pair, folder / "texts.tsv", l2=0.1, backend="torch", out=folder / "head")
    return folder, head, report.probes.apply(data=folder / "words.conllu", model=pair, layer=1, head=2)


def test_saved_probes_say_the_same_on_a_card(pair, made, default_device):
    folder, _, expected = made
    found = Probes.load(folder).apply(data=folder / "words.conllu", model=pair, layer=1, head=2, device="cuda")
    pandas.testing.assert_frame_equal(found, expected, atol=1e-3)


def test_heads_know_their_model_on_a_card(pair, made, default_device):
    folder = made[0]
    options = {"steer_heads": best_heads(folder, 1, "pos"), "length": 1, "stepsize": 0.1, "num_iterations": 1}
    assert (
        Steerer(*pair, device="cuda", backend="torch").generate(PROMPT, None, folder / "head", 1, **options)[0].steered
    )


def test_a_head_trained_on_a_card_is_the_hosts(pair, made, default_device):
    folder, expected, _ = made
    train_head(pair, folder / "texts.tsv", l2=0.1, device="cuda", backend="torch", out=folder / "again")
    found = AttributeHead.load(folder / "again")
    assert found.signature.matches(expected.signature, exactly=True)
    torch.testing.assert_close(found.weight, expected.weight, rtol=0, atol=0.02)


@pytest.fixture(scope="module")
def judged(pair):
    classifier = AutoModelForSequenceClassification.from_config(pair[0].config), pair[1]
    samples = [Sample(PROMPT, text, [1, 2], steered) for text in (" and so on", " it was") for steered in (False, True)]

    def evaluate(device):
        return Evaluator(pair, classifier, device=device).evaluate(samples, [WORDS], label=1)

    return evaluate, evaluate("cpu")


def test_judges_agree_with_the_host(judged, default_device):
    evaluate, expected = judged
    pandas.testing.assert_frame_equal(evaluate("cuda"), expected, rtol=1e-4)


def test_a_report_names_the_card_and_repeats_without_one(pair, made, tmp_path):
    options = {"layers": [0], "heads": False, "l2": 0.1, "resamples": 0, "device": "cuda", "out": tmp_path}
    report = probe(pair, made[0] / "words.conllu", tasks="depth", **options)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert (report.backend, "--backend auto" in page, "--device" in page) == ("triton", True, False)
    assert torch.cuda.get_device_name() in page
