"""Draws speed-up over dense against density, by block size, from the stored results."""

import json
import re
from pathlib import Path

from matplotlib import pyplot

from report import RESULTS

PANELS = (
    ("decode", "m1/", "M = 1, 8192 x 8192"),
    ("decode", "m16/", "M = 16, 8192 x 8192"),
    ("midsize", "", "M = 256, 4096 x 4096"),
    ("prefill", "", "M = 4096, 4096 x 4096"),
)


def _curves(file: Path, prefix: str) -> dict[int, dict[float, float]]:
    curves: dict[int, dict[float, float]] = {}
    for case in json.loads(file.read_text())["cases"]:
        if match := re.fullmatch(rf"{prefix}b(\d+)/d([\d.]+)", case["id"]):
            speedup = case["peers"]["cublas"] / case["us"]
            curves.setdefault(int(match[1]), {})[float(match[2])] = speedup
    return curves


def draw() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "maskforge", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(11, 3), sharey=True, layout="tight")
    for axes, (suite, prefix, title) in zip(panels, PANELS, strict=True):
        curves = _curves(RESULTS / f"{suite}.json", prefix)
        for block, points in curves.items():
            axes.plot(list(points), list(points.values()), marker="o", label=f"block {block}")
        densities = sorted({density for points in curves.values() for density in points})
        axes.axhline(1, color="grey", linewidth=0.8)
        axes.set(title=title, xlabel="Density", xticks=densities)
    panels[0].set(ylabel="Speed-up over cuBLAS", ylim=(0, None))
    panels[2].legend(frameon=False)
    figure.savefig(RESULTS / "speedup.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw()
