"""Tables and plots from the rows. In a page, a table stands between `<!-- rows: SUITE -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from pathlib import Path

import pandas
from matplotlib.figure import Figure
from pandas import DataFrame

from bench.rows import OURS, RESULTS, read_rows
from bench.timing import ROOT
from lingprobe.utils.files import drafted

PAGES = sorted(ROOT.glob("docs/*.md"))
_PLOT = ROOT / "docs/speed.png"
_TABLE = re.compile(r"(<!-- rows: (\w+)(?: ([^\n]+))? -->\n).*?(<!-- end -->)", re.DOTALL)
_SIDE_BY_SIDE = ("kernels", "shapes", "few_rows", "gpt2", "families")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _ratio(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 2.5 else 2}f}×"


_COLUMNS: dict[str, tuple[str, Callable[..., str]]] = {
    "seconds": ("Seconds", _figure),
    "ratio": ("Speed-up", _ratio),
    "timed_on": ("Timed on", str),
    "megabytes": ("Peak MB", "{:,.0f}".format),
    "score": ("Score", "{:.4f}".format),
    "error": ("Error", "{:.0e}".format),
    "arithmetic": ("Arithmetic", "{:.0%}".format),
    "bandwidth": ("Bandwidth", "{:.0%}".format),
    "note": ("Note", str),
}


def write_pages() -> None:
    rows = read_rows(RESULTS)
    for page in PAGES:
        if (text := filled(page, rows)) != page.read_text(encoding="utf-8"):
            with drafted(page) as draft:
                draft.write_text(text, encoding="utf-8")
    _plot(_marked(rows)[rows["suite"].isin(["shapes", "gpt2"])]).savefig(_PLOT, dpi=80)


def filled(page: Path, rows: DataFrame) -> str:
    """A marker may go on to name its cases, by a regular expression."""

    marks, unmarked, rows = _marks(rows), rows["case"], _marked(rows)

    def table(match: re.Match[str]) -> str:
        own = rows[(rows["suite"] == match[2]) & unmarked.str.contains(match[3] or "")]
        if own.empty:  # not measured yet
            return match[0]
        layout = side_by_side if match[2] in _SIDE_BY_SIDE else row_by_row
        text = layout(own)
        for machine, mark in marks.items() if match[2] == "machine" else ():
            text += f"\n{f'Cases marked {mark} were' if mark else 'Unless marked, cases were'} measured on {machine}.\n"
        return f"{match[1]}{text}{match[4]}"

    return _TABLE.sub(table, page.read_text(encoding="utf-8"))


def row_by_row(rows: DataFrame) -> str:
    """A speed-up is over the last method of its case that has a time, which is its strongest peer.

    `strength` takes other steps than the peers do, and so gets none.
    """
    peers = rows[~rows["method"].str.startswith(OURS)].groupby("case")["seconds"].last()
    compared = rows["method"].str.startswith(OURS) & ~rows["method"].str.contains("strength")
    rows = rows.assign(ratio=(rows["case"].map(peers) / rows["seconds"]).where(compared))
    names = {"Case": rows["case"].mask(rows["case"] == rows["case"].shift(), ""), "Method": rows["method"]}
    return _markdown(DataFrame(names | _formatted(rows)))


def side_by_side(rows: DataFrame) -> str:
    """A line for each case: lingprobe's figures, and each peer's time over lingprobe's. A star marks a scaled time."""
    ours = rows[rows["method"] == OURS].set_index("case")
    columns = {"Case": ours.index.to_series()} | _formatted(ours)
    for method, peer in rows[rows["method"] != OURS].set_index("case").groupby("method", sort=False):
        ratios = (peer["seconds"] / ours["seconds"]).dropna().map(_ratio)
        columns[str(method)] = (ratios + (peer["timed_on"] != "").map({True: "\\*", False: ""})).reindex(ours.index)
    return _markdown(DataFrame(columns).fillna(""))


def _formatted(rows: DataFrame) -> dict[str, pandas.Series]:
    known = ((title, rows[name], show) for name, (title, show) in _COLUMNS.items() if name in rows)
    columns = {
        title: values.map(lambda own, show=show: "" if pandas.isna(own) else show(own)) for title, values, show in known
    }
    return {title: column for title, column in columns.items() if (column != "").any()}


def _markdown(table: DataFrame) -> str:
    lines = [table.columns, ["---"] * len(table.columns), *table.to_numpy()]
    return "".join("| " + " | ".join(line) + " |\n" for line in lines)


def _marks(rows: DataFrame) -> dict[str, str]:
    """For each machine after the first, what is added to the names of its cases."""
    return {machine: "†" * number for number, machine in enumerate(_provenance(rows).unique())}


def _marked(rows: DataFrame) -> DataFrame:
    return rows.assign(case=rows["case"] + _provenance(rows).map(_marks(rows)))


def _provenance(rows: DataFrame) -> pandas.Series:
    return rows["device"] + ", with " + rows["versions"]


def _plot(rows: DataFrame) -> Figure:
    ours = rows[rows["method"] == OURS].set_index("case")["seconds"]
    peers = rows[rows["method"] != OURS]
    places = {case: place for place, case in enumerate(peers["case"].unique())}
    figure = Figure(figsize=(10, 1.2 + 0.24 * len(places)), layout="constrained")
    axes = figure.subplots()
    for (method, own), marker in zip(peers.groupby("method", sort=False), "osD^vP*", strict=False):
        axes.plot(own["seconds"] / own["case"].map(ours), own["case"].map(places), marker, label=method, alpha=0.8)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="the peer's time over lingprobe's", ylim=(len(places), -1))
    axes.set_yticks(range(len(places)), list(places))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=6)
    return figure
