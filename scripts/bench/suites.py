"""The cases of each suite."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

BLOCKS = (8, 16, 32, 64, 128)
DENSITIES = (0.5, 0.25, 0.1)
# Outputs and inputs, and which of the two tensor parallelism splits.
LLAMA_3_8B = {
    "qkv": (6144, 4096, 0),
    "output": (4096, 4096, 1),
    "gate_up": (28672, 4096, 0),
    "down": (4096, 14336, 1),
}
ODD_FILES = {
    "lyra_gates": (4, "npz/lyra_conv_to_gates_mask_csr.npz"),
    "lyra_proj": (4, "npz/lyra_proj_bsr4.npz"),
    "lyra_logit": (4, "npy/wavernn_finelogit_4x4.npy"),
    "bcsstk16": (3, "npz/bcsstk16_pattern_bsr3.npz"),
    "resnet50": (1, "smtx/rn50_90_filter_bg2_converted.smtx"),
}


@dataclass(frozen=True)
class Pattern:
    """A mask for `maskforge mask make`."""

    rows: int
    cols: int
    density: float
    name: str = "uniform"


@dataclass(frozen=True)
class Skewed:
    """A random mask whose rows' lengths are log-normal."""

    rows: int
    cols: int
    density: float
    variant: int = 0


@dataclass(frozen=True)
class File:
    path: Path
    is_grid: bool = False


@dataclass(frozen=True)
class Case:
    id: str
    batch: int
    block: int
    mask: Pattern | Skewed | File
    dtype: str = "bf16"


def data_path(name: str) -> Path:
    path = Path(os.environ.get("MASKFORGE_TEST_DATA", "")) / name
    if not path.exists():
        raise SystemExit(f"this suite needs $MASKFORGE_TEST_DATA/{name}")
    return path.resolve()


def _sweep(prefix: str, batch: int, size: int) -> Iterator[Case]:
    for block, density in product(BLOCKS, DENSITIES):
        yield Case(f"{prefix}b{block}/d{density}", batch, block, Pattern(size, size, density))


def _openai() -> list[Case]:
    size = 12288
    masks = {f"d{density}": Pattern(size, size, density) for density in (*DENSITIES, 0.05)}
    for name in ("barabasi-albert", "watts-strogatz"):
        masks[name] = Pattern(size, size, 0.1, name)
    return [Case(name, 32, 32, mask) for name, mask in masks.items()]


def _bert() -> list[Case]:
    files = sorted(data_path("txt/bert_block32").glob("*.txt"))
    return [
        Case(f"m{m}/{file.stem}", m, 32, File(file, is_grid=True))
        for m, file in product((4096, 128), files)
    ]


def _llama() -> Iterator[Case]:
    for m, ways, (name, (rows, cols, axis)) in product(
        (1, 48, 300, 8192), (1, 8), LLAMA_3_8B.items()
    ):
        shape = (rows, cols // ways) if axis else (rows // ways, cols)
        yield Case(f"m{m}/tp{ways}/{name}", m, 64, Skewed(*shape, 0.3))


def _serving() -> Iterator[Case]:
    for m, block, density in product((64, 128, 512, 1024), (32, 64), (0.5, 0.4, 0.25)):
        yield Case(f"m{m}/b{block}/d{density}", m, block, Pattern(5120, 5120, density))
    yield Case("f32", 4096, 32, Pattern(4096, 4096, 0.5), "f32")


def _odd() -> Iterator[Case]:
    for m in (16, 4096):
        yield Case(f"m{m}/10x10", m, 10, Pattern(1000, 1000, 0.2))
        for name, (block, file) in ODD_FILES.items():
            yield Case(f"m{m}/{name}", m, block, File(data_path(file)))


SUITES: dict[str, Callable[[], list[Case]]] = {
    "prefill": lambda: list(_sweep("", 4096, 4096)),
    "midsize": lambda: list(_sweep("", 256, 4096)),
    "serving": lambda: list(_serving()),
    "decode": lambda: [*_sweep("m1/", 1, 8192), *_sweep("m16/", 16, 8192)],
    "openai": _openai,
    "bert": _bert,
    "llama": lambda: list(_llama()),
    "odd": lambda: list(_odd()),
}

# For the suites `tuner` and `effort`: one or two from each regime.
TUNER_CASES = (
    ("prefill", "b32/d0.25"),
    ("prefill", "b128/d0.1"),
    ("midsize", "b16/d0.1"),
    ("midsize", "b64/d0.25"),
    ("decode", "m1/b32/d0.25"),
    ("decode", "m16/b64/d0.1"),
    ("openai", "d0.1"),
    ("bert", "m4096/layer_6_intermediate_dense"),
    ("llama", "m48/tp1/output"),
    ("odd", "m16/10x10"),
)


def tuner_cases() -> list[Case]:
    return [
        replace(case, id=f"{suite}/{name}")
        for suite, name in TUNER_CASES
        for case in SUITES[suite]()
        if case.id == name
    ]


def training_cases() -> list[Case]:
    return [
        Case(f"b{block}/d{density}", 4096, block, Pattern(4096, 4096, density))
        for block, density in product((32, 64, 128), (0.25, 0.1))
    ]


def llama_model() -> list[Case]:
    """All 128 linear layers of Llama-3-8B, each with a mask of its own, at four batches."""
    return [
        Case(f"m{m}/{layer}/{name}", m, 64, Skewed(rows, cols, 0.3, layer))
        for layer, (name, (rows, cols, _)), m in product(
            range(32), LLAMA_3_8B.items(), (1, 16, 256, 4096)
        )
    ]
