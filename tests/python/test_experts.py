"""Gated layers, experts and the mixture, against plain PyTorch."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.nn.functional import silu

import maskforge
import maskforge.torch as mft
from maskforge import InputError, patterns
from support import OTHER, RAGGED, assert_near, elements, needs_gpu, on_each_device

HIDDEN, INNER, EXPERTS = 64, 40, 5


def mixture(kind, device="cpu", dtype=torch.float32, sizes=(HIDDEN, INNER), block=16, bias=False):
    hidden, inner = sizes

    def masks(shape, seed):
        return [patterns.uniform(shape, block, 0.6, seed=seed + i) for i in range(EXPERTS)]

    sparse = {
        "gate_masks": masks((inner, hidden), 0),
        "up_masks": masks((inner, hidden), 10),
        "down_masks": masks((hidden, inner), 20),
    }
    options = sparse if kind == "sparse" else {}
    return mft.MoE(hidden, inner, EXPERTS, 2, device=device, dtype=dtype, bias=bias, **options)


def plain_loop(moe, x, routing=None):
    """In float64."""
    weights, chosen = routing or moe.route(x)
    gate_up, down = moe.gate_up.to_dense().double(), moe.down.to_dense().double()
    y = torch.zeros_like(x, dtype=torch.float64)
    for expert in range(EXPERTS):
        *token, slot = torch.where(chosen == expert)
        if len(slot) > 0:
            first, second = (
                0 if of.bias is None else of.bias[expert] for of in (moe.gate_up, moe.down)
            )
            gate, up = (x[tuple(token)].double() @ gate_up[expert].T + first).chunk(2, -1)
            output = ((silu(gate) * up) @ down[expert].T + second) * weights[(*token, slot)][
                :, None
            ]
            y = y.index_put(tuple(token), output, accumulate=True)
    return y


def with_gradients(moe, x, run):
    x = x.detach().requires_grad_()
    y = run(x)
    dy = torch.linspace(-1, 1, y.numel(), device=x.device).view(y.shape).half().to(y.dtype)
    return y.detach(), *torch.autograd.grad(y, (x, *moe.parameters()), dy, materialize_grads=True)


def assert_all_close(results, wanted, tolerance):
    for got, right in zip(results, wanted, strict=True):
        assert (got.double() - right.double()).norm() <= tolerance * right.double().norm()


@on_each_device
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_the_mixture_matches_a_loop_over_experts(device, kind):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    moe = mixture(kind, device, dtype)
    for shape in ((3, 37), (1,)):
        x = torch.randn(*shape, HIDDEN, device=device, dtype=dtype)
        results = with_gradients(moe, x, moe)
        assert_all_close(results, with_gradients(moe, x, lambda x: plain_loop(moe, x)), tolerance)
        assert all(map(torch.equal, results, with_gradients(moe, x, moe)))
        with torch.no_grad():
            assert_all_close([moe(x)], results[:1], tolerance)
    y, _, *gradients = with_gradients(moe, x[:0], moe)
    assert y.shape == (0, HIDDEN) and not any(each.any() for each in gradients)


@needs_gpu
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_a_large_mixture_matches_a_loop_over_experts(kind):
    maskforge.configure(batches=[8192])
    moe = mixture(kind, "cuda", torch.bfloat16, (1024, 768), 128)
    x = torch.randn(3000, 1024, device="cuda", dtype=torch.bfloat16)
    wanted = with_gradients(moe, x, lambda x: plain_loop(moe, x))
    assert_all_close(with_gradients(moe, x, moe), wanted, 2e-2)
    with torch.no_grad():
        assert_all_close([moe(x)], wanted[:1], 2e-2)
    if torch.cuda.get_device_capability() == (9, 0):
        assert "grouped" in {kernel.family for kernel in moe.gate_up.kernels}


def test_routing_takes_integers_of_any_width():
    moe, x = mft.MoE(8, 8, 300, 2), torch.randn(3, 8)
    weights, experts = torch.rand(3, 2), torch.tensor([[100, -1], [3, 127], [-1, -1]])
    wanted = moe(x, (weights, experts))
    assert wanted[:2].any(1).all() and not wanted[2].any()
    assert torch.equal(
        moe(x, (weights.masked_fill(experts < 0, torch.nan), experts.char())), wanted
    )
    with pytest.raises(InputError, match=r"\(weights, experts\)"):
        moe(x, (experts, weights))


@on_each_device
def test_experts_without_tokens_read_no_weights(device):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    moe = mixture("dense", device, dtype)
    x = torch.randn(50, HIDDEN, device=device, dtype=dtype)
    numbers = torch.tensor([1, 3, -1, 2**32 + 1], device=device)
    routing = torch.rand(50, 3, device=device), numbers[torch.randint(4, (50, 3))]
    wanted = with_gradients(moe, x, lambda x: plain_loop(moe, x, routing))
    with torch.no_grad():
        for layer in (moe.gate_up, moe.down):
            layer.weight.view(EXPERTS, -1)[::2] = torch.nan
        assert_all_close([moe(x, routing)], wanted[:1], tolerance)
    assert_all_close(with_gradients(moe, x, lambda x: moe(x, routing)), wanted, tolerance)


@needs_gpu
def test_a_graph_follows_other_routing():
    moe = mixture("sparse", "cuda", torch.bfloat16)
    x = torch.randn(100, HIDDEN, device="cuda", dtype=torch.bfloat16)

    def step():
        with torch.no_grad():
            fused = moe(x)
        return fused, *with_gradients(moe, x, moe)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for tokens in (torch.randn_like(x), torch.randn_like(x[:1]).expand_as(x)):
        x.copy_(tokens)
        graph.replay()
        assert all(map(torch.equal, results, step()))
        assert_all_close(results[:2], 2 * [plain_loop(moe, x)], 2e-2)


def test_the_mixture_compiles_and_autocasts():
    moe, x = mixture("sparse"), torch.randn(30, HIDDEN)
    compiled = torch.compile(moe, backend="aot_eager", fullgraph=True)
    wanted = with_gradients(moe, x, moe)
    assert_all_close(with_gradients(moe, x, compiled), wanted, 1e-6)
    with torch.no_grad():
        assert_all_close([compiled(x)], wanted[:1], 1e-5)
    routing = tuple(each.detach() for each in moe.route(x))
    wanted = with_gradients(moe, x, lambda x: moe(x, routing))
    with torch.autocast("cpu", torch.bfloat16):
        results = with_gradients(moe, x, lambda x: moe(x, routing))
    assert [each.dtype for each in results] == [torch.bfloat16] + [torch.float32] * 4
    assert_all_close(results, wanted, 2e-2)


def test_grouped_products_have_second_derivatives():
    layer = mft.GroupedLinear([RAGGED, OTHER], dtype=torch.float64)
    x = torch.randn(5, 27, dtype=torch.float64, requires_grad=True)
    ends = torch.tensor([2, 5], dtype=torch.int32)

    def product(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, (x, ends))

    assert torch.autograd.gradcheck(product, (x, layer.weight), fast_mode=True)
    assert torch.autograd.gradgradcheck(product, (x, layer.weight), fast_mode=True)
    dense = torch.randn(2, 22, 27, dtype=torch.float64)
    layer.copy_dense(dense)
    assert torch.equal(layer.to_dense(), dense * torch.stack([elements(RAGGED), elements(OTHER)]))
    with pytest.raises(InputError, match=r"must be \(2,\) of int32"):
        layer(x, ends.long())
    with pytest.raises(InputError, match="must be alike"):
        mft.GroupedLinear([RAGGED, patterns.uniform((22, 27), 4, 0.5)])


def test_a_mixture_is_saved_copied_and_moved(tmp_path):
    moe, x = mixture("sparse").requires_grad_(False), torch.randn(9, HIDDEN)
    loaded, file = mixture("sparse"), io.BytesIO()
    mft.save(moe, tmp_path / "moe.safetensors")
    mft.load(loaded, tmp_path / "moe.safetensors")
    torch.save(moe, file)
    twins = loaded, copy.deepcopy(moe), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    wanted = moe(x)
    with torch.no_grad():
        assert all(torch.equal(twin(x), wanted) for twin in twins)
    assert_all_close([moe.double()(x.double())], [wanted], 1e-5)
    with pytest.raises(RuntimeError, match="saved with another mask"):
        mft.GroupedLinear([RAGGED, OTHER]).load_state_dict(
            mft.GroupedLinear([OTHER, RAGGED]).state_dict()
        )
    narrow, wide = (mft.GroupedLinear([patterns.uniform((8, cols), 8, 1)]) for cols in (13, 16))
    with pytest.raises(RuntimeError, match="saved with another mask"):
        narrow.load_state_dict(wide.state_dict())


@on_each_device
def test_a_gated_layer_trains_unfused_and_runs_fused(device):
    gate, up = torch.randn(2, 22, 27, device=device)
    layer = mft.GatedLinear.from_dense(gate, up, RAGGED, OTHER, "gelu")
    x = torch.randn(2, 19, 27, device=device, requires_grad=True)
    sums = [
        x.double() @ (w * elements(m, device)).double().T for w, m in ((gate, RAGGED), (up, OTHER))
    ]
    wanted = torch.nn.functional.gelu(sums[0]) * sums[1]
    dx = torch.autograd.grad(wanted.sum(), x)[0]
    for frozen in (False, True):
        if frozen:
            mft.freeze(layer)
        assert_near(layer(x), wanted, torch.float32)
        assert_near(torch.autograd.grad(layer(x).sum(), x)[0], dx, torch.float32)
    fused = copy.deepcopy(layer)
    fused.both.register_forward_pre_hook(lambda *_: pytest.fail("G and U were written to memory"))
    with torch.no_grad():
        assert_near(fused(x), wanted, torch.float32)
        if device == "cpu":
            compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
            assert torch.equal(compiled(x), fused(x))
        assert len(fused.both.kernels) == 1
        fused.both.weight *= 0
        assert not fused(x).any()


def test_a_gated_matrix():
    gate, up, x = np.random.default_rng(0).normal(size=(3, 22, 27))
    gate, up = maskforge.matrix(gate, mask=RAGGED), maskforge.matrix(up, mask=OTHER)
    both = maskforge.GatedMatrix(gate, up)
    wanted = np.maximum(x @ gate.toarray().T, 0) * (x @ up.toarray().T)
    np.testing.assert_allclose(both.linear(x, activation="relu"), wanted, atol=1e-12)
    bias = np.linspace(-1, 1, 44)
    wanted = np.maximum(x @ gate.toarray().T + bias[:22], 0) * (x @ up.toarray().T + bias[22:])
    np.testing.assert_allclose(both.linear(x, bias, activation="relu"), wanted, atol=1e-12)
    with pytest.raises(InputError, match=r"must be \(44,\)"):
        both.linear(x, np.ones(22))


@on_each_device
@pytest.mark.parametrize("rows", [INNER, HIDDEN])
def test_a_gated_layer_with_a_bias(device, rows):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    masks = [patterns.uniform((rows, HIDDEN), 16, 0.6, seed=seed) for seed in (1, 2)]
    weights = torch.randn(2, rows, HIDDEN, device=device, dtype=dtype) / 4
    biases = torch.randn(2, rows, device=device, dtype=dtype)
    layer = mft.GatedLinear.from_dense(*weights, *masks, bias=tuple(biases))
    x = torch.randn(9, HIDDEN, device=device, dtype=dtype)
    gate, up = (
        x.double() @ (weight * elements(mask).to(device)).double().T + bias
        for weight, mask, bias in zip(weights, masks, biases, strict=True)
    )
    results = [layer(x)]
    mft.freeze(layer)
    layer(x).sum().backward()
    assert layer.both.bias.grad.any()
    with torch.no_grad():
        results += [layer(x), torch.compile(layer, backend="aot_eager", fullgraph=True)(x)]
    assert_all_close(results, [silu(gate) * up] * 3, tolerance)


@on_each_device
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_a_mixture_with_biases(device, kind):
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 2e-2)
    moe = mixture(kind, device, dtype, bias=True)
    x = torch.randn(37, HIDDEN, device=device, dtype=dtype)
    wanted = with_gradients(moe, x, lambda x: plain_loop(moe, x))
    assert_all_close(with_gradients(moe, x, moe), wanted, tolerance)
    ends = torch.tensor([2, 2, 5, 9, 30], dtype=torch.int32, device=device)
    assert not moe.gate_up(x, ends)[30:].any()
    with torch.no_grad():
        compiled = torch.compile(moe, backend="aot_eager", fullgraph=True)
        assert_all_close([moe(x), compiled(x)], wanted[:1] * 2, tolerance)
        assert not moe.gate_up(x, ends)[30:].any()


@on_each_device
@pytest.mark.parametrize("compiled", [False, True])
def test_a_nan_stays_with_its_expert(device, compiled):
    layer = mft.GroupedLinear([RAGGED] * 3, bias=True, device=device, dtype=torch.float64)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    ends = torch.tensor([3, 3, 7], dtype=torch.int32, device=device)
    with torch.no_grad():
        layer.bias[1] = -torch.inf
    y = run(layer.weight.new_ones(9, 27), ends)
    assert y.isfinite().all()
    dy = torch.ones_like(y)
    dy[7:] = dy[0, 0] = torch.nan
    y.backward(dy)
    wanted = y.new_tensor([3, 0, 4])[:, None].repeat(1, 22)
    wanted[0, 0] = torch.nan
    torch.testing.assert_close(layer.bias.grad, wanted, equal_nan=True)


def test_the_second_derivatives_of_a_bias():
    layer = mft.GroupedLinear([RAGGED] * 2, bias=True, dtype=torch.float64).requires_grad_(False)
    call = layer.weight.new_ones(4, 27), torch.tensor([1, 3], dtype=torch.int32)
    assert torch.autograd.gradgradcheck(
        lambda bias: functional_call(layer, {"bias": bias}, call).square(),
        layer.bias.clone().requires_grad_(),
    )


def test_a_tangent_of_a_bias_is_refused():
    experts = mft.GroupedLinear([RAGGED], bias=True)
    gated = mft.GatedLinear(RAGGED, OTHER, bias=True)
    mft.freeze(gated)
    x, ends = torch.ones(2, 27), torch.tensor([2], dtype=torch.int32)
    for layer, name, call in ((experts, "bias", (x, ends)), (gated, "both.bias", (x,))):
        bias = layer.get_parameter(name).detach()
        refusal = pytest.raises(maskforge.Error, match="forward-mode")
        with forward_ad.dual_level(), torch.no_grad(), refusal:
            functional_call(layer, {name: forward_ad.make_dual(bias, bias)}, call)


def test_tuning_covers_gates_experts_and_quantized_layers(tmp_path):
    mask = patterns.uniform((HIDDEN, HIDDEN), 16, 0.5)
    weight = torch.randn(HIDDEN, HIDDEN)
    model = torch.nn.Sequential(
        mft.GatedLinear(mask, mask),
        mft.QuantizedLinear.from_dense(weight, mask, quantization="fp8", fp8_output=True),
        mft.QuantizedLinear.from_dense(weight, mask, weight[0], quantization="fp8"),
        mft.QuantizedLinear.from_dense(weight, mask, quantization="int4", group=32),
        mixture("sparse"),
    )
    x = torch.randn(8, HIDDEN)
    maskforge.configure(database=tmp_path / "own.db", on_miss="fail", batches=(), threads=1)
    results = mft.tune(model, x, freeze=True, effort="quick", budget=1, progress=False)
    assert {(result.name, result.batch) for result in results} == {
        *((name, 8) for name in ("0.both", "1", "2", "3")),
        *((name, 16) for name in ("4.gate_up", "4.down")),
    }
    with torch.no_grad():
        assert model(x).isfinite().all()
    mft.tune(model[4], x, effort="quick", budget=1, progress=False)
    model[4](x.requires_grad_()).sum().backward()
    assert [kernel.origin for kernel in model[4].gate_up.kernels] == ["tuned"] * 4
