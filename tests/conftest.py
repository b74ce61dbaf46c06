import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

GUARD = 12345.0
PRETEND_CARD = os.environ.get("LINGPROBE_PRETEND_CARD")
if PRETEND_CARD:
    from pretend_cuda import pretend_cuda

    _whole_run = pretend_cuda(PRETEND_CARD)
    _pretend_gpu = _whole_run.__enter__()
GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton, as transformers does

collect_ignore = [] if GPU else ["gpu"]  # test_pretend_card.py runs those

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


# These load real models, start processes, compile for cards, or run many studies each.
SLOW = re.compile(
    r"test_(pretend_card|real_models|steering_traces|docs|examples|bench|compilation|ranks|process|numba_process)\.py"
    r"|test_(cache|slot_stack|spread_models)\.py|a_real_model"
)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, as CI does")
    parser.addoption("--exhaustive", action="store_true", help="also run the longest cases of the slow tests")


def pytest_collection_modifyitems(config, items):
    exhaustive = config.getoption("--exhaustive")
    for item in () if exhaustive else items:
        interpreted = "triton" in item.name and not GPU
        if item.get_closest_marker("exhaustive") or (
            interpreted and item.get_closest_marker("exhaustive_in_interpreter")
        ):
            item.add_marker(pytest.mark.skip(reason="needs --exhaustive"))
        elif (interpreted or SLOW.search(item.nodeid)) and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
    items.sort(key=lambda item: item.path.name != "test_pretend_card.py")  # the longest first, for parallel runs


@pytest.fixture(scope="session", params=["reference", "torch", "numba", "triton"])
def backend(request):
    if request.param in ("numba", "triton") and not find_spec(request.param):
        pytest.skip(f"{request.param} is not installed")
    return request.param


@pytest.fixture(scope="session")
def device(backend):
    return torch.device("cuda" if GPU and backend != "numba" else "cpu")


@pytest.fixture
def quick_interpreter(request, monkeypatch):
    """It takes a tenth of a second over each L-BFGS update. test_operations.py and tests/gpu run those kernels."""
    if "triton" in request.node.name and find_spec("triton") and not GPU:
        monkeypatch.setattr("lingprobe_kernels.lbfgs.triton_impl._MAX_PARAMETERS", 0)


@pytest.fixture(scope="session")
def pretend():
    """The pretend card, which counts launches and syncs."""
    if not PRETEND_CARD:
        pytest.skip("needs the pretend card")
    return _pretend_gpu


@pytest.fixture(scope="module")
def guarded_buffers():
    """New buffers start as NaN between guards, so that a missed or a stray store shows."""
    made, unguarded = [], torch.Tensor.new_empty

    def new_empty(self, *shape, **options):
        if options:  # the interpreter's own call
            return unguarded(self, *shape, **options)
        whole = self.new_full((torch.Size(shape).numel() + 128,), GUARD)
        made.append(whole)
        return whole[64:-64].fill_(torch.nan).view(shape)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        yield
    assert all((whole[:64] == GUARD).all() and (whole[-64:] == GUARD).all() for whole in made)


@pytest.fixture(scope="session")
def shared():
    folder = Path(os.environ.get("LINGPROBE_SHARED", "no such folder"))
    if not (folder / "data").is_dir():
        pytest.skip("LINGPROBE_SHARED does not name the folder of public data")
    return folder


@pytest.fixture(scope="session")
def hub():
    """Returns the name of a hub model, or skips the test where that cannot be had."""
    from transformers import AutoConfig

    def reachable(name):
        try:
            AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip(f"{name} cannot be downloaded")
        return name

    return reachable


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tiny_models import tiny_model, tiny_tokenizer

    folder = tmp_path_factory.mktemp("tiny-gpt2")
    tiny_model("gpt2").save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def toy_spacy(tmp_path_factory):
    pytest.importorskip("spacy")
    from toy_pipeline import save_toy_pipeline

    return save_toy_pipeline(tmp_path_factory.mktemp("toy-spacy"))


@pytest.fixture(scope="session")
def english_spacy():
    if not find_spec("en_core_web_sm"):
        pytest.skip("spaCy's en_core_web_sm is not installed")
    return "en_core_web_sm"


@pytest.fixture(scope="session")
def treebank(tmp_path_factory):
    """The training and the test file of a small part of the sample."""
    from lingprobe.data.conllu import SAMPLE_CORPUS

    blocks, folder = SAMPLE_CORPUS.read_text(encoding="utf-8").split("\n\n"), tmp_path_factory.mktemp("treebank")
    for name, part in {"train": blocks[:900:5], "test": blocks[1:900:15]}.items():
        (folder / f"{name}.conllu").write_text("\n\n".join(part), encoding="utf-8")
    return folder / "train.conllu", folder / "test.conllu"
