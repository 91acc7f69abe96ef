"""Draw a race's report. Run by itself, it redraws one that `race.py --json` saved."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

TITLES = {"en_ewt-ud-dev.conllu": "Sentences (UD English-EWT)", "valid.txt": "Paragraphs (WikiText-2)"}
OURS, THEIRS, INEXACT = "#1f6fb2", "#9aa5b1", "#e3e7eb"
ERROR_LIMIT = 2e-3


def draw(report: dict, path: Path):
    pyplot.rcParams |= {"font.size": 10, "svg.hashsalt": "layertap"}
    workloads = report["workloads"]
    first = next(iter(workloads.values()))["contenders"]
    names = sorted(first, key=lambda name: (first[name]["error"] <= ERROR_LIMIT, speed(first[name])))
    size = (2 + 3.8 * len(workloads), 1.2 + 0.32 * len(names))
    figure, (panels,) = pyplot.subplots(
        1, len(workloads), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (title, workload) in zip(panels, workloads.items(), strict=True):
        results = [workload["contenders"][name] for name in names]
        colours = [
            OURS if name.startswith("layertap") else THEIRS if result["error"] <= ERROR_LIMIT else INEXACT
            for name, result in zip(names, results, strict=True)
        ]
        bars = panel.barh(names, [speed(result) for result in results], color=colours)
        panel.bar_label(bars, [label(result) for result in results], padding=4)
        panel.set_title(TITLES.get(title, title), loc="left", fontweight="bold")
        panel.set(xticks=[], xlim=(0, 1.45 * max(map(speed, results))))
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    machine = f"{report['threads']} cores of {report['processor']}"
    figure.supxlabel(
        f"Tokens a second, from text to all layers' word vectors on disk. {report['model']}, {machine}.", size=9
    )
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def speed(result: dict):
    return result["end_to_end"]["tokens_per_second"]


def label(result: dict):
    return f"{speed(result):,.0f}" + (f", off by {result['error']:.0%}" if result["error"] > ERROR_LIMIT else "")


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
