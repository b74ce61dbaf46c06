import pandas
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import tiny_model, tiny_tokenizer

from lingprobe import InputError, Probes, probe
from lingprobe.cli.main import main
from lingprobe.data.conllu import read_conllu


@pytest.fixture(scope="module")
def saved(tiny_folder, treebank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, probe(tiny_folder, *treebank, "pos,depth", struct=True, out=folder).table.fillna({"head": 0})


@pytest.mark.parametrize(("layer", "head"), [(2, None), (1, 3)])
def test_loaded_probes_give_the_reported_scores(saved, treebank, layer, head):
    sentences = read_conllu(treebank[1])
    words = pandas.DataFrame([(w.form, w.upos, w.depth) for sentence in sentences for w in sentence.words])
    found = Probes.load(saved[0]).apply(data=treebank[1], layer=layer, head=head)
    reported = saved[1].query(f"layer == {layer} and head == {head or 0}").set_index("metric").value
    assert found.text.tolist() == words[0].tolist()
    assert (found.pos == words[1]).mean() == pytest.approx(reported["accuracy"])
    assert 1 - (found.depth - words[2]).pow(2).mean() / words[2].var(ddof=0) == pytest.approx(reported["r2"], abs=1e-5)
    for _, own in found.groupby("sentence"):
        heads = dict(zip(own.position, own.structure, strict=True)) | {0: 0}
        for _ in heads:
            heads = {word: heads[parent] for word, parent in heads.items()}
        assert (own.structure.eq(0).sum(), set(heads.values())) == (1, {0})  # a tree


def test_the_command(saved, toy_spacy, tmp_path, capsys):
    arguments = ["apply", str(saved[0]), "--spacy-model", str(toy_spacy), "--text", "=SUM [b] \x1b rain. It fell."]
    assert main(arguments) == 0
    printed = capsys.readouterr().out
    best = (
        saved[1].query("task == 'pos' and head == 0").dropna(subset="validation").set_index("layer").validation.idxmax()
    )
    assert (f"layer {best}" in printed, "\\x1b" in printed, "\x1b" in printed) == (True, True, False)
    assert main([*arguments, "--out", str(tmp_path / "words.csv")]) == 0
    table = pandas.read_csv(tmp_path / "words.csv")
    assert list(table) == ["sentence", "position", "text", "pos", "depth", "structure", "pos_score"]
    assert (table.text[0][:2], table.sentence.iloc[-1]) == ("'=", 2)


def test_another_model_is_refused_but_another_dtype_is_not(saved, treebank):
    probes = Probes.load(saved[0] / "probes.safetensors")
    assert len(probes.apply(data=treebank[1], dtype="bf16"))
    for other in (tiny_model("gpt2", initializer_range=0.3), tiny_model("gpt2", n_layer=1), tiny_model("llama")):
        with pytest.raises(InputError, match="not the model that these probes were fitted on"):
            probes.apply(data=treebank[1], model=(other, tiny_tokenizer()))
    with pytest.raises(InputError, match="no probe of head 1,4; there are layers 0, 1, 2, and their heads 1 to 3"):
        probes.apply(data=treebank[1], layer=1, head=4)


def test_files_that_cannot_be_loaded(saved, tmp_path):
    good, bad = saved[0] / "probes.safetensors", tmp_path / "bad.safetensors"
    with safe_open(good, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(good)
    cases = {
        "no such file": lambda: None,
        "as a safetensors file": lambda: bad.write_bytes(good.read_bytes()[:-9]),
        "does not hold probes": lambda: save_file(tensors, bad),
        "format version 5": lambda: save_file(tensors, bad, metadata | {"format_version": "5"}),
        "damaged": lambda: save_file(dict(list(tensors.items())[1:]), bad, metadata),
    }
    for message, write in cases.items():
        write()
        with pytest.raises(InputError, match=message):
            Probes.load(bad)
