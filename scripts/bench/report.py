"""Turns results into Markdown. Run by itself, it rewrites the tables of docs/performance.md."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TypedDict

DOCS = Path(__file__).resolve().parents[2] / "docs"
RESULTS = DOCS / "benchmarks"


class CaseResult(TypedDict):
    id: str
    us: float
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
    header = ["Case", "Kernel", "maskforge", *cases[0]["peers"], "Floor", "Over best peer"]
    rows = (
        [
            *(case["id"], case["family"], f"**{_time(case['us'])}**"),
            *map(_time, (*case["peers"].values(), case["floor_us"])),
            f"{_best_peer(case) / case['us']:.2f}",
        ]
        for case in cases
    )
    return _table(header, rows)


def _means(cases: Sequence[CaseResult]) -> str:
    groups = {
        "Blocks 32 to 128": [case for case in cases if re.search(r"\bb(32|64|128)/", case["id"])],
        "Blocks 8 and 16": [case for case in cases if re.search(r"\bb(8|16)/", case["id"])],
    }
    rows = []
    for name, group in groups.items():
        if group:
            gains = [_best_peer(case) / case["us"] for case in group]
            over_floor = geometric_mean(case["us"] / case["floor_us"] for case in group)
            rows.append(
                [name, *(f"{x:.2f}" for x in (geometric_mean(gains), min(gains), over_floor))]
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
    tables = [_sums(cases)] if name == "bert" else [_means(cases), _cases_table(cases)]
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
