"""Each example runs, and shows what it says it does."""

import re
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, hub):
    monkeypatch.chdir(tmp_path)

    def example(name):
        path = EXAMPLES / f"{name}.py"
        for model in re.findall(r'"(distilbert/[\w-]+)"', path.read_text(encoding="utf-8")):
            hub(model)
        return runpy.run_path(str(path), run_name="__main__"), capsys.readouterr().out

    return example


def test_own_activations(run):
    accuracy = run("own_activations")[0]["accuracy"]
    assert (accuracy.shape, accuracy.max() > 0.8, accuracy.median() < 0.65) == ((6, 12), True, True)


def test_sklearn_pipeline(run):
    assert run("sklearn_pipeline")[0]["search"].best_score_ > 0.9


def test_cupy_arrays(run):
    if torch.cuda.is_available() and find_spec("cupy"):
        assert run("cupy_arrays")[1].count("best cell (3, 7)") == 2
    else:
        with pytest.raises(SystemExit, match="This example needs"):
            run("cupy_arrays")


def test_swap_fit_probe(run):
    assert re.search(r"head 2: accuracy 0\.9.*\nhead 3: .* R² 1\.00", run("swap_fit_probe")[1])


def test_swap_perturb_past(run):
    names, printed = run("swap_perturb_past")
    assert printed.startswith("In summary,")
    assert set(names["words"]) & set(names["tokens"][0].tolist())


def test_probe_then_steer(run):
    names, _ = run("probe_then_steer")
    texts = {sample.text for sample in names["samples"]}
    assert (names["direction"].classes, len(texts), Path("tone.html").exists()) == (("casual", "formal"), 3, True)
