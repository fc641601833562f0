"""Quantized gated layers and experts, against their dequantized counterparts."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import needs_gpu, on_each_device

KINDS = ["int4", "int8", "fp8"]
ROWS, COLS = 72, 160  # both ragged


def masks(count, block=(64, 64)):
    return [patterns.uniform((ROWS, COLS), block, 0.7, seed=seed) for seed in range(count)]


def type_for(device, kind):
    if device == "cuda" and kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("the GPU has no FP8")
    return torch.float32 if device == "cpu" else torch.bfloat16


def as_taken(x, kind):
    """In float64, and rounded as a layer of that kind rounds it."""
    return (
        mft.dequantize_activations(mft.quantize_activations(x)) if kind == "fp8" else x
    ).double()


def assert_close(got, wanted):
    error = 1e-5 if got.dtype == torch.float32 else 8e-3
    assert got.shape == wanted.shape and (got - wanted).norm() < error * wanted.norm()


def quantized_matrices(kind, count, block=(64, 64), **more):
    weights = np.random.default_rng(0).normal(size=(count, ROWS, COLS)).astype(np.float32) / 8
    return [
        maskforge.quantize(maskforge.matrix(weight, mask=mask), kind, **more)
        for weight, mask in zip(weights, masks(count, block), strict=True)
    ]


@pytest.mark.parametrize(
    ("kind", "block", "more"),
    [("int4", (64, 64), {"zero_points": True}), ("int8", (5, 12), {"group": 16}), ("fp8", 32, {})],
)
def test_a_gated_matrix_takes_quantized_ones(kind, block, more):
    gate, up = quantized_matrices(kind, 2, block, **more)
    given = x = np.random.default_rng(1).normal(size=(5, COLS)).astype(np.float32)
    if kind == "fp8":
        given = maskforge.quantize_activations(x)
        x = maskforge.dequantize_activations(given)
    g, u = (x.astype(float) @ each.dequantize().toarray().T for each in (gate, up))
    y = maskforge.GatedMatrix(gate, up).linear(given, activation="relu")
    np.testing.assert_allclose(y, np.maximum(g, 0) * u, rtol=1e-4, atol=1e-5)
    with pytest.raises(InputError, match="quantized alike"):
        maskforge.GatedMatrix(gate, up.dequantize())


@on_each_device
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_gated_layer_is_one_kernel(device, kind):
    dtype = type_for(device, kind)
    model = nn.Sequential(mft.GatedLinear(*masks(2), bias=True, device=device, dtype=dtype))
    mft.quantize(model, kind)
    both, x = model[0].both, torch.randn(3, 23, COLS, device=device, dtype=dtype)
    weight = torch.tensor(both.matrix.dequantize().toarray(), device=device).double()
    g, u = (as_taken(x, kind) @ weight.T + both.bias).chunk(2, -1)
    wanted = (nn.functional.silu(g) * u)[..., :ROWS]
    for run in (model, torch.compile(model, backend="eager", fullgraph=True)):
        assert_close(run(x), wanted)
    assert [layer._request.settings["op"] for layer in both._requested()] == ["gated"]
    assert model(x.requires_grad_()).grad_fn is not None


@pytest.mark.parametrize(("kind", "flags"), [("int4", ["--live"]), ("fp8", [])])
def test_the_command_tunes_a_quantized_gated_layer_as_such(kind, flags, command, tmp_path):
    def new_model():
        return nn.Sequential(mft.GatedLinear(*masks(2), "gelu", bias=True))

    model, file, database = new_model(), tmp_path / "m.safetensors", tmp_path / "db"
    mft.quantize(model, kind)
    mft.save(copy.deepcopy(model), file)
    flags = *flags, "--batch", 32, "--effort", "quick", "--device", "cpu", "--db", database
    command("tune", file, *flags)
    maskforge.configure(database=database, on_miss="fail")
    x, loaded = torch.randn(5, COLS), new_model()
    for _ in range(2):  # the second time, nothing is swapped
        mft.load(loaded, file)
        assert torch.equal(loaded(x), model(x))
    assert [each.origin for each in loaded[0].kernels] == ["tuned"]
    plain = mft.QuantizedLinear(model[0].both.matrix, model[0].both.bias)
    loaded[0].both.load_state_dict(plain.state_dict())
    plain.load_state_dict(loaded[0].both.state_dict())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@on_each_device
@pytest.mark.parametrize(("kind", "gated"), [("int4", True), ("int8", False), ("fp8", True)])
def test_quantized_experts_follow_their_runs(device, kind, gated):
    dtype, parts = type_for(device, kind), masks(8)
    plain = mft.GroupedLinear(
        parts[:4], parts[4:] if gated else None, bias=True, device=device, dtype=dtype
    )
    layer = mft.QuantizedExperts.from_experts(plain, kind)
    assert layer.masks == plain.masks
    assert 0 < (layer.to_dense() - plain.to_dense()).norm() < plain.to_dense().norm() / 8
    x = torch.randn(90, COLS, device=device, dtype=dtype)
    ends = torch.tensor([3, 3, 70, 81], dtype=torch.int32, device=device)
    experts = torch.searchsorted(ends, torch.arange(81, device=device), right=True)
    stack = torch.tensor(layer.matrix.dequantize().toarray(), device=device).double()
    weights = stack.view(4, -1, 128, COLS)[experts, :, :ROWS].flatten(1, 2)
    z = (weights @ as_taken(x, kind)[:81, :, None])[..., 0] + plain.bias[experts]
    wanted = nn.functional.silu(z[:, :ROWS]) * z[:, ROWS:] if gated else z
    with torch.no_grad():
        y = layer(x, ends)
        assert_close(y[:81], wanted)
        assert not y[81:].any() and layer(x, ends.flip(0)).isnan().all()
        assert len(layer._requested()) == 1
        for twin in (
            pickle.loads(pickle.dumps(layer)),
            torch.compile(layer, backend="eager", fullgraph=True),
            torch.export.export(layer, (x, ends)).module(),
        ):
            assert torch.equal(twin(x, ends), y)


def test_quantized_experts_have_the_gradients_of_plain_ones():
    plain = mft.GroupedLinear(masks(2), masks(2)[::-1], "gelu", bias=True)
    layer = mft.QuantizedExperts.from_experts(copy.deepcopy(plain), "int4", zero_points=True)
    plain.copy_dense(layer.to_dense())
    x, ends = torch.randn(9, COLS, requires_grad=True), torch.tensor([5, 8], dtype=torch.int32)
    dy = torch.randn(9, ROWS)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(x, ends), (x, each.bias), dy) for each in (layer, plain))
    )


def test_experts_are_made_of_quantized_matrices():
    (lone,), ends = quantized_matrices("int4", 1), torch.tensor([4], dtype=torch.int32)
    x, bias = torch.randn(4, COLS), torch.randn(1, ROWS)
    layer = mft.QuantizedExperts([lone], bias=bias)
    assert_close(
        layer(x, ends), x.double() @ torch.tensor(lone.dequantize().toarray()).double().T + bias
    )
    for call, message in (
        (lambda: mft.QuantizedExperts(lone), "a list of matrices"),
        (lambda: mft.QuantizedExperts([lone], []), "1 matrices for G, but 0 for U"),
        (lambda: mft.QuantizedExperts([lone, *quantized_matrices("int8", 1)]), "quantized alike"),
        (lambda: mft.QuantizedExperts([lone], [lone], bias=bias), r"not \(1, 144\)"),
        (lambda: layer(x, ends.long()), "of int32"),
        (lambda: layer(x[None], ends), r"take \(rows, 160\)"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@needs_gpu
def test_a_gpu_graph_of_quantized_experts_follows_the_ends():
    plain = mft.GroupedLinear.dense(4, 256, 128, gate="silu", device="cuda", dtype=torch.bfloat16)
    layer = mft.QuantizedExperts.from_experts(plain, "int4")
    x = torch.randn(300, 256, device="cuda", dtype=torch.bfloat16)
    ends = torch.tensor([75, 150, 225, 300], dtype=torch.int32, device="cuda")
    before, graph = layer(x, ends), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, ends)
    ends.copy_(torch.tensor([0, 7, 290, 295]))
    graph.replay()
    assert torch.equal(y, layer(x, ends)) and not torch.equal(y, before)
