"""The table and plot of steering quality: `python -m bench.quality_plot ROWS.csv PLOT.png`."""

import sys

import numpy
import pandas
from matplotlib.figure import Figure

from bench.steering_quality import HARD_TOPIC, POLES, TOPICS

COLOURS = {"plain": "grey", "published": "tab:red", "logit bonus": "tab:orange", "strength": "tab:blue"}


def main(rows_file: str, plot_file: str) -> None:
    rows = pandas.read_csv(rows_file)
    kinds = dict.fromkeys(TOPICS, "topics") | dict.fromkeys(POLES, "sentiment") | {HARD_TOPIC: HARD_TOPIC}
    rows["task"] = rows["attribute"].map(kinds).fillna("other topics")
    rows["control"] = rows["bag_word_rate"].fillna(rows["attribute_accuracy"])
    rows["log_perplexity"] = numpy.log(rows["perplexity"])
    groups = rows.groupby(["task", "model", "method"], sort=False)
    means = groups[["control", "held_out_word_rate", "log_perplexity", "dist_2"]].mean()
    means = means.assign(samples=groups["samples"].sum(), perplexity=numpy.exp(means.pop("log_perplexity")))
    print(means.round(3).to_string())
    panels = [
        (key, part.droplevel([0, 1])) for key, part in means.groupby(level=[0, 1]) if key[0] in ("topics", "sentiment")
    ]
    figure = Figure(figsize=(4 * len(panels), 3.6), layout="constrained")
    for axes, ((task, model), part) in zip(figure.subplots(1, len(panels), sharey=True), panels[::-1], strict=True):
        cost = part["perplexity"] / part["perplexity"]["plain"]
        for family, colour in COLOURS.items():
            names = sorted(name for name in part.index if name.startswith(family) and "," not in name)
            axes.plot(cost[names], part["control"][names], "o-", color=colour, label=family if names else None)
            for name in names:
                point, setting = (cost[name], part["control"][name]), name.removeprefix(family)
                axes.annotate(setting, point, xytext=(2, -12), textcoords="offset points", color=colour)
        axes.set(title=f"{task}, {model.partition('/')[2]}", xlabel="perplexity over plain", ylim=(0, 1.05))
    figure.axes[0].set_ylabel("share of samples with the attribute")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(plot_file, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
