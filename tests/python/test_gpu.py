"""The layers on a GPU. All tests use one shape and one tuning point, so few kernels compile."""

import copy
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import maskforge
import maskforge.torch as mft
from maskforge import patterns
from maskforge.torch import BlockSparseLinear
from support import (
    Foreign,
    as_dense,
    assert_matches_masked_dense,
    assert_near,
    dense_of,
    elements,
    products,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

BF16 = torch.bfloat16
BATCH, ROWS, COLS = 256, 384, 512
MASK = patterns.uniform((ROWS, COLS), 64, 0.25, seed=1)
OTHER = patterns.uniform((ROWS, COLS), 64, 0.2, seed=2)


@pytest.fixture(autouse=True)
def one_tuning_point(settings):
    maskforge.configure(batches=[BATCH])


@pytest.fixture
def layer():
    return BlockSparseLinear(MASK, device="cuda", dtype=BF16)


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=BF16)


def check(layer, run=None):
    x = normal(BATCH, COLS).to(layer.weight.dtype)
    assert_matches_masked_dense(layer, x, normal(BATCH, ROWS), run)


def forward_of(layer, x):
    return x.double() @ dense_of(layer).double().T + layer.bias.double()


def hold_up_the_stream():
    """For some tens of milliseconds, so that work on any other stream would overtake."""
    torch.cuda._sleep(50_000_000)


def test_gradients_match_masked_dense(layer):
    check(layer)
    assert_matches_masked_dense(layer, normal(3, 37, COLS), normal(37, 3, ROWS).transpose(0, 1))
    assert_matches_masked_dense(layer, normal(5, COLS + 3)[:, 1:-2], normal().expand(5, ROWS))
    assert_matches_masked_dense(layer, normal(0, COLS), normal(0, ROWS))


def test_autocast_keeps_the_gradient_in_float32(layer):
    layer.float()

    def run(x):
        with torch.autocast("cuda", BF16):
            return layer(x)

    check(layer, run)
    x, dy = normal(BATCH, COLS), normal(BATCH, ROWS)
    wanted = dy.double().T @ x.double() * elements(MASK, "cuda")
    assert_near(products(layer, x, dy, run)[2], wanted, torch.float32)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compile(layer, mode):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    layer.bias.requires_grad_(False)  # its sum would be the one Triton kernel to compile
    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    for step in range(5):
        if step == 4:
            layer.set_mask(OTHER)
        torch.compiler.cudagraph_mark_step_begin()
        x, dy = normal(BATCH, COLS).requires_grad_(), normal(BATCH, ROWS)
        results = []
        for run in (compiled, layer):
            y = run(x)
            results.append([each.clone() for each in (y.detach(), *gradients(y, x, layer, dy))])
        torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def gradients(y, x, layer, dy):
    return torch.autograd.grad(y, (x, layer.weight), dy)


def test_a_captured_step_follows_a_new_mask(layer):
    eager = copy.deepcopy(layer)
    optimizers = {
        each: torch.optim.Adam(each.parameters(), 0.01, capturable=True) for each in (layer, eager)
    }
    x, dx = normal(BATCH, COLS), {each: normal(BATCH, COLS) for each in optimizers}
    target = normal(BATCH, ROWS)

    def step(model):
        optimizers[model].zero_grad()
        leaf = x.detach().requires_grad_()
        (model(leaf) - target).square().sum().backward()
        optimizers[model].step()
        dx[model].copy_(leaf.grad)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer)
    torch.cuda.current_stream().wait_stream(side)
    step(eager)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(layer)

    for mask in (MASK, OTHER, MASK):
        for model, optimizer in optimizers.items():
            model.set_mask(mask, optimizer)
        before = layer.weight.detach().clone()
        for _ in range(2):
            x.normal_()
            graph.replay()
            step(eager)
        assert torch.equal(layer.weight, eager.weight) and torch.equal(dx[layer], dx[eager])
        assert (layer.weight != before).flatten(1).any(1).sum() == mask.blocks
    check(layer)


def test_a_first_call_in_a_capture_is_refused(layer):
    x = normal(BATCH, COLS)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(maskforge.Error, match="capture"):
        layer(x + 1)


def test_all_products_run_on_the_current_stream(layer):
    x, dy = normal(BATCH, COLS), normal(BATCH, ROWS)
    wanted = products(layer, x, dy)
    late_x, late_dy = torch.zeros_like(x).requires_grad_(), torch.zeros_like(dy)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        late_x.detach().copy_(x)
        y = layer(late_x)
        hold_up_the_stream()
        dx, dw = gradients(y, late_x, layer, late_dy.copy_(dy))
    torch.cuda.synchronize()
    torch.testing.assert_close((y, dx, as_dense(dw, MASK)), wanted[:3], rtol=0, atol=0)


