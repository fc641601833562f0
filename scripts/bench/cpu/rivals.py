"""Each rival's ways to compute a problem. A launch returns Y, or leaves it in the problem's."""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_char, c_float, c_int, c_int64, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from cpu.cases import Problem, on_huge_pages


@dataclass(frozen=True)
class Setup:
    build: Path
    database: Path
    threads: int

    def library(self, name: str) -> ctypes.CDLL:
        return _load(str(next(self.build.glob(f"lib*/libmaskforge_cpu_{name}.so"))))


@dataclass(frozen=True)
class Launch:
    label: str
    function: Callable[..., object]
    arguments: tuple[object, ...] = ()
    prepare: Callable[[], object] = lambda: None  # sets the library's thread count
    native: bool = True  # a C function, whose time is taken without that of calling it


@cache
def _load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def _at(array: NDArray[Any]) -> c_void_p:
    pointer: c_void_p = array.ctypes.data_as(c_void_p)  # which keeps the array alive
    return pointer


def _with_threads(set_threads: Callable[[int], object], count: int) -> Callable[[], object]:
    return lambda: set_threads(count)


ONE, ZERO = c_float(1), c_float(0)


def _maskforge(setup: Setup, p: Problem, threads: int) -> Launch:
    bridge = setup.library("bridge")
    bridge.product_open.restype, bridge.product_family.restype = c_void_p, ctypes.c_char_p
    files = bytes(setup.database), bytes(p.mask_file)
    handle = c_void_p(bridge.product_open(*files, p.case.block, p.m, threads, _at(p.w)))
    if not handle:
        raise RuntimeError("maskforge has no layer")
    family = bridge.product_family(handle).decode()
    return Launch(family, bridge.product_run, (handle, _at(p.x), _at(p.y), p.m))


def maskforge(setup: Setup, p: Problem) -> Iterator[Launch]:
    yield _maskforge(setup, p, setup.threads)


def one_thread(setup: Setup, p: Problem) -> Iterator[Launch]:
    yield _maskforge(setup, p, 1)


def read(setup: Setup, p: Problem) -> Iterator[Launch]:
    """Reads as many bytes as the product must move, and computes nothing."""
    data = on_huge_pages(np.ones(p.values + p.x.size + p.y.size))
    for threads, streams in product({1, setup.threads}, (1, 2, 4)):
        arguments = _at(data), c_int64(data.nbytes), threads, streams
        yield Launch(f"{streams} streams", setup.library("floor").read_buffer, arguments)


