"""Turns results into Markdown. Run by itself, it rewrites every table of figures in the docs.

A page marks such a table with `<!-- results: NAME -->` and `<!-- end -->`. NAME is a file of
docs/benchmarks/, or a key of DERIVED. The files in copied/ have `columns`, and hold figures that no
suite saves: they are copied from the output of the command that the page names.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NotRequired, TypedDict

from cpu import tables as cpu_tables
from energy import table as energy_table

DOCS = Path(__file__).resolve().parents[2] / "docs"
RESULTS = DOCS / "benchmarks"
# The cases that a suite's means are taken over, by patterns for their ids.
_BY_BLOCK = {"Blocks 32 to 128": r"\bb(32|64|128)/", "Blocks 8 and 16": r"\bb(8|16)/"}
GROUPS = {
    "prefill": _BY_BLOCK,
    "midsize": _BY_BLOCK,
    "serving": {
        "bf16": "^m",
        **{f"M = {m}": f"^m{m}/" for m in (64, 128, 512, 1024)},
        "f32": "^f32",
    },
    "decode": {"Blocks 16 to 128": r"\bb(16|32|64|128)/", "Block 8": r"\bb8/"},
    "llama": {"All": "", **{f"M = {m}": f"^m{m}/" for m in (1, 48, 300, 8192)}},
    "training": {"Step": "^step/", "dW": "^dw/"},
    "odd": {"All": "", **{f"M = {m}": f"^m{m}/" for m in (16, 4096)}},
}


# The same for suites that are compared with each peer by itself.
GROUPS_BY_PEER = {
    "experts": {
        "16384 rows, dense": r"^r16384/.*/d1$",
        "16384 rows, density 0.25": r"^r16384/.*/d0",
        "128 rows": "^r128/",
    },
    "quantized": {"FP8": "^fp8/", "INT4": "^int4/"},
    "int4": {"Density 1": "/d1$", "Density 0.5": "/d0.5$", "Experts": "^experts/"},
    "conv": {
        f"Blocks of {block}, density {density}": f"/b{block}/d{density}$"
        for block in (64, 32)
        for density in (0.25, 0.5)
    },
    "fine": {"2:4": "^2of4/", "2:4 in half of the blocks": "^both/", "Unstructured": "^bits/"},
    "mods": {"Mods": "^(?!head)", "Head sizes": "^head"},
    "gated": {"M = 16": "^m16$", "M = 4096": "^m4096$"},
}

# The README's rows: a title, a suite, and a pattern for the ids of its cases.
HEADLINES = [
    ("Llama-3-8B at density 0.25: a token of `model.generate`", "decoder", "^8b/d0.25/generate"),
    ("The same, a step for 16 sequences of 1024 tokens", "decoder", "^8b/d0.25/step16"),
    ("The same, a prompt of 4096 tokens", "decoder", "^8b/d0.25/prefill"),
    ("A pruned BERT, 32 x 128 tokens", "decoder", "^bert/"),
    ("4096² at batch 4096, blocks of 32 to 128, density 0.1 to 0.5", "prefill", r"^b(32|64|128)/"),
    ("The same at batch 256", "midsize", r"^b(32|64|128)/"),
    ("The same for 8192² at batches 1 and 16, from blocks of 16", "decode", r"/b(16|32|64|128)/"),
    ("5120² at batches 64 to 1024, blocks of 32 and 64, density 0.25 to 0.5", "serving", "^m"),
    ("Llama-3-8B's shapes, density 0.3, batches 1 to 8192", "llama", ""),
    ("A training step at 4096³, density 0.1 and 0.25", "training", "^step/"),
    ("32 experts on 16384 rows, density 0.25", "experts", "^r16384/.*/d0"),
    ("3x3 convolutions, blocks of 64, density 0.25", "conv", "/b64/d0.25"),
    ("Attention in blocks of 128, density 0.125, forward", "video", "^fwd/b128"),
    ("The same, backward", "video", "^bwd/b128"),
    ("Attention with 16 blocks for each token, both directions", "tokens", ""),
    ("INT4 at density 0.5, batches 1 to 4096", "int4", "/d0.5$"),
    ("2:4, batches 1 to 4096", "fine", "^2of4/"),
    ("f32 on two cores of an AMD EPYC, batches 1 and 256", "cpu", ""),
    ("The same on an Intel Xeon", "cpu_intel", ""),
]
PEER_NAMES = {
    "compiled": "The dense model, compiled",
    "cublas": "cuBLAS",
    "cudnn": "cuDNN (dense)",
    "cusparse": "cuSPARSE",
    "cusparselt": "cuSPARSELt",
    "dense": "OpenBLAS or oneDNN",
    "eager": "The dense model",
    "fa4": "FlashAttention-4",
    "fla": "fla",
    "grouped_mm": "`torch._grouped_mm` (dense)",
    "humming": "Humming (dense)",
    "mkl": "MKL",
    "scipy": "SciPy",
    "torch": "PyTorch sparse",
    "torch_bsr": "PyTorch BSR",
    "triton": "tuned Triton",
}
CHAINED_SUITES = "prefill", "bert", "midsize", "decode", "openai", "odd", "llama"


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
    cases: list[Any]  # of CaseResult, in the suites that have peers


def save(folder: Path, name: str, result: SuiteResult) -> None:
    """Writes one case to a line."""
    head = json.dumps({key: value for key, value in result.items() if key != "cases"})
    cases = ",\n  ".join(json.dumps(case) for case in result["cases"])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(f'{head[:-1]},\n "cases": [\n  {cases}]}}\n')


def _best_peer(case: CaseResult) -> float:
    return min(us for us in case["peers"].values() if us is not None)


def _strongest_peer(case: Any) -> str:
    ran: dict[str, float] = {peer: figure for peer, figure in case["peers"].items() if figure}
    return min(ran, key=ran.__getitem__)


def _gain(case: Any) -> float:
    """The speed over the strongest peer's."""
    return float(case["peers"][_strongest_peer(case)] / case["us"])


