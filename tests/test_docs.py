"""The manual's commands and snippets run as written, and its links lead somewhere.

The commands of a block marked `<!-- slow -->`, and those on the page about large jobs, are only parsed, unless
LINGPROBE_SLOW_DOCS is set.
"""

import os
import re
import shlex
import subprocess
import textwrap
from pathlib import Path

import pytest

from lingprobe.cli.main import command_parser, main

ROOT = Path(__file__).parents[1]
PAGES = pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
BLOCK = re.compile(r"(<!-- slow -->\n)? *```(python|sh|bash)\n(.*?)```", re.DOTALL)
INSTALLS_OR_TESTS = re.compile(r"pip |ruff |python -m (spacy|pytest)")  # .ci/run does these


@PAGES
def test_commands_and_snippets_run(page, tmp_path, monkeypatch, request, hub):
    text, run_all = page.read_text(encoding="utf-8"), bool(os.environ.get("LINGPROBE_SLOW_DOCS"))
    treebanks = request.getfixturevalue("shared").glob("data/ud/*") if run_all else []
    for path in ROOT / "examples", ROOT / "bench", *treebanks:
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    names = {}
    for slow, language, code in BLOCK.findall(text):
        if runs := run_all or not (slow or page.name == "scale.md"):
            for model in re.findall(r"(?:distilbert|openai-community)/[\w-]+", code):
                hub(model)
            if 'apply("' in code:
                request.getfixturevalue("english_spacy")
        if language == "python":
            compiled = compile(textwrap.dedent(code), page.name, "exec")
            if runs:
                exec(compiled, names)
            continue
        for line in re.split(r"\n| && ", code.replace("\\\n", "").strip()):
            program, *arguments = shlex.split(line, comments=True) or [""]
            if program == "lingprobe":
                assert main(arguments) == 0 if runs else command_parser().parse_args(arguments), line
            elif runs and program != "mypy" and not INSTALLS_OR_TESTS.match(line):
                subprocess.run(line, shell=True, check=True)


@PAGES
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


def test_every_option_is_in_the_manual():
    manual = set(
        re.findall(r"--?[\w-]+", " ".join(page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")))
    )
    (commands,) = command_parser()._subparsers._group_actions
    options = [action.option_strings for command in commands.choices.values() for action in command._actions]
    assert [flags for flags in options if flags and "--help" not in flags and not manual & set(flags)] == []
