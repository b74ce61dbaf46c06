"""The plot of control against fluency: `python -m bench.quality_plot ROWS.csv PLOT.png`."""

import sys

import pandas
from matplotlib.figure import Figure

from bench.steering_quality import MODELS
from lingprobe.report.control_plot import plot_control


def main(rows_file: str, plot_file: str) -> None:
    rows = pandas.read_csv(rows_file).query("part in ('dial', 'rivals') and condition != 'steered'")
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, (model, name) in zip(figure.subplots(1, len(MODELS), sharey=True), MODELS.items(), strict=True):
        plot_control(rows[rows["model"] == model].drop_duplicates("condition").set_index("condition"), axes)
        axes.set_title(name.partition("/")[2])
    figure.savefig(plot_file, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
