"""A judge is independent of the writer, and reads what was written."""

from dataclasses import replace

import pytest
import torch
from tiny_models import piece_tokenizer, tiny_model, tiny_tokenizer
from tiny_steering import PROMPT, tiny_steerer
from transformers import AutoModelForSequenceClassification

from lingprobe import Evaluator, Sample, defaults
from lingprobe.cli.main import main
from lingprobe.steering.text_models import Classifier


@pytest.fixture
def judges(tiny_folder, tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path / "other")
    piece_tokenizer(["a", "b"], byte_fallback=True).save_pretrained(tmp_path / "other")
    monkeypatch.setattr(defaults, "JUDGES", (str(tiny_folder), str(tmp_path / "other")))
    return defaults.JUDGES


def test_the_default_judge_goes_by_the_tokens_and_not_by_the_name(judges):
    first, second = judges
    own = tiny_steerer(backend="torch").generate(PROMPT, length=6, num_samples=2, stop_at_eos=False)
    foreign = [replace(sample, token_ids=[-1, 10**12, *sample.token_ids[1:]], model=first) for sample in own]
    evaluator, untokenized = Evaluator(device="cpu"), [Sample("a", " b", [], False, model=first)]
    chosen = [evaluator.evaluate(samples).attrs["judge"] for samples in (own, foreign, untokenized)]
    assert chosen == [second, first, second]


def test_a_renamed_copy_does_not_judge_itself(judges, tmp_path, capsys):
    (tmp_path / "copy").symlink_to(judges[0])
    options = "-B space --length 3 --num_samples 1 --stepsize 0.1 --ignore_eos --backend torch --device cpu"
    assert main(["evaluate", "-M", str(tmp_path / "copy"), *options.split()]) == 0
    assert f"The perplexity is under {judges[1]}." in capsys.readouterr().out


def test_a_long_prompt_does_not_crowd_out_the_text():
    config, tokenizer = tiny_model("bert", num_labels=9, initializer_range=1.0).config, tiny_tokenizer("bert")
    model = AutoModelForSequenceClassification.from_config(config).eval()
    samples = [Sample("the " * 200, f"{word} " * 40, [], True) for word in ("of", "and", "to", "in", "is")]
    cls, sep = tokenizer.cls_token_id, tokenizer.sep_token_id
    ends = [[cls, *tokenizer.encode(own.prompt + own.text)[-125:-1], sep] for own in samples]
    expected = model(torch.tensor(ends)).logits.argmax(1).tolist()
    assert len(set(expected)) > 1
    assert Classifier((model, tokenizer), None, None).predict(samples) == expected
    assert tokenizer.truncation_side == "right"
