"""The waited tokens, as a picture."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import tables

_LOOKS = {
    "warmslot": ("Warmslot", "#ee8030"),
    "tuned": ("llama-server, best setting for the workload", "#3d74cc"),
    "bare": ("llama-server, defaults", "#a9a49c"),
}
_PEER = "best gateway or other server", "#2b8a74"


def draw(results: tables.Results, path: Path) -> None:
    ratios = {
        name: {
            run.contender: found[0].waited_ratio
            for run in runs
            if (found := tables.best(runs, run.contender, tables.WAITED)) and not found[0].refused_turns
        }
        for name, runs in results.items()
    }
    series: dict[tuple[str, str], dict[int, float]] = {look: {} for look in (*_LOOKS.values(), _PEER)}
    for row, figures in enumerate(ratios.values()):
        for contender, ratio in figures.items():
            bars = series[_LOOKS.get(contender, _PEER)]
            bars[row] = min(ratio, bars.get(row, ratio))

    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for place, ((label, colour), bars) in enumerate(series.items()):
        axes.bar([row + (place - 1.5) * 0.2 for row in bars], list(bars.values()), 0.2, label=label, color=colour)
    axes.set_xticks(range(len(ratios)), list(ratios), rotation=30, ha="right")
    axes.set(yscale="log", ylim=(0.7, 70), ylabel="Tokens waited for, over the floor (log)")
    axes.set_yticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=4, loc="upper center", fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "warmslot"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