def free_openblas(arch: str) -> None:
    """Sets the environment in which later processes get OpenBLAS's best kernels. Presets can keep
    it from them, and on a CPU newer than itself it takes those for SSE3."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    with multiprocessing.get_context("spawn").Pool(1) as fresh:
        is_unknown = fresh.apply(_openblas_core) == "Prescott"
    if is_unknown and (core := {"x86-64-v3": "Haswell", "x86-64-v4": "SkylakeX"}.get(arch)):
        os.environ["OPENBLAS_CORETYPE"] = core


def _openblas_core() -> str:
    blas = _load("libopenblas.so.0")
    blas.openblas_get_corename.restype = ctypes.c_char_p
    return str(blas.openblas_get_corename().decode())


def openblas(setup: Setup, p: Problem) -> Iterator[Launch]:
    blas = _load("libopenblas.so.0")
    row_major, plain, transposed = 101, 111, 112
    x, y = _at(p.x), _at(p.y)
    for w, threads in product((p.w, on_huge_pages(p.w.T)), {1, setup.threads}):
        prepare = _with_threads(blas.openblas_set_num_threads, threads)
        stored = _at(w), w.shape[1]
        if p.m == 1:
            head = row_major, plain if w is p.w else transposed, *w.shape
            arguments = *head, ONE, *stored, x, 1, ZERO, y, 1
            yield Launch("sgemv", blas.cblas_sgemv, arguments, prepare)
        else:
            head = row_major, plain, transposed if w is p.w else plain, p.m, p.n, p.k
            arguments = *head, ONE, x, p.k, *stored, ZERO, y, p.n
            yield Launch("sgemm", blas.cblas_sgemm, arguments, prepare)


def onednn(setup: Setup, p: Problem) -> Iterator[Launch]:
    dnnl = _load("libdnnl.so")
    m, n, k = map(c_int64, (p.m, p.n, p.k))
    for w, threads in product((p.w, on_huge_pages(p.w.T)), {1, setup.threads}):
        head = c_char(b"N"), c_char(b"T" if w is p.w else b"N"), m, n, k
        arguments = *head, ONE, _at(p.x), k, _at(w), c_int64(w.shape[1]), ZERO, _at(p.y), n
        prepare = _with_threads(dnnl.omp_set_num_threads, threads)
        yield Launch("sgemm", dnnl.dnnl_sgemm, arguments, prepare)


def _formats(p: Problem) -> dict[str, Any]:
    csr = sparse.csr_array(p.w)
    bsr = csr.tobsr((p.case.block, p.case.block))
    bsr.sort_indices()
    return {"csr": csr, "bsr": bsr}


def _transposed_product(w: Any, x: Any, copy: Callable[[Any], Any]) -> Any:  # noqa: ANN401
    """The result is a transposed view: the peers are not charged for making it row-major."""
    return (w @ copy(x.T)).T


def scipy(_: Setup, p: Problem) -> Iterator[Launch]:
    for name, w in _formats(p).items():
        if p.m == 1:
            yield Launch(name, w.__matmul__, (p.x[0],), native=False)
        else:
            yield Launch(name, _transposed_product, (w, p.x, np.ascontiguousarray), native=False)


def torch(setup: Setup, p: Problem) -> Iterator[Launch]:
    import torch

    x, dense = torch.from_numpy(p.x), torch.from_numpy(p.w)
    for (name, held), threads in product(_formats(p).items(), {1, setup.threads}):
        parts = map(torch.from_numpy, (held.indptr, held.indices, held.data))
        layout = getattr(torch, f"sparse_{name}")
        w = torch.sparse_compressed_tensor(*parts, dense.shape, layout=layout)
        prepare = _with_threads(torch.set_num_threads, threads)
        if p.m == 1:
            yield Launch(name, torch.mv, (w, x[0]), prepare, native=False)
        else:
            for copy in (torch.Tensor.contiguous, torch.Tensor.detach):
                yield Launch(name, _transposed_product, (w, x, copy), prepare, native=False)


class _Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diagonal", c_int))


def _mkl_matrix(lib: ctypes.CDLL, p: Problem, w: Any, layout: int) -> tuple[c_void_p, object]:  # noqa: ANN401
    """Returns the handle and what it refers to. Column-major products need indices from 1."""
    base = layout - 101
    starts, columns = ((index + base).astype(np.int32) for index in (w.indptr, w.indices))
    values = on_huge_pages(w.data.transpose(0, 2, 1) if base and w.format == "bsr" else w.data)
    handle, arrays = c_void_p(), (_at(starts), _at(starts[1:]), _at(columns), _at(values))
    if w.format == "csr":
        lib.mkl_sparse_s_create_csr(byref(handle), base, p.n, p.k, *arrays)
    else:
        b = p.case.block
        lib.mkl_sparse_s_create_bsr(byref(handle), base, layout, p.n // b, p.k // b, b, *arrays)
    return handle, arrays


def mkl(setup: Setup, p: Problem) -> Iterator[Launch]:
    lib = _load(str(next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))))
    plain, row_major, column_major, many = 10, 101, 102, 1_000_000
    general = _Description(20, 40, 50)
    x, y = _at(p.x), _at(p.y)
    x_t, y_t = on_huge_pages(p.x.T), on_huge_pages(p.y.T)
    m, n, k = map(c_int64, (p.m, p.n, p.k))

    def around_transposes(handle: c_void_p) -> Any:  # noqa: ANN401
        lib.MKL_Somatcopy(c_char(b"R"), c_char(b"T"), m, k, ONE, x, k, _at(x_t), m)
        operands = _at(x_t), p.m, p.m, ZERO, _at(y_t), p.m
        lib.mkl_sparse_s_mm(plain, ONE, handle, general, row_major, *operands)
        return y_t.T

    settings = _formats(p).items(), {1, setup.threads}, (row_major, column_major), (False, True)
    for (name, w), threads, layout, optimise in product(*settings):
        lib.MKL_Set_Num_Threads(threads)
        handle, arrays = _mkl_matrix(lib, p, w, layout)
        if optimise:
            if p.m == 1:
                lib.mkl_sparse_set_mv_hint(handle, plain, general, many)
            else:
                lib.mkl_sparse_set_mm_hint(handle, plain, general, layout, p.m, many)
            lib.mkl_sparse_optimize(handle)

        def prepare(count: int = threads, _alive: object = arrays) -> None:
            lib.MKL_Set_Num_Threads(count)

        head = plain, ONE, handle, general
        if p.m == 1:
            yield Launch(name, lib.mkl_sparse_s_mv, (*head, x, ZERO, y), prepare)
        elif layout == column_major:
            arguments = *head, layout, x, p.m, p.k, ZERO, y, p.n
            yield Launch(name, lib.mkl_sparse_s_mm, arguments, prepare)
        else:
            yield Launch(name, around_transposes, (handle,), prepare, native=False)


def versions() -> dict[str, str]:
    blas, dnnl = _load("libopenblas.so.0"), _load("libdnnl.so")
    blas.openblas_get_config.restype = ctypes.c_char_p
    dnnl.dnnl_version.restype = ctypes.POINTER(c_int)
    return {
        "openblas": f"{blas.openblas_get_config().decode().split()[1]} ({_openblas_core()})",
        "onednn": ".".join(map(str, dnnl.dnnl_version()[:3])),
        **{name: version(name) for name in ("mkl", "scipy", "torch")},
    }


RIVALS: dict[str, Callable[[Setup, Problem], Iterator[Launch]]] = {
    rival.__name__: rival
    for rival in (maskforge, one_thread, read, openblas, onednn, mkl, scipy, torch)
}
