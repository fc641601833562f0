"""The suite's cases, and their operands. All are f32."""

import mmap
import os
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

LYRA = {
    "gru": ("npz/lyra_gru_mask_bsr16.npz", 16),
    "gates": ("npz/lyra_conv_to_gates_mask_csr.npz", 4),
    "proj": ("npz/lyra_proj_bsr4.npz", 4),
    "logit": ("npy/wavernn_finelogit_4x4.npy", 4),
}


@dataclass(frozen=True)
class Case:
    id: str
    batch: int
    block: int
    source: tuple[str, ...]  # the arguments with which `maskforge mask` writes its mask


def all_cases(seed: int) -> list[Case]:
    def uniform(size: int, density: float) -> tuple[str, ...]:
        return "make", "uniform", f"--shape={size}", f"--density={density}", f"--seed={seed}"

    data = Path(os.environ.get("MASKFORGE_TEST_DATA", ""))
    masks = [(f"b{b}/d{d}", b, uniform(2048, d)) for b, d in product((4, 16, 32), (0.25, 0.1))]
    masks.append(("b10/d0.2", 10, uniform(1000, 0.2)))
    masks += [
        (f"lyra/{name}", b, ("convert", "--pattern", str(data / file)))
        for name, (file, b) in LYRA.items()
    ]
    return [Case(f"m{m}/{name}", m, b, source) for m in (1, 256) for name, b, source in masks]


def on_huge_pages(values: NDArray[np.generic]) -> NDArray[np.float32]:
    """A copy in memory as good as that which maskforge gives its own weights."""
    page = 2 << 20
    memory = mmap.mmap(-1, 4 * values.size + 2 * page, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    offset = -np.frombuffer(memory, np.uint8).ctypes.data % page
    copy = np.frombuffer(memory, np.float32, values.size, offset).reshape(values.shape)
    copy[...] = values
    return copy


class Problem:
    """Y = X W^T. Every rival's process makes the same operands."""

    def __init__(self, case: Case, mask_file: Path) -> None:
        self.case, self.mask_file = case, mask_file
        mask = np.load(mask_file) != 0
        random = np.random.default_rng(0)
        self.m, (self.n, self.k) = case.batch, mask.shape
        self.values = int(mask.sum())
        self.w = on_huge_pages(mask * (random.random(mask.shape, np.float32) - np.float32(0.5)))
        self.x = on_huge_pages(random.random((self.m, self.k), np.float32) - np.float32(0.5))
        self.y = on_huge_pages(np.zeros((self.m, self.n)))

    def reference(self) -> NDArray[np.float64]:
        return self.x.astype(np.float64) @ self.w.T.astype(np.float64)
