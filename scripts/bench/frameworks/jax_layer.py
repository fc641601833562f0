"""A jitted layer beside the same kernel through the C API, on JAX's default device.

python scripts/bench/frameworks/jax_layer.py

"call" is a program of one layer, so it includes JAX's dispatch, and "chain" one of 16 in a row.
"packed" is the C API's layer for inference, whose mask is baked in. Times are for one layer.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import maskforge
import maskforge.jax as mfj
from maskforge import _native, _settings, patterns
from maskforge._layers import Layer, Request
from maskforge._matrix import values_of

ON_GPU = jax.default_backend() == "gpu"
DEVICE, SIZE, DTYPE = ("cuda:0", 4096, "bf16") if ON_GPU else ("cpu", 512, "f32")
ROUNDS, LAUNCHES = (9, 512) if ON_GPU else (5, 32)


def jitted(mask: maskforge.Mask, x: Any, values: Any, depth: int) -> Callable[[], Any]:
    @jax.jit
    def program(x: Any, values: Any) -> Any:
        for _ in range(depth):
            x = mfj.linear(x, values, mask)
        return x

    def run() -> Any:
        for _ in range(LAUNCHES // depth):
            y = program(x, values)
        return y.block_until_ready()

    return run


def native(layer: Layer, weights: Any, x: Any, depth: int) -> Callable[[], Any]:
    """JAX only lends the memory. A result must be read through a copy, since JAX caches reads."""
    size = layer.workspace_for(SIZE)
    memory = [jnp.zeros_like(x), jnp.ones_like(x), jnp.zeros(size + _native.ALIGNMENT, np.uint8)]
    *outputs, start = (each.block_until_ready().unsafe_buffer_pointer() for each in memory)
    start += -start % _native.ALIGNMENT
    chain = [x.unsafe_buffer_pointer(), *(outputs[i % 2] for i in range(depth))]
    steps = [*itertools.pairwise(chain)] * (LAUNCHES // depth)

    def run() -> Any:
        for source, target in steps:
            layer.launch(0, start, size, SIZE, weights, source, target)
        _native.call("library_synchronize", _settings.library(DEVICE))
        return memory[(depth - 1) % 2]

    return run


def microseconds(runs: list[Callable[[], Any]]) -> list[float]:
    """Medians of interleaved rounds, so that all see the same clocks."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(ROUNDS):
        for own, run in zip(times, runs, strict=True):
            began = time.perf_counter()
            run()
            own.append((time.perf_counter() - began) / LAUNCHES * 1e6)
    return [*map(statistics.median, times)]


def report(block: int, density: float) -> None:
    mask, random = patterns.uniform((SIZE, SIZE), block, density), np.random.default_rng(0)
    host = random.standard_normal((mask.blocks, block, block), np.float32) / (SIZE * density) ** 0.5
    dtype = jnp.bfloat16 if ON_GPU else jnp.float32
    x = jnp.asarray(random.standard_normal((SIZE, SIZE), np.float32).astype(dtype))
    values = jnp.asarray(host.astype(dtype))
    live = Layer(Request([mask], DEVICE, DTYPE, live=True), "batch values x y")
    packed = Layer(Request([mask], DEVICE, DTYPE), "batch weights x y")
    packed.pack([values_of(host)])
    for name, depth in (("call", 1), ("chain", 16)):
        runs = [
            jitted(mask, x, values, depth),
            native(live, values.block_until_ready().unsafe_buffer_pointer(), x, depth),
            native(packed, packed.weights, x, depth),
        ]
        y, same, near = (np.asarray(run().copy()).astype(np.float32) for run in runs)
        if not np.array_equal(y, same) or not np.linalg.norm(y - near) < 0.03 * np.linalg.norm(y):
            raise SystemExit(f"b{block}/d{density}/{name}: the results differ")
        ours, c, baked = microseconds(runs)
        print(
            f"b{block}/d{density}/{name}: JAX {ours:.1f} us, C {c:.1f} us ({ours / c:.3f}x, "
            f"{live.kernels[0].family}), packed {baked:.1f} us ({ours / baked:.3f}x)",
            flush=True,
        )


if __name__ == "__main__":
    maskforge.configure(batches=[SIZE])
    print(f"{SIZE}^3 in {DTYPE} on {jax.devices()[0].device_kind}, with JAX {jax.__version__}")
    for case in ((128, 0.5), (64, 0.25)):
        report(*case)
