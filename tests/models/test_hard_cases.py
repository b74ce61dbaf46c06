"""Text, tokenizers, models and labels that are easy to get silently wrong."""

import re

import pandas
import pytest
import torch
from oracles import softmax_objective, softmax_optimum
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_capture import run, sentence_of
from tiny_corpora import line
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import GREEDY, PROMPT, WORDS, tiny_steerer
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lingprobe import Sample, Steerer, probe
from lingprobe.cli.main import main
from lingprobe.data import open_sentences
from lingprobe.data.conllu import read_conllu
from lingprobe.data.labelled import read_labelled
from lingprobe.data.sentence import whole_text
from lingprobe.models.spec import find_model_spec
from lingprobe.models.tokenization import encode
from lingprobe.probing.probe_files import read_probes
from lingprobe.steering.evaluation import Classifier

FORMS = [
    "Go",
    "👩\u200d💻",
    "cafe\u0301",
    "10 000",
    "_",
    "#",
    "\ufffd",
    "\u200b",
    "<|endoftext|>",
    "[SEP]",
    "<s>",
    "end",
]
BYTE_LEVEL = ["openai-community/gpt2", "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def spelled(tokenizer, sentence, family):
    """Each word that has a row, with what its tokens spell; and all of the model's input."""
    (window,) = (text := encode([sentence], tokenizer, find_model_spec(tiny_model(family).base_model), "mean")).windows
    tokens = [window.token_ids[span.start : span.stop] for span in window.spans]
    return {
        source.word.form: tokenizer.decode(own).strip() for source, own in zip(text.sources, tokens, strict=True)
    }, window.token_ids


@pytest.fixture(params=["a treebank", "double spaces"])
def odd_sentence(request, tmp_path):
    if request.param == "double spaces":
        return sentence_of("  ".join(FORMS).replace("10 000", "10"))
    (tmp_path / "odd").write_text("".join(line(i, form) for i, form in enumerate(FORMS, 1)), encoding="utf-8")
    return read_conllu(tmp_path / "odd")[0]


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_each_words_tokens_spell_exactly_that_word(hub, name, odd_sentence):
    tokenizer = AutoTokenizer.from_pretrained(hub(name))
    words, token_ids = spelled(tokenizer, odd_sentence, "gpt2")
    assert words == {word.form: word.form for word in odd_sentence.words}
    assert not set(token_ids[1:]) & set(tokenizer.all_special_ids)


def test_bert_drops_only_the_words_that_it_cannot_see(hub, odd_sentence):
    tokenizer = AutoTokenizer.from_pretrained(hub("google-bert/bert-base-cased"))
    words, token_ids = spelled(tokenizer, odd_sentence, "bert")
    expected = {word.form: word.form.replace(" ", "") for word in odd_sentence.words if word.form not in "\ufffd\u200b"}
    assert {form: text.replace(" ", "") for form, text in words.items()} == expected | {FORMS[1]: "[UNK]"}
    assert token_ids.count(tokenizer.sep_token_id) == 1


@pytest.mark.parametrize("words", [1, 2000])
def test_the_shortest_and_a_very_long_sentence(words):
    model, tokenizer = tiny_model("gpt2"), tiny_tokenizer()
    activations, _ = run(model, tokenizer, [sentence_of(text := " ".join((WORDS * 400)[:words]))])
    with torch.no_grad():  # the last word is read after as much of the sentence as fits
        states = model(torch.tensor([[0, *tokenizer.encode(text)[-127:]]]), output_hidden_states=True).hidden_states
    assert len(activations.layers) == words
    assert_close(activations.layers[-1, 1], states[1][0, -1], rtol=1e-4, atol=1e-4)


def test_each_task_takes_the_words_that_have_its_label(tiny_folder, tmp_path):
    whole = (
        line("1-2", "ab") + line(1, "a", 2, "DET") + line(2, "b", 0, "NOUN") + line("2.1", "ghost") + line(3, "c", 2)
    )
    no_tags, no_heads = line(1, "a", 2, "_") + line(2, "b", 0, "_"), line(1, "a") + line(2, "b", upos="NOUN")
    long = "".join(line(i, "a", i - 1) for i in range(1, 2001))
    (tmp_path / "odd").write_text("\n".join([whole, no_tags, no_heads, line(1, "a", 0)] * 4 + [long]))
    report = probe(tiny_folder, tmp_path / "odd", tmp_path / "odd", "pos,depth,structure,xpos", layers=[1], l2=0.1)
    sizes = report.table.groupby("task")[["train_rows", "test_rows"]].first()
    assert sizes.train_rows.to_dict() == sizes.test_rows.to_dict() == {"pos": 2024, "depth": 2024, "structure": 20}
    assert report.skipped == {"xpos": "too few labelled rows: 0 to train on and 0 to test on"}


def test_sentences_whose_text_is_withheld_are_left_out(treebank, tmp_path):
    withheld = "\n\n" + line(1, "_", 0, "SECRET") + line(2, "_", 1)
    (tmp_path / "bank").write_text(treebank[1].read_text(encoding="utf-8") + withheld * 3, encoding="utf-8")
    report = probe((tiny_model("gpt2"), tiny_tokenizer()), tmp_path / "bank", tasks="depth", layers=[0], resamples=0)
    assert report.notes[0] == "Sentences left out because every form is _: 3"
    words = sum(len(sentence.words) for sentence in read_conllu(treebank[1]))
    assert report.table.train_rows[0] + report.table.test_rows[0] == words


def test_steering_ignores_padding_options_and_training_mode():
    odd = Steerer(tiny_model("gpt2").train(), tiny_tokenizer(padding_side="left", pad_token="<|im_start|>"))
    found, usual = (own.generate(["A", PROMPT], [WORDS], length=6, **GREEDY) for own in (odd, tiny_steerer()))
    assert found == usual


@pytest.mark.parametrize(
    ("family", "options"),
    [("bert", {"padding_side": "left"}), ("gpt2", {}), ("gpt2", {"pad_token": "<|endoftext|>"})],
)
def test_a_classifier_judges_a_text_as_it_would_alone(family, options):
    config, tokenizer = (
        tiny_model(family, num_labels=9, initializer_range=1.0).config,
        tiny_tokenizer(family, **options),
    )
    model, texts = AutoModelForSequenceClassification.from_config(config).eval(), [PROMPT[:n] for n in range(2, 18)]
    alone = [int(model(**tokenizer(text, return_tensors="pt")).logits.argmax()) for text in texts]
    judge = Classifier((model.train(), tokenizer), None, None)
    assert judge.predict([Sample("", text, [], True) for text in texts]) == alone


def scikit_learns_scores(model, files, labelled, pool, l2, dtype=None):
    """On layer 1, after its training activations."""
    parts = []
    for file in files:
        rows = read_labelled(file) if labelled else []
        sentences = [whole_text(row.text) for row in rows] or open_sentences(file, None)()
        found, text = run(model, tiny_tokenizer(), sentences, pool, dtype=dtype)
        labels = [row.label for row in rows] or [own.word.upos for own in text.sources]
        parts.append((found.layers[:, 1].double(), labels))
    (train, labels), (test, truth) = parts
    strength = (2 if len(set(labels)) == 2 else 1) / (len(train) * l2)
    answers = (
        make_pipeline(StandardScaler(), LogisticRegression(C=strength, tol=1e-6, max_iter=2000))
        .fit(train, labels)
        .predict(test)
    )
    return train, {
        "accuracy": accuracy_score(truth, answers),
        "balanced_accuracy": balanced_accuracy_score(truth, answers),
    }


def scores(report, cell):
    rows = report.table.query(f"{cell} and head.isna() and condition != 'mean-difference'")
    return rows[rows.metric.str.endswith("accuracy")].set_index("metric").value.to_dict()


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_an_activation_of_70000_in_a_bf16_model(treebank):
    model = tiny_model("gpt2").bfloat16()
    model.transformer.wpe.weight.data[1, 5] = 70_000  # at each sentence's first token, as in large models
    report = probe((model, tiny_tokenizer()), *treebank, "pos", layers=[1], l2=0.01, dtype="bf16", resamples=0)
    activations, expected = scikit_learns_scores(model, treebank, False, "last", 0.01, "bf16")
    assert activations.max() == 70_144  # the nearest bf16
    assert scores(report, "layer == 1") == pytest.approx(expected, abs=0.003)


def test_one_text_in_a_hundred_is_of_the_rare_class(tmp_path):
    words, model, files = [*WORDS, *PROMPT.split()], tiny_model("gpt2"), [tmp_path / "train.tsv", tmp_path / "test.tsv"]
    for seed, file in enumerate(files):
        drawn = torch.randint(len(words), (1000, 3), generator=torch.Generator().manual_seed(seed)).tolist()
        texts = [" ".join(words[number] for number in own) for own in drawn]
        file.write_text("".join(f"rare\t{t} zzz\n" if i % 100 == 0 else f"usual\t{t}\n" for i, t in enumerate(texts)))
    report = probe((model, tiny_tokenizer()), *files, layers=[1])
    assert scores(report, "condition == 'majority'") == pytest.approx({"accuracy": 0.99, "balanced_accuracy": 0.5})
    assert scores(report, "layer == 0")["balanced_accuracy"] == 1  # the embeddings hold the planted word
    # The classes can be parted, so auto takes the weakest penalty, whose flat optimum pins down no single prediction.
    train, expected = scikit_learns_scores(model, files, True, "mean", 1e-3)
    report.probes.save(tmp_path / "probes")
    grid, is_usual = read_probes(tmp_path / "probes").grids["label"][0], torch.arange(1000) % 100 > 0
    reached = softmax_objective(train, is_usual, grid.coef[1], grid.uncentred_intercept()[1], float(grid.l2[1]))
    assert reached < softmax_optimum(train, is_usual, float(grid.l2[1])) + 1e-4
    assert scores(probe((model, tiny_tokenizer()), *files, layers=[1], l2=1e-3), "layer == 1") == pytest.approx(
        expected
    )
    assert expected["balanced_accuracy"] > 0.5


def test_labels_stay_text_in_a_terminal_and_a_spreadsheet(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FORCE_COLOR", "1")
    labels = {"=1+1": "of of", "[bold]\x1b[2J": "zzz"}
    (tmp_path / "texts.tsv").write_text("".join(f"{k}\t{n} {text}\n" for n in range(20) for k, text in labels.items()))
    data = ["--model", str(tiny_folder), "--data", "texts.tsv"]
    for command in "probe --out out", "train-head --out head", "apply out", "apply out --out labels.csv":
        assert main([*command.split(), *data]) == 0
    printed = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert (printed.count("[bold]\\x1b[2J"), "\x1b" in printed) == (21, False)
    assert pandas.read_csv("labels.csv").label[:2].tolist() == ["'=1+1", "[bold]\x1b[2J"]
