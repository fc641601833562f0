"""The table of the suite `energy`."""

from statistics import mean
from typing import Any

HEADER = (
    *("Case", "Kernel", "maskforge, mJ", "W", "µs", "cublas, mJ", "W", "µs"),
    *("Energy over cublas", "Runs differ by"),
)


def row(case: Any) -> list[str]:
    if "error" in case:
        return [case["id"], "failed", *"-" * (len(HEADER) - 2)]
    cells, joules, spreads = [case["id"], case["family"]], [], []
    for name in ("maskforge", "cublas"):
        mj, watts, us = ([run[name][key] for run in case["runs"]] for key in ("mj", "watts", "us"))
        cells += [", ".join(f"{x:.1f}" for x in mj), f"{mean(watts):.0f}", f"{mean(us):.1f}"]
        joules.append(mean(mj))
        spreads.append(max(mj) / min(mj) - 1)
    return [*cells, f"{joules[0] / joules[1]:.2f}", f"{max(spreads):.1%}"]
