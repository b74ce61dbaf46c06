"""Imports run one way, whether at the top of a file, in a function or for type checking only."""

import ast
import pickle
from pathlib import Path

import pytest

import lingprobe
import lingprobe_kernels

ROOT = Path(__file__).parents[1]
# A package may import only those of later levels.
ORDER = (
    "__main__ > cli > api > report | drop_in > probing | steering > activations | decoding > models > data | linear"
    " > utils | defaults"
)
LEVELS = {name: number for number, level in enumerate(ORDER.split(" > ")) for name in level.split(" | ")}


def imports(folder):
    """The package that each import stands in, and the parts of the dotted name that it imports."""
    for path in folder.rglob("*.py"):
        package = Path(path.relative_to(folder).parts[0]).stem
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                start = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from ((package, start + alias.name.split(".")) for alias in node.names)


@pytest.fixture(scope="module")
def found():
    return list(imports(ROOT / "lingprobe"))


def test_imports_run_one_way(found):
    pairs = {(package, name[1]) for package, name in found if name[0] == "lingprobe" and package != "__init__"}
    assert ("probing", "models") in pairs
    crossing = [(own, other) for own, other in pairs if other not in (own, "__version__")]
    assert [(own, other) for own, other in crossing if LEVELS[own] >= LEVELS[other]] == []


def test_only_the_public_names_of_the_kernels_are_imported(found):
    names = {".".join(name[1:]) for _, name in found if name[0] == "lingprobe_kernels"}
    assert {"operations"} <= names <= set(lingprobe_kernels.__all__)


def test_the_kernels_import_nothing_of_lingprobe():
    assert "lingprobe" not in {name[0] for _, name in imports(ROOT / "kernels/lingprobe_kernels")}


@pytest.mark.parametrize("name", lingprobe.__all__)
def test_public_names_are_found_and_classes_pickle_under_them(name):
    public = getattr(lingprobe, name)
    assert public.__name__ == name
    if isinstance(public, type):
        assert pickle.dumps(public, protocol=0).startswith(f"clingprobe\n{name}\n".encode())
