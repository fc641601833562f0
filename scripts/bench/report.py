"""Turns results into Markdown. Run by itself, it rewrites the tables of docs/performance.md."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NotRequired, TypedDict

DOCS = Path(__file__).resolve().parents[2] / "docs"
RESULTS = DOCS / "benchmarks"
# The cases that a suite's means are taken over, by patterns for their ids.
_BY_BLOCK = {"Blocks 32 to 128": r"\bb(32|64|128)/", "Blocks 8 and 16": r"\bb(8|16)/"}
GROUPS = {
    "prefill": _BY_BLOCK,
    "midsize": _BY_BLOCK,
    "decode": {"Blocks 16 to 128": r"\bb(16|32|64|128)/", "Block 8": r"\bb8/"},
    "llama": {"All": "", **{f"M = {m}": f"^m{m}/" for m in (1, 48, 300, 8192)}},
    "odd": {"All": "", **{f"M = {m}": f"^m{m}/" for m in (16, 4096)}},
}


class CaseResult(TypedDict):
    id: str
    us: float
    us_chained: NotRequired[float]
    family: str
    floor_us: float
    peers: dict[str, float | None]


class SuiteResult(TypedDict):
    device: str
    commit: str
    versions: dict[str, str]
    cases: list[CaseResult]


def save(folder: Path, name: str, result: SuiteResult) -> None:
    """Writes one case to a line."""
    head = json.dumps({key: value for key, value in result.items() if key != "cases"})
    cases = ",\n  ".join(json.dumps(case) for case in result["cases"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(f'{head[:-1]},\n "cases": [\n  {cases}]}}\n')


def _best_peer(case: CaseResult) -> float:
    return min(us for us in case["peers"].values() if us is not None)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}"


def _cases_table(cases: Sequence[CaseResult]) -> str:
    header = [
        "Case",
        "Kernel",
        "maskforge",
        "Chained",
        *cases[0]["peers"],
        "Floor",
        "Over best peer",
    ]
    rows = (
        [
            *(case["id"], case["family"], f"**{_time(case['us'])}**"),
            *map(_time, (case.get("us_chained"), *case["peers"].values(), case["floor_us"])),
            f"{_best_peer(case) / case['us']:.2f}",
        ]
        for case in cases
    )
    return _table(header, rows)


def _means(name: str, cases: Sequence[CaseResult]) -> str:
    groups = {
        title: [case for case in cases if re.search(pattern, case["id"])]
        for title, pattern in GROUPS.get(name, {"All": ""}).items()
    }
    rows = []
    for title, group in groups.items():
        if group:
            gains = [_best_peer(case) / case["us"] for case in group]
            over_floor = geometric_mean(case["us"] / case["floor_us"] for case in group)
            rows.append(
                [title, *(f"{x:.2f}" for x in (geometric_mean(gains), min(gains), over_floor))]
            )
    return _table(["Cases", "Mean over best peer", "Worst", "Mean time over floor"], rows)


def _sums(cases: Sequence[CaseResult]) -> str:
    batches = defaultdict(list)
    for case in cases:
        batches[case["id"].split("/")[0]].append(case)
    rows = []
    for batch, group in batches.items():
        ours, best = sum(case["us"] for case in group), sum(map(_best_peer, group))
        dense = sum(case["peers"]["cublas"] or 0 for case in group)
        floor = sum(case["floor_us"] for case in group)
        worst = min(_best_peer(case) / case["us"] for case in group)
        times = f"**{_time(ours)}**", *map(_time, (best, dense, floor))
        rows.append([f"{batch}, {len(group)} layers", *times, f"{best / ours:.2f}", f"{worst:.2f}"])
    header = ["Summed", "maskforge", "Best peer of each", "cublas", "Floor"]
    return _table([*header, "Over best peer", "Worst layer"], rows)


def section(name: str, result: SuiteResult) -> str:
    versions = ", ".join(f"{part} {version}" for part, version in result["versions"].items())
    cases = result["cases"]
    tables = [_sums(cases)] if name == "bert" else [_means(name, cases), _cases_table(cases)]
    return "\n\n".join([f"{result['device']}; {versions}; commit {result['commit']}.", *tables])


def update_docs() -> None:
    page = DOCS / "performance.md"

    def fresh(match: re.Match[str]) -> str:
        name = match[1]
        body = section(name, json.loads((RESULTS / f"{name}.json").read_text()))
        return f"<!-- results: {name} -->\n{body}\n<!-- end -->"

    pattern = r"<!-- results: (\w+) -->.*?<!-- end -->"
    page.write_text(re.sub(pattern, fresh, page.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    update_docs()
