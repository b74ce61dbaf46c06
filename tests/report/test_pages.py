"""report.html and the page of samples, read back as a browser would."""

import json
import re
import shlex
from dataclasses import fields
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_models import tiny_model, tiny_tokenizer
from tiny_steering import HEAD, WORDS

from lingprobe import AttributeHead, Sample, SamplePage, probe
from lingprobe.cli.main import main
from lingprobe.data.conllu import read_conllu
from lingprobe.probing.structure import ExampleTree
from lingprobe.report.figures import tree_drawing
from lingprobe.steering.samples import load_samples
from lingprobe.steering.settings import Settings

MARKUP = "<script>alert(1)</script>\"'><img src=x>{{7*7}}"


class Page(HTMLParser):
    """Refuses anything that runs or fetches, and any tag left open."""

    def __init__(self, source):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(source)
        assert not self._open
        assert not {element.tag for element in self.elements} & {"script", "img", "link", "iframe", "object"}
        assert not re.search(r"url\(|@import|href=\"[^#]|\x1b", source)

    def handle_starttag(self, tag, attributes):
        self.elements.append(SimpleNamespace(tag=tag, text="", facts=dict(attributes), parents=list(self._open)))
        if tag not in ("meta", "br"):
            self._open.append(self.elements[-1])

    def handle_endtag(self, tag):
        assert self._open.pop().tag == tag

    def handle_data(self, data):
        for element in self._open:
            element.text += data

    def find(self, name, task=None):
        """By tag or class."""
        found = [own for own in self.elements if name in (own.tag, *own.facts.get("class", "").split())]
        return [own for own in found if not task or any(p.facts.get("id") == f"task-{task}" for p in own.parents)]

    def tips(self, task):
        return [own.facts["data-tip"] for own in self.find("div", task) if "data-tip" in own.facts]


@pytest.fixture(scope="module")
def study(tiny_folder, treebank, tmp_path_factory):
    out = tmp_path_factory.mktemp("page")
    checks = {"controls": ["selectivity"], "ablate": ["all", (1, 2)], "patch": (1, 1), "resamples": 100}
    report = probe(tiny_folder, *treebank, ["pos", "depth"], layers=range(3), struct=True, l2=0.1, out=out, **checks)
    return report, Page((out / "report.html").read_text(encoding="utf-8"))


def test_every_tile_holds_its_heads_score_and_change(study):
    report, page = study
    shown = [re.match(r"head (\d),(\d): (\S+) \[", tip).groups() for tip in page.tips("pos")]
    expected = [*report.grid("pos").stack().items(), *report.causal_grid("pos").stack().items()]
    assert [(int(layer), int(head)) for layer, head, _ in shown] == [cell for cell, _ in expected]
    assert [float(value) / 100 for *_, value in shown] == pytest.approx([value for _, value in expected], abs=5.1e-4)
    assert len(page.tips("lm-loss")) == 6


def test_the_curves_stand_where_the_axis_says(study):
    report, page = study
    (low, low_y), *_, (high, high_y) = (
        (float(text.text), float(text.facts["y"]))
        for text in page.find("text", "depth")
        if text.facts.get("text-anchor") == "end" and "class" not in text.facts
    )

    def heights(shape):
        places = (float(point.split(",")[1]) for point in shape.facts["points"].split())
        return pytest.approx([low + (high - low) * (y - low_y) / (high_y - low_y) for y in places], abs=1e-3)

    rows = report.table.query("task == 'depth' and metric == 'r2' and head.isna()").set_index("condition")
    lines, probed = page.find("polyline", "depth"), rows.loc["probe"]
    assert probed.value.tolist() == heights(lines[-1])
    assert [*probed.ci_low, *probed.ci_high[::-1]] == heights(page.find("polygon", "depth")[-1])
    assert [rows.value["lookup"]] * 2 == heights(lines[1])
    labels = {text.text for text in page.find("text", "depth")}
    assert {"majority", "lookup", "position", "control task", "ablated", "probe"} <= labels


def test_the_summary_names_the_best_on_held_out_rows(study):
    report, page = study
    layers = report.table.query("task == 'pos' and condition == 'probe' and head.isna()").dropna(subset="validation")
    best, head = layers.loc[layers.validation.idxmax()], report.best_heads("pos").iloc[0]
    cells = [cell.text.split() for cell in page.find("td")[:6]]
    assert (cells[3][0], cells[3][-1]) == (f"{100 * best.value:.1f}", str(best.layer))
    assert cells[4][-1] == f"{head.layer},{head['head']}"


def test_the_pages_command_repeats_the_run(study, tmp_path):
    report, page = study
    program, *arguments = shlex.split(page.find("command")[0].text)
    assert (program, main([*arguments, "--out", str(tmp_path)])) == ("lingprobe", 0)
    assert (tmp_path / "results.csv").read_text() == report.table.to_csv(index=False, lineterminator="\n")
    assert torch.__version__.partition("+")[0] in page.find("dl")[0].text


def test_the_trees_are_test_sentences_at_the_best_layer(study, treebank):
    report, page = study
    rows = report.table.query("task == 'structure' and condition == 'probe' and head.isna()").dropna(
        subset="validation"
    )
    assert any(
        h3.text.startswith(f"Trees from layer {rows.layer[rows.validation.idxmax()]} ") for h3 in page.find("h3")
    )
    drawn = [[word.text for word in page.find("text") if word.parents[-1] is tree] for tree in page.find("tree")]
    sentences = [[word.form for word in sentence.words] for sentence in read_conllu(treebank[1])]
    assert len(drawn) >= 4
    assert all(words in sentences for words in drawn)