def test_backward_requests_its_kernels_on_the_thread_of_autograd(layer):
    threads = []

    def run(x):
        y = layer(x)
        y.register_hook(lambda _: threads.append(threading.get_ident()))
        assert {kernel.product for kernel in layer.kernels} == {"forward"}
        return y

    check(layer, run)
    assert threads != [threading.get_ident()]


def test_moving_between_devices():
    layer = BlockSparseLinear(MASK)
    check(layer.to("cuda", BF16))
    layer.cpu().set_mask(OTHER)
    with pytest.raises(maskforge.InputError, match="on cpu"):
        layer(normal(1, COLS))
    check(layer.cuda())


def test_a_snapshot_on_the_host_keeps_its_mask(layer):
    before = layer.to_dense()
    snapshot = {key: value.cpu() for key, value in layer.state_dict().items()}
    layer.set_mask(OTHER)
    layer.load_state_dict(snapshot)
    assert layer.mask == MASK and torch.equal(layer.to_dense(), before)


def test_regrowth_takes_the_largest_gradients(layer):
    x, dy = normal(BATCH, COLS), normal(BATCH, ROWS)
    with mft.Regrowth(layer, None, end=10**6, every=1, fraction=0.25).step(1):
        layer(x).backward(dy)
    absent = dy.double().T @ x.double() * ~elements(MASK, "cuda")
    best = absent.view(6, 64, 8, 64).square().sum((1, 3)).flatten().topk(3).indices
    grown = (layer.mask.to_grid() & ~MASK.to_grid()).flatten().nonzero()[0]
    assert sorted(best.tolist()) == grown.tolist()
    check(layer)


def test_a_frozen_layer_in_a_graph(layer):
    x = normal(BATCH, COLS)
    layer.freeze()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        assert_near(layer(x), forward_of(layer, x), BF16)
        with torch.cuda.graph(graph):
            y = layer(x * 2)
    x.normal_()
    graph.replay()
    assert_near(y, forward_of(layer, x * 2), BF16)


@pytest.mark.parametrize("freeze", [False, True])
def test_tune(layer, freeze):
    maskforge.configure(on_miss="fail")
    x = normal(BATCH, COLS)
    results = mft.tune(layer, x, freeze=freeze, effort="quick", budget=3)
    assert [kernel.origin for kernel in layer.kernels] == ["tuned"] * (1 if freeze else 3)
    assert [result.product for result in results] == [kernel.product for kernel in layer.kernels]
    assert_near(layer(x), forward_of(layer, x), BF16)
    if not freeze:
        check(layer)


def test_dlpack(layer):
    layer.requires_grad_(False)
    a = maskforge.matrix(layer.to_dense(), 64)
    x, late, out = normal(BATCH, COLS), normal(BATCH, COLS), normal(BATCH, ROWS)
    a.linear(Foreign(x), layer.bias, out=Foreign(out))
    assert_near(out, forward_of(layer, x), BF16)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hold_up_the_stream()
        y = a.linear(late.copy_(x), layer.bias)
    torch.cuda.synchronize()
    assert torch.equal(y, out)
    with pytest.raises(maskforge.InputError, match="on cpu"):
        a.linear(x, layer.bias.cpu())


def test_cupy_arrays_run_on_their_current_stream():
    cupy = pytest.importorskip("cupy")
    weight = as_dense(normal(MASK.blocks, 64, 64), MASK).half()
    a, x = maskforge.matrix(cupy.asarray(weight), mask=MASK), normal(COLS, BATCH).half()
    a @ (3 * cupy.asarray(x))
    torch.cuda.synchronize()
    with (
        cupy.cuda.Stream(non_blocking=True) as stream,
        torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)),
    ):
        hold_up_the_stream()
        y = a @ (2 * cupy.asarray(x))
        stream.synchronize()
    assert isinstance(y, cupy.ndarray)
    assert_near(torch.from_dlpack(y), weight.double() @ (2 * x.double()), torch.float16)


def test_the_libraries_in_pytorchs_wheels_serve_the_command():
    if "/nvidia/" not in Path("/proc/self/maps").read_text():
        pytest.skip("this PyTorch has no libraries from wheels")
    code = """if True:
        import os, subprocess, maskforge
        command = maskforge.command_path()
        assert all("/nvidia/" in os.environ[f"MASKFORGE_{name}"] for name in ("NVRTC", "CUBLASLT"))
        subprocess.run([command, "doctor", "--json"], check=True)"""
    unset = ("MASKFORGE_NVRTC", "MASKFORGE_CUBLASLT", "CUDA_HOME", "CUDA_PATH")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    report = json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))
    assert report["checks"]["nvrtc"]["ok"] and report["checks"]["cublaslt"]["ok"]
