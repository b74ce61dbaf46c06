"""Results as tables, pictures and pages.

Pages are self-contained: no script, and nothing to fetch. Python places things, and templates that escape everything
put into them mark them up.
"""

from functools import cache
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from lingprobe.utils.terminal import printable

MAKER = "lingprobe report"


def fragment(template: str, **facts: Any) -> str:
    """With its styles, which reach nothing outside it, so that it can stand in a notebook."""
    return _environment().get_template(template).render(facts)


def whole_page(title: str, body: str) -> str:
    return fragment("page.html", title=title, body=Markup(body), maker=MAKER)


@cache
def _environment() -> Environment:
    return Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _shown(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.1f}"  # a coordinate
    return printable(value, keep="\n\t") if isinstance(value, str) and not isinstance(value, Markup) else value


def spelled(value: object) -> str:
    """As on the command line."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)


def machine_line(backend: str, device: object, dtype: object) -> str:
    return f"Ran on {device} in {spelled(dtype)}, with the {backend} back end"