def _dense(case: CaseResult) -> float:
    return case["peers"]["cublas"] or 0


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    lines = [header, ["---"] * text_columns + ["---:"] * (len(header) - text_columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}"


def _cases_table(cases: Sequence[CaseResult]) -> str:
    """Where no launch is chained, the speed-up over dense takes that column's place."""
    chained = "us_chained" in cases[0]
    header = ["Case", "Kernel", "maskforge", "Chained" if chained else "Over dense"]
    rows = (
        [
            *(case["id"], case["family"], f"**{_time(case['us'])}**"),
            _time(case["us_chained"]) if chained else f"{_dense(case) / case['us']:.2f}",
            *map(_time, (*case["peers"].values(), case["floor_us"])),
            f"{_best_peer(case) / case['us']:.2f}",
        ]
        for case in cases
    )
    return _table([*header, *cases[0]["peers"], "Floor", "Over best peer"], rows)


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


def _by_peer(name: str, cases: Sequence[Any]) -> list[str]:
    """Their cases may have different peers, or have failed."""
    failures = [f"{case['id']} failed: `{case['error']}`" for case in cases if "error" in case]
    cases = [case for case in cases if "error" not in case]
    peers = list(dict.fromkeys(peer for case in cases for peer in case["peers"]))

    def ratios(group: Sequence[CaseResult]) -> list[str]:
        columns = [[us / c["us"] for c in group if (us := c["peers"].get(peer))] for peer in peers]
        columns.append([case["us"] / case["floor_us"] for case in group])
        return [f"{geometric_mean(column):.2f}" if column else "-" for column in columns]

    titles = [*(f"Over {peer}" for peer in peers), "Time over floor"]
    means = [
        [title, *ratios(group)]
        for title, pattern in GROUPS_BY_PEER[name].items()
        if (group := [case for case in cases if re.search(pattern, case["id"])])
    ]
    rows = [
        [
            *(case["id"], case["family"], f"**{_time(case['us'])}**"),
            *map(_time, (*map(case["peers"].get, peers), case["floor_us"])),
            *ratios([case]),
        ]
        for case in cases
    ]
    header = ["Case", "Kernel", "maskforge", *peers, "Floor", *titles]
    return [_table(["Mean", *titles], means), _table(header, rows), *failures]


def _sums(cases: Sequence[CaseResult]) -> str:
    batches = defaultdict(list)
    for case in cases:
        batches[case["id"].split("/")[0]].append(case)
    rows = []
    for batch, group in batches.items():
        ours, best = sum(case["us"] for case in group), sum(map(_best_peer, group))
        dense = sum(map(_dense, group))
        floor = sum(case["floor_us"] for case in group)
        worst = min(_best_peer(case) / case["us"] for case in group)
        times = f"**{_time(ours)}**", *map(_time, (best, dense, floor))
        rows.append([f"{batch}, {len(group)} layers", *times, f"{best / ours:.2f}", f"{worst:.2f}"])
    header = ["Summed", "maskforge", "Best peer of each", "cublas", "Floor"]
    return _table([*header, "Over best peer", "Worst layer"], rows)


def _with_ratio(cases: Sequence[Any], titles: dict[str, str], above: str, below: str) -> str:
    """The cases' figures under their titles, and the ratio of two kernels' times."""
    ratios = [case[f"{above}_us"] / case[f"{below}_us"] for case in cases]
    rows = [
        [case["id"], *(str(case[key]) for key in titles), f"{ratio:.2f}"]
        for case, ratio in zip(cases, ratios, strict=True)
    ]
    mean = ["Mean", *[""] * len(titles), f"{geometric_mean(ratios):.2f}"]
    return _table(["Case", *titles.values(), f"{above.title()} over {below}"], [*rows, mean])


def _misses(cases: Sequence[Any]) -> str:
    titles = {"miss_s": "Miss, s", "miss_us": "Its kernel, µs", "tuned_us": "Tuned, µs"}
    return _with_ratio(cases, titles, "miss", "tuned")


def _efforts(cases: Sequence[Any]) -> str:
    titles = {
        "exhaustive_trials": "Exhaustive trials",
        "exhaustive_us": "Its winner, µs",
        "normal_trials": "Normal trials",
        "normal_s": "Normal, s",
    }
    return _with_ratio(cases, titles, "normal", "exhaustive")


def _model(cases: Sequence[Any]) -> str:
    titles = {
        "id": "Model",
        "problems": "Problems",
        "tune_s": "Tuning, s",
        "compiles": "Compiles",
        "trials": "Trials",
        "database_mib": "Database, MiB",
        "request_s": "All requests, s",
    }
    return _table(list(titles.values()), ([str(case[key]) for key in titles] for case in cases))


def _decoder(cases: Sequence[Any]) -> str:
    def ms(us: float | None) -> str:
        return "-" if us is None else f"{us / 1000:.3g}"

    rows = (
        [case["id"], f"**{ms(case['us'])}**", *map(ms, (*case["peers"].values(), case["floor_us"]))]
        + [
            f"{x:.2f}"
            for x in (_gain(case), case["us"] / case["floor_us"], case["error_over_dense"])
        ]
        for case in cases
    )
    header = [
        "Case",
        "maskforge, ms",
        *cases[0]["peers"],
        "Floor",
        "Over best peer",
        "Time over floor",
        "Error over dense",
    ]
    starts = (
        [case["id"].rpartition("/")[0], f"{case['tuned_s']:.0f}", f"{case['stored_s']:.1f}"]
        for case in cases
        if "tuned_s" in case
    )
    start_header = ["Model", "First token with tuning, s", "With its database, s"]
    return f"{_table(header, rows)}\n\n{_table(start_header, starts)}"


def _attention(cases: Sequence[Any]) -> str:
    """What could not be measured has a dash, and is left out of the means."""
    by_id = {case["id"]: case for case in cases if case["us"]}

    def over(peer: str) -> Callable[[Any], Any]:
        return lambda case: (theirs := case["peers"].get(peer)) and theirs / case["us"]

    over_flex, over_fa4 = over("flex"), over("fa4")

    def over_floor(case: Any) -> Any:
        return case["floor_us"] and case["us"] / case["floor_us"]

    def of_rate_at_128(case: Any) -> Any:
        other = by_id.get(case["id"].replace("/b64/", "/b128/"))
        return other and case["flop"] / case["us"] / (other["flop"] / other["us"])

    def ratio(value: float | None) -> str:
        return f"{value:.2f}" if value else "-"

    means = []
    for title, start, figure in (
        ("Forward, block 128: speed over flex", "fwd/b128/", over_flex),
        ("Forward, block 128: speed over fa4", "fwd/b128/", over_fa4),
        ("Forward, block 64: speed over fa4", "fwd/b64/", over_fa4),
        ("Forward, block 64: speed over flex", "fwd/b64/", over_flex),
        ("Forward, block 64: FLOP rate over that at block 128", "fwd/b64/", of_rate_at_128),
        ("Backward, block 128: speed over flex", "bwd/b128/", over_flex),
        ("Backward, block 128: speed over fa4", "bwd/b128/", over_fa4),
        ("Backward, block 64: speed over flex", "bwd/b64/", over_flex),
        ("Decoding: time over floor", "decode/", over_floor),
    ):
        if values := [
            x for id, case in by_id.items() if id.startswith(start) and (x := figure(case))
        ]:
            figures = geometric_mean(values), min(values), max(values)
            means.append([title, str(len(values)), *map(ratio, figures)])
    rows = [
        [
            *(case["id"], case["family"], f"**{_time(case['us'])}**"),
            f"{case['flop'] / case['us'] / 1e6:.0f}",
            *map(_time, (*case["peers"].values(), case["floor_us"])),
            *map(ratio, (over_flex(case), over_floor(case))),
        ]
        if case["us"]
        else [case["id"], "failed", *"-" * 8]
        for case in cases
    ]
    header = ["Case", "Kernel", "maskforge", "TFLOP/s", *cases[0]["peers"], "Floor"]
    summary = _table(["Figure", "Cases", "Mean", "Min", "Max"], means)
    return f"{summary}\n\n{_table([*header, 'Over flex', 'Time over floor'], rows)}"


def _video(cases: Sequence[Any]) -> str:
    """A selection adds its own time over that of the rest of the call."""
    peers = [*cases[0]["peers"]]

    def row(case: Any) -> list[str]:
        us, selection = case["us"], case.get("selection_us")
        if not us:
            return [case["id"], "failed", *"-" * (3 + 2 * len(peers))]
        theirs = [*case["peers"].values()]
        return [
            *(case["id"], f"**{_time(us)}**", f"{case['flop'] / us / 1e6:.0f}"),
            f"{selection / (us - selection):.1%}" if selection else "-",
            *map(_time, (*theirs, case["floor_us"])),
            *(f"{each / us:.2f}" if each else "-" for each in theirs),
        ]

    header = ["Case", "maskforge", "TFLOP/s", "Selection adds", *peers, "Floor"]
    return _table([*header, *(f"Over {peer}" for peer in peers)], map(row, cases))


def _one_peer(cases: Sequence[Any]) -> str:
    (peer,) = cases[0]["peers"]
    rows = (
        [case["id"], f"**{case['us']:g}**"]
        + ([f"{theirs:g}", f"{_gain(case):.2f}"] if (theirs := case["peers"][peer]) else ["-", "-"])
        for case in cases
    )
    return _table(["Case", "maskforge, µs", f"{peer}, µs", f"Over {peer}"], rows)


def _pruning(cases: Sequence[Any]) -> str:
    dense = {case["model"]: case["perplexity"] for case in cases if case["id"].endswith("/1.0")}

    def method(case: Any) -> str:
        if not case["steps"]:
            return str(case["method"])
        labels = "with" if case["label_weight"] else "without"
        return f"{case['method']}, {case['steps']} steps of `distill` {labels} labels"

    rows = (
        [
            case["model"],
            method(case),
            "-" if case["method"] == "dense" else str(case["block"]),
            case["pattern"] or f"{case['density']:g}",
            f"{case['perplexity']:,.1f}",
            f"{case['perplexity'] / dense[case['model']]:,.2f}",
            f"{case.get('speedup', 1):.2f}",
            str(case["cpu_s"]),
        ]
        for case in cases
    )
    header = ["Model", "Method", "Block", "Density", "Perplexity", "Over dense", "Speed-up"]
    return _table([*header, "Took, s"], rows, text_columns=2)


ONE_TABLE = {
    "attention": _attention,
    "bert": _sums,
    "decoder": _decoder,
    "effort": _efforts,
    "energy": lambda cases: _table(energy_table.HEADER, map(energy_table.row, cases)),
    "pruning": _pruning,
    "tokens": _one_peer,
    "tuner": _misses,
    "video": _video,
    "model": _model,
}


def section(name: str, result: Any) -> str:
    if name in ("cpu", "cpu_intel"):
        return cpu_tables.section(result)
    versions = ", ".join(map(" ".join, result.get("versions", {}).items()))
    cases = result["cases"]
    if "columns" in result:
        tables = [_table(result["columns"], ([*map(str, case)] for case in cases))]
    elif name in ONE_TABLE:
        tables = [ONE_TABLE[name](cases)]
    elif name in GROUPS_BY_PEER:
        tables = _by_peer(name, cases)
    else:
        tables = [_means(name, cases), _cases_table(cases)]
    origin = "; ".join(filter(None, (result["device"], versions, f"commit {result['commit']}.")))
    return "\n\n".join([origin, *tables])


def _load(name: str) -> Any:
    """Gives None for a suite that has no results."""
    file = next(RESULTS.rglob(f"{name}.json"), None)
    return file and json.loads(file.read_text())


def _headlines() -> str:
    """Names every peer that is the strongest in some case, the most frequent first."""
    rows = []
    for title, name, pattern in HEADLINES:
        cases = [case for case in _load(name)["cases"] if re.search(pattern, case["id"])]
        peers = Counter(map(_strongest_peer, cases)).most_common()
        names = ", ".join(PEER_NAMES[peer] for peer, _ in peers)
        rows.append([title, names, f"{geometric_mean(map(_gain, cases)):.2f}x"])
    return _table(["Cases", "Strongest peer", "Speed over it"], rows, text_columns=2)


def _chained() -> str:
    cases = [case for name in CHAINED_SUITES for case in _load(name)["cases"]]
    saved = median(case["us"] - case["us_chained"] for case in cases)
    ratios = [case["us_chained"] / case["us"] for case in cases]
    row = len(cases), f"{saved:.1f}", sum(x > 1.03 for x in ratios), f"{max(ratios):.2f}"
    header = ["Cases", "Median saving, µs", "Cases over 3% slower", "Worst time over plain"]
    return _table(header, [[*map(str, row)]])


DERIVED = {"headlines": _headlines, "chained": _chained}


def update_docs() -> None:
    def fresh(match: re.Match[str]) -> str:
        name = match[1]
        if name not in DERIVED and not _load(name):
            return match[0]
        body = DERIVED[name]() if name in DERIVED else section(name, _load(name))
        return f"<!-- results: {name} -->\n{body}\n<!-- end -->"

    pattern = re.compile(r"<!-- results: (\w+) -->.*?<!-- end -->", re.DOTALL)
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        page.write_text(pattern.sub(fresh, page.read_text()))


if __name__ == "__main__":
    update_docs()