def test_arcs_say_which_edges_were_found():
    drawing = tree_drawing(ExampleTree(["a", "b", "c"], [(0, 1), (0, 2)], [(0, 1), (1, 2)]))
    arcs = {arc.kind: arc for arc in drawing.arcs}
    assert (drawing.found, drawing.edges) == (1, 2)
    assert arcs["missed"].top < arcs["gold"].top < drawing.middle < arcs["right"].top == arcs["wrong"].top
    assert arcs["gold"].end == arcs["right"].end < arcs["wrong"].start < arcs["missed"].end


def test_a_notebook_gets_styles_that_reach_nothing_else(study):
    for shown in study[0], SamplePage([Sample("a", "b", [1], True)]):
        page = Page(shown._repr_html_())
        selectors = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/|\(.*?\)", "", page.find("style")[0].text))
        assert (page.elements[0].tag, page.find("body")) == ("div", [])
        assert all(part.strip().startswith(".lingprobe") for selector in selectors for part in selector.split(","))


@pytest.mark.parametrize("options", [{"layers": [0]}, {"heads": False, "resamples": 0}, {"resamples": 0}])
def test_small_studies_and_users_markup(treebank, tmp_path, options):
    model, data = tiny_model("gpt2"), tmp_path / "<b>.conllu"
    model.name_or_path = MARKUP + "\x1b"
    data.write_text(treebank[1].read_text(encoding="utf-8").replace("\tthe\t", f"\t{MARKUP}\t"), encoding="utf-8")
    probe((model, tiny_tokenizer()), data, tasks="depth", struct=True, epochs=2, out=tmp_path, **options)
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.find("h1")[0].text == page.find("title")[0].text == f"Probes of {MARKUP}\\x1b"
    assert "on <b>.conllu" in page.find("p")[0].text
    assert any("did not converge" in note.text for note in page.find("note"))


def test_words_are_marked_across_tokens_and_pushes_shown():
    pieces = ["lock", " tide", " po", "ol", "", "海", " war"]
    steered = Sample("A war", "".join(pieces), list(range(7)), True, pieces=pieces, push=[0, 1, -9, 2, 0.25, 0.5, 3])
    page = Page(SamplePage([steered, Sample("A war", ", a war", [1], False)], [["war"]], [["tide pool"]])._repr_html_())
    assert [text.text for text in page.find("text")] == ["A war, a war", "A warlock tide pool海 war"]
    assert [mark.text for mark in page.find("bag")[1:]] == ["war", "war"]
    assert [mark.text for mark in page.find("avoided")[1:]] == ["tide", "po", "ol"]
    tips = {
        span.text: float(span.facts["data-tip"].split()[0]) for span in page.find("span") if "data-tip" in span.facts
    }
    assert tips == {"lock": 0, "tide": 1, "po": -9, "ol": 2, "海": 0.75, "war": 3}


def test_the_steer_command_writes_its_page(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bag.txt").write_text("\n".join([*WORDS, "<script>"]))
    line = ["steer", "-M", str(tiny_folder), "-B", "bag.txt", "--length", "5", "--cond_text", MARKUP, "--out", "out"]
    assert [main([*line, "--html", name]) for name in ("bag.txt", "./out", "bag.txt/page", "page.html")] == [2, 2, 2, 0]
    page, (_, steered) = Page(Path("page.html").read_text(encoding="utf-8")), load_samples("out")
    assert [heading.text for heading in page.find("h3")] == ["Plain", "Steered"]
    assert page.find("h2")[0].text == page.find("opening")[0].text == MARKUP
    pushes = [float(span.facts["data-tip"].split()[0]) for span in page.find("span") if "data-tip" in span.facts]
    assert sum(pushes) == pytest.approx(sum(steered.push), abs=0.03)


def test_the_page_and_the_file_of_samples_list_what_was_used(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    AttributeHead(HEAD.weight, HEAD.bias, HEAD.classes, default_class=1).save("head")
    line = "-D head --steer-heads 1,2 2,1 --length 2 --device cpu --html page.html --out out"
    assert main(["steer", "-M", str(tiny_folder), *line.split()]) == 0
    stored = json.loads(Path("out").read_text().splitlines()[-1])["settings"]
    listed = Page(Path("page.html").read_text(encoding="utf-8")).find("keys")[-1].text
    assert listed == "".join(f"{name} {value}" for name, value in stored.items())
    used = {"kl_scale": 0, "strength": 1, "class_label": "b", "steer_heads": "1,2 2,1", "model": str(tiny_folder)}
    assert stored.items() >= (used | {"device": "cpu", "dtype": "float32", "backend": "numba"}).items()
    assert {option.name for option in fields(Settings)} - set(stored) == {"stepsize"}
    assert "with the numba back end" in capsys.readouterr().out


def test_the_report_names_the_back_end_that_ran_and_spells_out_its_defaults(tiny_folder, treebank, capsys):
    report = probe(tiny_folder, treebank[1], heads=False, l2=0.1, resamples=0, device="cpu")
    report.show()
    page = Page(report._repr_html_())
    assert (report.backend, page.find("dd")[0].text) == ("numba", "numba")
    assert "Ran on cpu in float32, with the numba back end" in capsys.readouterr().out
    options = {span.text for span in page.find("span")}
    assert options >= {"--backend auto", "--tasks pos,pos-ambiguous,depth,identity", "--layers 0,1,2", "--pool last"}
