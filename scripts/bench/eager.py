"""What an eager call costs the host against nn.Linear, and what a change of mask takes.

python scripts/bench/eager.py [DEVICE]
"""

import statistics
import sys
import time

import torch

import maskforge
from maskforge import patterns
from maskforge.torch import BlockSparseLinear

ROUNDS, CALLS = 200, 50


def wait(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()


def call_us(layers: dict[str, torch.nn.Module], x: torch.Tensor, backward: bool) -> list[float]:
    """Medians of interleaved rounds. A round is too short to fill a GPU's queue."""
    times: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(ROUNDS):
        for name, layer in layers.items():
            wait(x.device.type)
            began = time.perf_counter()
            for _ in range(CALLS):
                y = layer(x)
                if backward:
                    y.backward(x.detach())
            times[name].append((time.perf_counter() - began) / CALLS * 1e6)
    return [statistics.median(each) for each in times.values()]


def report_calls(device: str, dtype: torch.dtype) -> None:
    """The layer is so small that a product takes less time than the call."""
    size, block = (16, 8) if device == "cpu" else (128, 64)
    maskforge.configure(batches=[1])
    mask = patterns.uniform((size, size), block, 0.5)
    layers = {
        "dense": torch.nn.Linear(size, size, device=device, dtype=dtype),
        "live": BlockSparseLinear(mask, device=device, dtype=dtype),
        "frozen": BlockSparseLinear(mask, device=device, dtype=dtype).freeze(),
    }
    x = torch.randn(1, size, device=device, dtype=dtype, requires_grad=True)
    for mode in ("no gradient", "gradient", "with backward"):
        with torch.set_grad_enabled(mode != "no gradient"):
            dense, live, frozen = call_us(layers, x, mode == "with backward")
        print(
            f"{mode}: nn.Linear {dense:.1f} us, BlockSparseLinear {live:.1f} us "
            f"({live / dense:.2f}x), frozen {frozen:.1f} us ({frozen / dense:.2f}x)"
        )


def regrown(mask: maskforge.Mask) -> maskforge.Mask:
    """With 30% of the blocks moved to random places."""
    grid, moved = torch.tensor(mask.to_grid()).flatten(), round(0.3 * mask.blocks)
    for places in (grid.nonzero(), (~grid).nonzero()):
        grid[places[torch.randperm(len(places))[:moved]]] ^= True
    return maskforge.Mask.from_grid(grid.view(mask.grid), mask.block)


def report_mask_change(device: str, dtype: torch.dtype) -> None:
    batch = 256 if device == "cpu" else 4096
    maskforge.configure(batches=[batch])
    for density in (0.1, 0.25):
        mask = patterns.uniform((4096, 4096), 32, density)
        layer = BlockSparseLinear(mask, device=device, dtype=dtype)
        optimizer = torch.optim.Adam(layer.parameters())
        layer(layer.weight.new_ones(batch, 4096, requires_grad=True)).sum().backward()
        optimizer.step()
        times = []
        for _ in range(15):
            mask = regrown(mask)
            wait(device)
            began = time.perf_counter()
            layer.set_mask(mask, optimizer)
            wait(device)
            times.append((time.perf_counter() - began) * 1e3)
        print(
            f"set_mask, 4096x4096 in blocks of 32 at density {density}, with its gradient and "
            f"Adam's state: {statistics.median(times):.1f} ms"
        )


def main() -> None:
    device = sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    report_calls(device, dtype)
    report_mask_change(device, dtype)


if __name__ == "__main__":
    main()
