"""The plot of control against fluency: `python -m bench.quality_plot ROWS.csv PLOT.png`."""

import sys

import pandas
from matplotlib.figure import Figure

from bench.steering_quality import MODELS
from lingprobe.report.control_plot import plot_control


def main(rows_file: str, plot_file: str) -> None:
    rows = pandas.read_csv(rows_file).query("part in ('dial', 'rivals') and condition != 'steered'")
    models = rows.groupby("model")
    figure = Figure(figsize=(7.5 * len(models), 4.8), layout="constrained")
    for axes, (model, own) in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        plot_control(own.drop_duplicates("condition").set_index("condition"), axes)
        axes.set_title(MODELS[str(model)].partition("/")[2])
    figure.savefig(plot_file, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
