"""Turns the suite's results into Markdown."""

from statistics import geometric_mean
from typing import Any


def _ratio(ratio: dict[str, float] | None, form: str = ".2f") -> str:
    return f"{ratio['median']:{form}} ({ratio['fast']:{form}})" if ratio else ""


def _row(case: dict[str, Any], over_peer: float) -> list[str]:
    times = case["us"], *case["peers"].values()
    return [
        *(case["id"], *("-" if us is None else f"{us:.1f}" for us in times), f"{over_peer:.1f}"),
        _ratio(case["of_dense_rate"], ".0%"),
        *(_ratio(case[key]) for key in ("over_read", "over_one_thread", "control")),
    ]


def section(result: dict[str, Any]) -> str:
    cases = result["cases"]
    gains = [min(filter(None, case["peers"].values())) / case["us"] for case in cases]
    header = ["Case", "maskforge", *cases[0]["peers"], "Over best peer", "Of dense rate"]
    header += ["Over read time", "Over one thread", "Control"]
    rows = [header, ["---"] + ["---:"] * (len(header) - 1), *map(_row, cases, gains)]
    versions = ", ".join(map(" ".join, result["versions"].items()))
    return "\n".join(
        [
            f"{result['device']}, {result['threads']} threads; {versions}; "
            f"commit {result['commit']}.\n",
            *(f"| {' | '.join(row)} |" for row in rows),
            f"\nOver the best peer, the geometric mean is {geometric_mean(gains):.1f} "
            f"and the least is {min(gains):.1f}.",
        ]
    )


def name_of(result: dict[str, Any]) -> str:
    """MKL is far stronger on Intel's CPUs, so their results are kept apart."""
    return "cpu_intel" if "Intel" in result["device"] else "cpu"
