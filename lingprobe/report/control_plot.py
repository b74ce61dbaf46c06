"""Control against fluency: how far each method moves the text, and what that costs, across strengths."""

import io
from typing import Any

import pandas

from lingprobe.report import MAKER
from lingprobe.utils.errors import InputError

# The first that a table has is drawn. Those that steering does not optimise come first.
CONTROLS = {
    "topic_similarity": "similarity to the topic",
    "attribute_accuracy": "share of samples in the class",
    "held_out_word_rate": "share with a held-out word",
    "bag_word_rate": "share with a word of the bag",
    "avoided_word_rate": "share with an avoided word",
}
_COLOURS = {"plain": "grey", "prompted": "tab:green", "logit-bias": "tab:orange", "steered": "tab:blue"}
_OTHER_COLOURS = "tab:red", "tab:purple", "tab:brown", "tab:pink", "tab:olive", "tab:cyan"


def plot_control(table: pandas.DataFrame, axes: Any = None) -> Any:
    """Draws a table from `Evaluator.evaluate`, with its intervals, on matplotlib axes. Returns their figure.

    Conditions whose names differ only in a closing number, their strength, are joined by a line.
    """
    from matplotlib.figure import Figure

    if (control := next((name for name in CONTROLS if name in table), None)) is None:
        raise InputError("a plot needs a measure of control: give a topic, a bag, words to avoid or a classifier")
    axes = Figure(figsize=(6, 4.2), layout="constrained").subplots() if axes is None else axes
    axes.set_prop_cycle(color=_OTHER_COLOURS)
    names = table.index.str.extract(r"^(?P<family>.*?)(?: (?P<strength>-?\d[\d.e+-]*))?$").set_axis(table.index)
    for family, part in table.join(names).groupby("family", sort=False):
        x, y = (
            (part[name] - part[f"{name}_low"], part[f"{name}_high"] - part[name]) for name in ("perplexity", control)
        )
        style = {"color": _COLOURS.get(str(family)), "marker": "o", "elinewidth": 0.6, "label": family}
        axes.errorbar(part["perplexity"], part[control], y, x, **style)
        for _, row in part.dropna(subset="strength").iterrows():
            axes.annotate(row["strength"], (row["perplexity"], row[control]), (5, -11), textcoords="offset points")
    axes.set(xlabel="perplexity (lower is more fluent)", ylabel=CONTROLS[control])
    axes.legend(fontsize="small")
    return axes.figure


def png_of(figure: Any) -> bytes:
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120, metadata={"Software": MAKER})
    return picture.getvalue()
