"""Draw the results of compare.py: `python benches/plot.py OUT.svg RESULTS.json...`. Needs matplotlib."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot


def main() -> None:
    results = {name: runs for file in sys.argv[2:] for name, runs in json.loads(Path(file).read_text()).items()}
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, panels = pyplot.subplots(len(results), squeeze=False, figsize=(7, 1.1 * len(results)), layout="constrained")
    for (panel,), (workload, runs) in zip(panels, results.items(), strict=True):
        rates = [run["tokens_per_s"] for run in runs.values()]
        bars = panel.barh(list(runs), rates, color=["#c2571a", "#9aa0a6"])
        panel.bar_label(bars, [f"{rate:,.0f} tokens/s" for rate in rates], padding=4)
        panel.set(xlim=(0, 1.3 * max(rates)), xticks=[])
        panel.set_title(workload, loc="left", fontsize=10, fontweight="bold")
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(sys.argv[1], metadata={"Date": None} if sys.argv[1].endswith(".svg") else None)


if __name__ == "__main__":
    main()
